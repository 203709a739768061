"""ATen's dense layers, matrix products and attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from zoo.formats.aten.net import AtenCall, Converter, Net, Result, Value
from zoo.formats.aten.read_arithmetic import combine, scaled
from zoo.formats.layer import Tensor
from zoo.graph.node import UnsupportedError
from zoo.runtime import mx


def dense(net: Net, x: Tensor, weight: Value, bias: Value | None = None, name: str | None = None) -> Tensor:
    """Multiply the last axis by a weight of (outputs, inputs)."""
    net.along(x, -1)
    outputs = weight.shape[0]
    if len(weight.shape) != 2 or net.batch_axes([outputs]):
        raise UnsupportedError("that mixes the images of a batch")
    rows = net.with_rank(x, max(2, x.rank))
    parameters = [net.symbol(one) for one in (weight, bias) if one is not None]
    options = {"num_hidden": outputs, "no_bias": bias is None, "flatten": rows.rank == 2}
    result = mx.sym.FullyConnected(rows.symbol, *parameters, name=name, **options)
    return net.reshape(Tensor(result, (*rows.shape[:-1], outputs)), (*x.shape[:-1], outputs))


def product(net: Net, first: Tensor, second: Tensor, is_transposed: bool = False) -> Tensor:
    """Multiply two stacks of matrices, whose leading axes broadcast. The second may be given transposed."""
    if second.rank == 2 and not net.batch_axes(second.shape):
        return dense(net, first, second if is_transposed else net.permute(second, (1, 0)))
    if net.batch_axes((*first.shape[-2:], *second.shape[-2:])):
        raise UnsupportedError("that mixes the images of a batch")
    stack = tuple(torch.broadcast_shapes(first.shape[:-2], second.shape[:-2]))
    factors = [net.expand(one, (*stack, *one.shape[-2:])).symbol for one in (first, second)]
    shape = (*stack, first.shape[-2], second.shape[-2 if is_transposed else -1])
    return Tensor(mx.sym.batch_dot(*factors, transpose_b=is_transposed), shape)


def _matmul(call: AtenCall, first: Value, second: Value) -> Tensor:
    net = call.net
    left, right = net.tensor(first), net.tensor(second)
    if right.rank == 1:
        right = net.reshape(right, (*right.shape, 1))
    return net.reshape(product(net, net.with_rank(left, max(2, left.rank)), right), call.shape)


def _add_product(
    call: AtenCall, term: Value, first: Value, second: Value, beta: float, alpha: float
) -> Result:
    result = scaled(_matmul(call, first, second), alpha)
    if beta != 1:
        term = Tensor(combine(call, "mul", call.net.tensor(term), beta), call.shape)
    return combine(call, "add", result, term)


def _einsum(call: AtenCall, equation: str, operands: Sequence[Value], _path: Any) -> Result:
    """Write a sum over two operands as one product of matrices."""
    net, (inputs, arrow, output) = call.net, equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != 2 or not arrow or "." in equation or any(len(set(one)) < len(one) for one in terms):
        raise UnsupportedError(f"with the equation {equation}")
    left, right = terms
    if (set(left) ^ set(right)) - set(output):
        raise UnsupportedError(f"with the equation {equation}")
    tensors = list(map(net.tensor, operands))
    sizes: dict[str, int] = {}
    for term, tensor in zip(terms, tensors, strict=True):
        for letter, size in zip(term, tensor.shape, strict=True):
            sizes[letter] = max(size, sizes.get(letter, 1))
    shared = [letter for letter in output if letter in left and letter in right]
    summed = [letter for letter in left if letter not in output]
    rows, columns = ([letter for letter in output if letter not in other] for other in (right, left))

    def as_matrices(tensor: Tensor, term: str, own: list[str]) -> Tensor:
        whole = net.expand(tensor, [sizes[letter] for letter in term])
        ordered = net.permute(whole, [term.index(letter) for letter in (*shared, *own, *summed)])
        merged = [math.prod(sizes[letter] for letter in group) for group in (shared, own, summed)]
        return net.reshape(ordered, merged)

    first, second = as_matrices(tensors[0], left, rows), as_matrices(tensors[1], right, columns)
    net.along(first, -1)
    letters = [*shared, *rows, *columns]
    symbol = mx.sym.batch_dot(first.symbol, second.symbol, transpose_b=True)
    result = Tensor(symbol, (*first.shape[:2], second.shape[1]))
    return net.permute(net.reshape(result, [sizes[one] for one in letters]), list(map(letters.index, output)))


def _attention(
    call: AtenCall,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    has_groups: bool = False,
) -> Result:
    """Build attention in the form that ``zoo.formats.torch.fusions`` turns back into PyTorch's own kernel."""
    net = call.net
    if has_groups and query.shape[-3] != key.shape[-3]:
        raise UnsupportedError("with grouped queries")
    if is_causal:
        mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    if isinstance(mask, torch.Tensor) and mask.dtype == torch.bool:
        mask = None if mask.all() else torch.where(mask, 0.0, -math.inf)
    if scale is None:
        scale = query.shape[-1] ** -0.5
    query = Tensor(net.symbol(query) * scale, tuple(query.shape))
    scores = product(net, query, net.tensor(key), is_transposed=True)
    logits = scores.symbol
    if mask is not None:
        logits = mx.sym.broadcast_add(logits, net.tensor(mask, may_broadcast=True).symbol)
    weights = mx.sym.softmax(logits, axis=-1)
    if dropout:
        weights = mx.sym.Dropout(weights, p=dropout)
    return product(net, Tensor(weights, scores.shape), net.tensor(value))


PRODUCTS: dict[str, Converter] = {
    **dict.fromkeys(("matmul", "bmm", "mm"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _add_product),
    "einsum": _einsum,
    "linear": lambda call, x, weight, bias: dense(call.net, call.net.tensor(x), weight, bias, call.name),
    "scaled_dot_product_attention": _attention,
}
