"""ATen's activations, arithmetic and reductions."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from zoo.formats.aten.net import LARGEST, AtenCall, Converter, Result, Value
from zoo.formats.layer import Tensor
from zoo.graph import blocks
from zoo.graph.node import UnsupportedError
from zoo.graph.spatial import global_pool
from zoo.runtime import Symbol, mx

_UNARY = ("abs", "erf", "exp", "floor", "log", "log1p", "reciprocal", "rsqrt", "sqrt", "square")
_ACTIVATIONS = ("relu", "sigmoid", "tanh", "silu", "mish", "hardsigmoid", "hardswish")
# MXNet's name for each
_BINARY = {name: name for name in ("add", "sub", "mul", "div", "maximum", "minimum")} | {"pow": "power"}


def combine(call: AtenCall, op: str, first: Any, second: Any) -> Symbol:
    """Do arithmetic on two values or numbers, which broadcast to the call's shape."""
    terms = [_number_or_tensor(call, one) for one in (first, second)]
    tensors = [term for term in terms if isinstance(term, Tensor)]
    first, second = (term.symbol if isinstance(term, Tensor) else term for term in terms)
    result = blocks.arithmetic(_BINARY[op], first, second, are_alike=tensors[0].shape == tensors[-1].shape)
    # If only a constant had the batch axis, the result still lacks that axis.
    shape = tuple(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)))
    return call.net.expand(Tensor(result, shape), call.shape).symbol


def scaled(value: Any, factor: float | None) -> Any:
    """Multiply a value or a number by a factor, unless that is None or 1."""
    if factor in (None, 1):
        return value
    if isinstance(value, Tensor):
        return Tensor(value.symbol * factor, value.shape)
    return value * factor


def _number_or_tensor(call: AtenCall, term: Any) -> float | Tensor:
    if isinstance(term, Tensor) or (isinstance(term, torch.Tensor) and term.ndim):
        return call.net.tensor(term, may_broadcast=True)
    return max(-LARGEST, min(float(term), LARGEST))


def _binary(call: AtenCall, first: Any, second: Any, setting: Any = None) -> Result:
    if call.op == "div" and setting:
        raise UnsupportedError("that rounds")
    return combine(call, call.op, first, scaled(second, setting))  # The alpha of a sum or a difference


def _reversed_difference(call: AtenCall, first: Tensor, second: Any, alpha: float) -> Result:
    return combine(call, "sub", second, Tensor(first.symbol * alpha, first.shape))


def _addcmul(call: AtenCall, x: Value, first: Value, second: Value, factor: float) -> Result:
    product = combine(call, "mul", first, second)
    return combine(call, "add", x, scaled(Tensor(product, call.shape), factor))


def _where(call: AtenCall, mask: Value, chosen: Any, other: Any) -> Result:
    if isinstance(mask, Tensor):
        raise UnsupportedError("with a mask that is not a constant")

    def kept(value: Any, places: torch.Tensor) -> Value:
        if isinstance(value, Tensor):
            return Tensor(combine(call, "mul", value, places.float()), call.shape)
        return torch.where(places, value, 0.0)

    return combine(call, "add", kept(chosen, mask), kept(other, ~mask))


def _clamp(call: AtenCall, x: Tensor, low: Any, high: Any) -> Result:
    if isinstance(low, int | float) and isinstance(high, int | float):
        return mx.sym.clip(x.symbol, low, high)
    for op, bound in (("maximum", low), ("minimum", high)):
        if bound is not None:
            x = Tensor(combine(call, op, x, bound), call.shape)
    return x


def _activation(call: AtenCall, x: Tensor) -> Symbol:
    act_type = call.op.replace("hard", "hard_")
    return blocks.activation(x.symbol, f"{call.module}/{act_type}".lstrip("/"), act_type)


def _gelu(call: AtenCall, x: Tensor, approximation: str) -> Result:
    if approximation == "none":
        return _activation(call, x)
    inner = (x.symbol + 0.044715 * x.symbol * mx.sym.square(x.symbol)) * math.sqrt(2 / math.pi)
    return x.symbol * 0.5 * (mx.sym.tanh(inner) + 1)


def _elu(_call: AtenCall, x: Tensor, alpha: float, scale: float = 1, input_scale: float = 1) -> Result:
    if (scale, input_scale) != (1, 1):
        raise UnsupportedError("with a scale")
    return mx.sym.LeakyReLU(x.symbol, act_type="elu", slope=alpha)


def _leaky(_call: AtenCall, x: Tensor, slope: float) -> Result:
    if not 0 < slope < 1:  # MXNet reads the input's sign from the output.
        return mx.sym.relu(x.symbol) * (1 - slope) + x.symbol * slope
    return mx.sym.LeakyReLU(x.symbol, act_type="leaky", slope=slope)


