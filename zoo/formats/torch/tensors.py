"""MXNet's arithmetic and shape operators as PyTorch functions."""

import operator as python
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from zoo.formats.torch.layers import Function
from zoo.graph.geometry import matched_axes, permutation, reduced_axes, reshaped, slices
from zoo.graph.node import Node, UnsupportedError

_UNARY = {"abs", "ceil", "erf", "exp", "floor", "log", "log1p", "negative", "reciprocal", "relu", "rsqrt"}
_UNARY |= {"sigmoid", "sqrt", "square", "tanh", "ones_like", "zeros_like"}
_PLAIN: dict[str, Function] = {
    **{name: getattr(torch, name) for name in _UNARY},
    **dict.fromkeys(("elemwise_add", "broadcast_add"), torch.add),
    **dict.fromkeys(("elemwise_sub", "broadcast_sub"), torch.sub),
    **dict.fromkeys(("elemwise_mul", "broadcast_mul"), torch.mul),
    **dict.fromkeys(("elemwise_div", "broadcast_div"), torch.div),
    **dict.fromkeys(("_maximum", "broadcast_maximum"), torch.maximum),
    **dict.fromkeys(("_minimum", "broadcast_minimum"), torch.minimum),
    **dict.fromkeys(("_power", "broadcast_power"), torch.pow),
    "BlockGrad": torch.detach,
    "Cast": lambda x: x.float(),
    "Flatten": lambda x: x.reshape(x.shape[0], -1),
    "_copy": lambda x: x,
    "add_n": lambda *terms: reduce(torch.add, terms),
    "softsign": functional.softsign,
    "where": lambda test, x, y: torch.where(
        test.reshape(*test.shape, *[1] * (x.ndim - test.ndim)) != 0, x, y
    ),
}
_WITH_SCALAR: dict[str, Function] = {
    "_plus_scalar": python.add,
    "_minus_scalar": python.sub,
    "_mul_scalar": python.mul,
    "_div_scalar": python.truediv,
    "_power_scalar": python.pow,
    "_rminus_scalar": lambda x, number: number - x,
    "_rdiv_scalar": lambda x, number: number / x,
    "_rpower_scalar": lambda x, number: number**x,
    "_maximum_scalar": torch.clamp_min,
    "_minimum_scalar": torch.clamp_max,
    "_greater_scalar": lambda x, number: (x > number).to(x.dtype),
    "_lesser_scalar": lambda x, number: (x < number).to(x.dtype),
    "_equal_scalar": lambda x, number: (x == number).to(x.dtype),
}
_REDUCTIONS: dict[str, Any] = {"mean": torch.mean, "sum": torch.sum, "max": torch.amax, "min": torch.amin}


def _with_scalar(node: Node) -> Function:
    function, number = _WITH_SCALAR[node.op], node["scalar"]
    return lambda x: function(x, number)


def _reduction(node: Node) -> Function:
    """Translate a sum, mean, maximum or minimum. MXNet has no tensors of rank 0."""
    function, axes, keeps = _REDUCTIONS[node.op], reduced_axes(node), node["keepdims"]
    if not axes:
        return lambda x: x
    return lambda x: torch.atleast_1d(function(x, axes, keepdim=keeps))


def is_pytorchs_hard_sigmoid(node: Node) -> bool:
    return node.op == "hard_sigmoid" and (node["alpha"], node["beta"]) == (1 / 6, 0.5)


def _hard_sigmoid(node: Node) -> Function:
    if is_pytorchs_hard_sigmoid(node):
        return functional.hardsigmoid
    slope, offset = node["alpha"], node["beta"]
    return lambda x: (x * slope + offset).clamp(0, 1)


def _reshape(node: Node) -> Function:
    codes = node["shape"]
    if not codes:
        raise UnsupportedError("with target_shape")
    if node["reverse"]:
        return lambda x: x.reshape(reshaped(x.shape[::-1], codes[::-1])[::-1])
    return lambda x: _reshape_keeping_layout(x, reshaped(x.shape, codes))


