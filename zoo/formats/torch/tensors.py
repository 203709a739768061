"""MXNet's arithmetic and shape operators as PyTorch functions."""

import operator as python
from collections.abc import Callable, Sequence
from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn import functional

from zoo.formats.torch.layers import Function
from zoo.graph.geometry import matched_axes, permutation, reduced_axes, reshaped, slices
from zoo.graph.program import Operator, UnsupportedError

_Entry = Callable[[Operator], Function]

_PLAIN: dict[str, Function] = {
    **{
        name: getattr(torch, name)
        for name in ("abs", "ceil", "erf", "exp", "floor", "log", "log1p", "negative")
    },
    **{
        name: getattr(torch, name)
        for name in ("reciprocal", "relu", "rsqrt", "sigmoid", "sqrt", "square", "tanh")
    },
    **dict.fromkeys(("elemwise_add", "broadcast_add"), torch.add),
    **dict.fromkeys(("elemwise_sub", "broadcast_sub"), torch.sub),
    **dict.fromkeys(("elemwise_mul", "broadcast_mul"), torch.mul),
    **dict.fromkeys(("elemwise_div", "broadcast_div"), torch.div),
    **dict.fromkeys(("_maximum", "broadcast_maximum"), torch.maximum),
    **dict.fromkeys(("_minimum", "broadcast_minimum"), torch.minimum),
    **dict.fromkeys(("_power", "broadcast_power"), torch.pow),
    "BlockGrad": torch.detach,
    "Flatten": lambda x: x.reshape(x.shape[0], -1),
    "_copy": lambda x: x,
    "add_n": lambda *terms: reduce(torch.add, terms),
    "ones_like": torch.ones_like,
    "softsign": functional.softsign,
    "where": lambda test, x, y: torch.where(
        test.reshape(*test.shape, *[1] * (x.ndim - test.ndim)) != 0, x, y
    ),
    "zeros_like": torch.zeros_like,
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
_REDUCTIONS: dict[str, Function] = {
    "mean": torch.mean,
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
}


def _with_scalar(operator: Operator) -> Function:
    function, number = _WITH_SCALAR[operator.op], operator.real("scalar")
    return lambda x: function(x, number)


def _reduction(operator: Operator) -> Function:
    """MXNet has no arrays of rank 0."""
    function, axes, keeps = _REDUCTIONS[operator.op], reduced_axes(operator), operator.flag("keepdims")
    return lambda x: torch.atleast_1d(function(x, axes, keepdim=keeps)) if axes else x


def _hard_sigmoid(operator: Operator) -> Function:
    slope, offset = operator.real("alpha", 0.2), operator.real("beta", 0.5)
    return lambda x: (x * slope + offset).clamp(0, 1)


def _cast(operator: Operator) -> Function:
    operator.require("dtype", "float32")
    return lambda x: x.float()


def _reshape(operator: Operator) -> Function:
    if not (codes := operator.integers("shape")):
        raise UnsupportedError("with target_shape")
    if operator.flag("reverse"):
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


def _reshape_like(operator: Operator) -> Function:
    own, other = (
        [(operator.bounds(f"{side}_{end}") or [None])[0] for end in ("begin", "end")]
        for side in ("lhs", "rhs")
    )
    first, last = own[0] or 0, operator.rank if own[1] is None else own[1]
    return lambda x, like: x.reshape(*x.shape[:first], *like.shape[other[0] : other[1]], *x.shape[last:])


def _squeeze(operator: Operator) -> Function:
    if not (axes := operator.integers("axis")):
        raise UnsupportedError("without an axis")  # It would drop the batch's too, if that is 1.
    return lambda x: torch.atleast_1d(x.squeeze(axes))


def _split(operator: Operator) -> Function:
    count, axis, drops = (
        operator.integer("num_outputs"),
        operator.axis(default=1),
        operator.flag("squeeze_axis"),
    )
    split = partial(torch.unbind, dim=axis) if drops else partial(torch.chunk, chunks=count, dim=axis)
    return split if count > 1 else lambda x: split(x)[0]


def _slice(operator: Operator) -> Function:
    parts = slices(operator)
    return lambda x: x[parts]


def _like(operator: Operator) -> Function:
    axes, cuts = matched_axes(operator), operator.op == "slice_like"

    def fit(x: Tensor, like: Tensor) -> Tensor:
        sizes = [like.shape[axes[axis]] if axis in axes else size for axis, size in enumerate(x.shape)]
        return x[tuple(slice(size) for size in sizes)] if cuts else x.expand(sizes)

    return fit


def _concat(operator: Operator) -> Function:
    axis = operator.axis("dim", 1)
    return lambda *parts: torch.cat(parts, axis)


def _pad(operator: Operator) -> Function:
    stated, mode = operator.integers("pad_width")[4:], operator.text("mode")
    widths = [width for axis in reversed(range(0, len(stated), 2)) for width in stated[axis : axis + 2]]
    if mode == "constant":
        return partial(functional.pad, pad=widths, value=operator.real("constant_value"))
    return partial(functional.pad, pad=widths, mode="replicate" if mode == "edge" else mode)


def _batch_dot(operator: Operator) -> Function:
    first, second = operator.flag("transpose_a"), operator.flag("transpose_b")
    return lambda a, b: (a.mT if first else a) @ (b.mT if second else b)


def _pick(operator: Operator) -> Function:
    operator.require("mode", "clip")
    axis, keeps = operator.axis(default=-1), operator.flag("keepdims")

    def pick(x: Tensor, index: Tensor) -> Tensor:
        index = index if index.ndim == x.ndim else index.unsqueeze(axis)
        picked = x.gather(axis, index.long().clamp(0, x.shape[axis] - 1))
        return picked if keeps else picked.squeeze(axis)

    return pick


def _one_hot(operator: Operator) -> Function:
    depth, on, off = operator.integer("depth"), operator.real("on_value", 1), operator.real("off_value")
    return lambda index: torch.where(
        index.long()[..., None] == torch.arange(depth, device=index.device), on, off
    )


TENSORS: dict[str, _Entry] = {
    **dict.fromkeys(_PLAIN, lambda operator: _PLAIN[operator.op]),
    **dict.fromkeys(_WITH_SCALAR, _with_scalar),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(
        ("transpose", "SwapAxis"), lambda operator: partial(torch.permute, dims=permutation(operator))
    ),
    **dict.fromkeys(("slice", "slice_axis"), _slice),
    **dict.fromkeys(("broadcast_like", "slice_like"), _like),
    "Cast": _cast,
    "Concat": _concat,
    "Pad": _pad,
    "Reshape": _reshape,
    "SliceChannel": _split,
    "batch_dot": _batch_dot,
    "clip": lambda operator: partial(torch.clamp, min=operator.real("a_min"), max=operator.real("a_max")),
    "expand_dims": lambda operator: partial(torch.unsqueeze, dim=operator.integer("axis")),
    "hard_sigmoid": _hard_sigmoid,
    "one_hot": _one_hot,
    "pick": _pick,
    "reshape_like": _reshape_like,
    "reverse": lambda operator: partial(torch.flip, dims=operator.integers("axis")),
    "squeeze": _squeeze,
}