def _softplus(_call: AtenCall, x: Tensor, beta: float, _threshold: float) -> Result:
    if beta == 1:
        return mx.sym.Activation(x.symbol, act_type="softrelu")
    return mx.sym.Activation(x.symbol * beta, act_type="softrelu") / beta


def _softmax(call: AtenCall, x: Tensor, axis: int, _dtype: Any) -> Result:
    function = mx.sym.log_softmax if "log" in call.op else mx.sym.softmax
    return function(x.symbol, axis=call.net.along(x, axis))


def _reduced(call: AtenCall, op: str, x: Tensor, given: Sequence[int] | None) -> Tensor:
    """Reduce some axes or all, and keep them at size 1."""
    axes = tuple(sorted(call.net.along(x, axis) for axis in given or range(x.rank)))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if (op, axes, x.rank) == ("mean", (2, 3), 4):
        return Tensor(global_pool(x.symbol, "avg"), shape)
    return Tensor(getattr(mx.sym, op)(x.symbol, axis=axes, keepdims=True), shape)


def _reduce(call: AtenCall, x: Tensor, axes: Any = None, *_settings: Any) -> Result:
    if isinstance(axes, int):
        axes = [axes]
    elif not isinstance(axes, list | tuple):  # Without axes, the dtype comes in their place.
        axes = None
    return call.net.reshape(_reduced(call, call.op.removeprefix("a"), x, axes), call.shape)


def _extreme(call: AtenCall, x: Value, other: Any = None, *_settings: Any) -> Result:
    """Take the maximum or minimum of two values, or along an axis. The indices are not returned."""
    if isinstance(other, Tensor | torch.Tensor):
        return combine(call, f"{call.op}imum", x, other)
    return _reduce(call, call.net.tensor(x), other)


def _variance(call: AtenCall, x: Tensor, *settings: Any) -> list[Result]:
    """Compute the variance or the standard deviation, and the mean if the operator returns that too."""
    given = dict(zip((one.name for one in call.target._schema.arguments[1:]), settings, strict=True))
    correction = given.get("correction", given.get("unbiased"))
    mean = _reduced(call, "mean", x, given.get("dim"))
    squares = Tensor(mx.sym.square(mx.sym.broadcast_sub(x.symbol, mean.symbol)), x.shape)
    variance = _reduced(call, "mean", squares, given.get("dim")).symbol
    count = math.prod(x.shape) // math.prod(mean.shape)
    if correction is None:
        correction = 1
    if correction:
        variance = variance * (count / (count - correction))
    if call.op.startswith("std"):
        variance = mx.sym.sqrt(variance)
    results = [Tensor(variance, mean.shape), mean][: len(call.shapes)]
    return [call.net.reshape(result, call.shape) for result in results]


def _norm(call: AtenCall, x: Tensor, order: Any = 2, axes: Any = None, *_settings: Any) -> Result:
    if order not in (2, None):
        raise UnsupportedError(f"of order {order}")
    total = _reduced(call, "sum", Tensor(mx.sym.square(x.symbol), x.shape), axes)
    # PyTorch's gradient at a length of 0 is 0, and a bare root's is NaN.
    length = mx.sym.sqrt(mx.sym.maximum(total.symbol, 1e-30))
    return call.net.reshape(Tensor(length, total.shape), call.shape)


ARITHMETIC: dict[str, Converter] = {
    **dict.fromkeys(_UNARY, lambda call, x: getattr(mx.sym, call.op)(x.symbol)),
    **dict.fromkeys(_ACTIVATIONS, _activation),
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys(("softmax", "_softmax", "log_softmax", "_log_softmax"), _softmax),
    **dict.fromkeys(("mean", "sum", "amax", "amin"), _reduce),
    **dict.fromkeys(("max", "min"), _extreme),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _variance),
    **dict.fromkeys(("norm", "linalg_vector_norm"), _norm),
    **dict.fromkeys(("clamp", "clip", "hardtanh"), _clamp),
    "addcmul": _addcmul,
    "clamp_max": lambda call, x, high: _clamp(call, x, None, high),
    "clamp_min": lambda call, x, low: _clamp(call, x, low, None),
    "elu": _elu,
    "gelu": _gelu,
    "leaky_relu": _leaky,
    "masked_fill": lambda call, x, mask, number: _where(call, mask, number, x),
    "neg": lambda _, x: mx.sym.negative(x.symbol),
    "prelu": lambda call, x, slope: mx.sym.LeakyReLU(x.symbol, call.net.symbol(slope), act_type="prelu"),
    "relu6": lambda _, x: mx.sym.clip(x.symbol, 0, 6),
    "rsub": _reversed_difference,
    "selu": lambda _, x: mx.sym.LeakyReLU(x.symbol, act_type="selu"),
    "softplus": _softplus,
    "where": _where,
}