def _reshape_keeping_layout(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape, and keep the channels last in memory if only they are regrouped, as in a channel shuffle."""
    has_channels_last = x.ndim >= 4 and x.stride(-1) != 1
    if not has_channels_last or len(shape) < 4:
        return x.reshape(shape)
    batch, *channels, height, width = shape
    if (batch, height, width) != (x.shape[0], *x.shape[-2:]):
        return x.reshape(shape)
    regrouped = x.movedim((-2, -1), (1, 2)).reshape(batch, height, width, *channels)
    return regrouped.movedim((1, 2), (-2, -1))


def _reshape_like(node: Node) -> Function:
    first, last = node["lhs_begin"], node.rank if node["lhs_end"] is None else node["lhs_end"]
    taken = slice(node["rhs_begin"], node["rhs_end"])
    return lambda x, like: x.reshape(*x.shape[:first], *like.shape[taken], *x.shape[last:])


def _squeeze(node: Node) -> Function:
    axes = node["axis"]
    return lambda x: torch.atleast_1d(x.squeeze(axes))


def _split(node: Node) -> Function:
    split: Function = partial(torch.chunk, chunks=node["num_outputs"], dim=node.axis())
    if node["squeeze_axis"]:
        split = partial(torch.unbind, dim=node.axis())
    if node["num_outputs"] == 1:
        return lambda x: split(x)[0]
    return split


def _slice(node: Node) -> Function:
    parts = slices(node)
    return lambda x: x[parts]


def _like(node: Node) -> Function:
    axes, cuts = matched_axes(node), node.op == "slice_like"

    def fit(x: Tensor, like: Tensor) -> Tensor:
        sizes = [like.shape[axes[axis]] if axis in axes else size for axis, size in enumerate(x.shape)]
        if cuts:
            return x[tuple(slice(size) for size in sizes)]
        return x.expand(sizes)

    return fit


def _concat(node: Node) -> Function:
    axis = node.axis("dim")
    return lambda *parts: torch.cat(parts, axis)


def _pad(node: Node) -> Function:
    stated, mode = node["pad_width"][4:], node["mode"]
    widths = [width for axis in reversed(range(0, len(stated), 2)) for width in stated[axis : axis + 2]]
    if mode == "constant":
        return partial(functional.pad, pad=widths, value=node["constant_value"])
    return partial(functional.pad, pad=widths, mode="replicate" if mode == "edge" else mode)


def _batch_dot(node: Node) -> Function:
    first, second = node["transpose_a"], node["transpose_b"]
    return lambda a, b: (a.mT if first else a) @ (b.mT if second else b)


def _pick(node: Node) -> Function:
    node.require("mode", "clip")
    axis, keeps = node.axis(), node["keepdims"]

    def pick(x: Tensor, index: Tensor) -> Tensor:
        if index.ndim != x.ndim:
            index = index.unsqueeze(axis)
        picked = x.gather(axis, index.long().clamp(0, x.shape[axis] - 1))
        return picked if keeps else picked.squeeze(axis)

    return pick


def _take(node: Node) -> Function:
    axis, wraps = node.axis(), node["mode"] == "wrap"

    def take(x: Tensor, indices: Tensor) -> Tensor:
        size = x.shape[axis]
        places = indices.long() % size if wraps else indices.long().clamp(0, size - 1)
        return x.index_select(axis, places.flatten()).unflatten(axis, places.shape)

    return take


def _one_hot(node: Node) -> Function:
    depth, on, off = node["depth"], node["on_value"], node["off_value"]
    return lambda x: torch.where(x.long()[..., None] == torch.arange(depth, device=x.device), on, off)


TENSORS: dict[str, Callable[[Node], Function]] = {
    **dict.fromkeys(_PLAIN, lambda node: _PLAIN[node.op]),
    **dict.fromkeys(_WITH_SCALAR, _with_scalar),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(("transpose", "SwapAxis"), lambda node: partial(torch.permute, dims=permutation(node))),
    **dict.fromkeys(("slice", "slice_axis"), _slice),
    **dict.fromkeys(("broadcast_like", "slice_like"), _like),
    "Concat": _concat,
    "Pad": _pad,
    "Reshape": _reshape,
    "SliceChannel": _split,
    "batch_dot": _batch_dot,
    "clip": lambda node: partial(torch.clamp, min=node["a_min"], max=node["a_max"]),
    "expand_dims": lambda node: partial(torch.unsqueeze, dim=node["axis"]),
    "hard_sigmoid": _hard_sigmoid,
    "one_hot": _one_hot,
    "pick": _pick,
    "reshape_like": _reshape_like,
    "reverse": lambda node: partial(torch.flip, dims=node["axis"]),
    "squeeze": _squeeze,
    "take": _take,
}
