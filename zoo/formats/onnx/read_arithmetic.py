"""ONNX's activations, arithmetic and reductions."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from zoo.formats.onnx.call import OnnxCall
from zoo.formats.onnx.values import Known, OnnxTensor
from zoo.formats.onnx.write_layers import ACTIVATIONS
from zoo.graph.blocks import activation, arithmetic, global_average
from zoo.graph.node import UnsupportedError
from zoo.runtime import Symbol, mx

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_ACTIVATIONS = {op: act_type for act_type, op in ACTIVATIONS.items()}
_UNARY = ("Abs", "Ceil", "Erf", "Exp", "Floor", "Log", "Reciprocal", "Sqrt")
_REDUCTIONS = ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "ReduceSumSquare")
# MXNet's name for each
_BINARY = {
    **dict.fromkeys(("Add", "Sum", "Mean"), "add"),
    **{"Sub": "sub", "Mul": "mul", "Div": "div", "Pow": "power", "Max": "maximum", "Min": "minimum"},
}


def _combine(call: OnnxCall) -> Symbol:
    shapes = {one.shapes if isinstance(one, OnnxTensor) else None for one in call.inputs}
    combine = partial(arithmetic, _BINARY[call.op], are_alike=len(shapes) == 1)
    result = reduce(combine, [_term(call, slot) for slot in range(len(call.inputs))])
    if call.op == "Mean":
        return result / len(call.inputs)
    return result


def _term(call: OnnxCall, slot: int) -> Any:
    value = call.inputs[slot]
    if isinstance(value, Known) and not value.shape:
        return float(value.fixed())
    return call.operand(slot)


def _clip(call: OnnxCall) -> Symbol:
    low = np.ravel(call.setting("min", 1, -math.inf))[0].item()
    high = np.ravel(call.setting("max", 2, math.inf))[0].item()
    x = call.x
    if low > -3e38 and low <= high < 3e38:
        return mx.sym.clip(x, low, high)
    if low > -3e38:
        x = mx.sym.maximum(x, low)
    if high < 3e38:
        x = mx.sym.minimum(x, high)
    return x


def _leaky(call: OnnxCall, kind: str, default: float) -> Symbol:
    return mx.sym.LeakyReLU(call.x, act_type=kind, slope=call.attribute("alpha", default))


def _prelu(call: OnnxCall) -> Symbol:
    slope, rank = call.known(1).fixed(), len(call.shape)
    sizes = (1,) * (rank - slope.ndim) + slope.shape
    if rank > 1 and slope.size == sizes[1]:
        return mx.sym.LeakyReLU(call.images, call.weight(1, "gamma", slope.ravel()), act_type="prelu")
    x = call.x
    above = mx.sym.relu(x)
    return above + mx.sym.broadcast_mul(x - above, call.weight(1, "gamma"))


def _gelu(call: OnnxCall) -> Symbol:
    x = call.x
    if call.require("approximate", "none", "tanh") == "none":
        return mx.sym.LeakyReLU(x, act_type="gelu")
    return x * 0.5 * (mx.sym.tanh((x + 0.044715 * x * x * x) * math.sqrt(2 / math.pi)) + 1)


def _hard_sigmoid(call: OnnxCall) -> Symbol:
    return mx.sym.hard_sigmoid(call.x, alpha=call.attribute("alpha", 0.2), beta=call.attribute("beta", 0.5))


def _softmax(call: OnnxCall) -> Symbol:
    function = mx.sym.softmax if call.op == "Softmax" else mx.sym.log_softmax
    axis = call.axis(call.attribute("axis", -1 if call.opset >= 13 else 1))
    if call.opset >= 13 or math.prod(call.shape[axis + 1 :]) == 1:
        return function(call.x, axis=axis)
    for later in range(axis, len(call.shape)):  # Earlier opsets take all the later axes together.
        call.axis(later)
    return mx.sym.reshape_like(function(mx.sym.reshape(call.x, (0,) * axis + (-1,)), axis=-1), call.x)


def _reduce(call: OnnxCall) -> Symbol:
    keeps, axes = bool(call.attribute("keepdims", 1)), call.setting("axes", 1)
    if call.attribute("noop_with_empty_axes", 0) and not axes:
        of_one_value = {"ReduceL2": mx.sym.abs, "ReduceSumSquare": mx.sym.square}
        return of_one_value.get(call.op, mx.sym.identity)(call.x)
    axes = tuple(sorted(map(call.axis, axes or range(len(call.shape)))))
    if not keeps and len(axes) == len(call.shape):
        raise UnsupportedError("to a single number")
    if call.op == "ReduceMean" and axes == (2, 3) and len(call.shape) == 4:
        pooled = global_average(call.x, f"{call.name}_pool")
        return pooled if keeps else mx.sym.flatten(pooled)
    if call.op in ("ReduceL2", "ReduceSumSquare"):
        squares = mx.sym.sum(mx.sym.square(call.x), axis=axes, keepdims=keeps)
        return mx.sym.sqrt(squares) if call.op == "ReduceL2" else squares
    return getattr(mx.sym, call.op.removeprefix("Reduce").lower())(call.x, axis=axes, keepdims=keeps)


def _cast(call: OnnxCall) -> Symbol:
    call.attribute("saturate"), call.attribute("round_mode")  # Both are for 8-bit floats.
    if (kind := call.attribute("to")) not in FLOATS:
        raise UnsupportedError(f"to {TensorProto.DataType.Name(kind)}")
    return call.x


def _filled(call: OnnxCall) -> Symbol:
    """Fill a tensor of a layer's shape. Any other ConstantOfShape is folded."""
    value = call.attribute("value")
    number = float(numpy_helper.to_array(value).item()) if value else 0.0
    tensor = call.known(0).shape_of
    assert tensor
    return mx.sym.ones_like(call.symbol(tensor)) * number


ARITHMETIC: dict[str, Callable[[OnnxCall], Any]] = {
    **dict.fromkeys(_ACTIVATIONS, lambda call: mx.sym.Activation(call.x, act_type=_ACTIVATIONS[call.op])),
    **dict.fromkeys(_UNARY, lambda call: getattr(mx.sym, call.op.lower())(call.x)),
    **dict.fromkeys(_BINARY, _combine),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "Cast": _cast,
    "Clip": _clip,
    "ConstantOfShape": _filled,
    "Elu": lambda call: _leaky(call, "elu", 1.0),
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda call: call.x * mx.sym.hard_sigmoid(call.x, alpha=1 / 6, beta=0.5),
    "LeakyRelu": lambda call: _leaky(call, "leaky", 0.01),
    "Mish": lambda call: activation(call.x, call.name, "mish"),
    "Neg": lambda call: mx.sym.negative(call.x),
    "PRelu": _prelu,
    "Selu": lambda call: _leaky(call, "elu", 1.6732632) * call.attribute("gamma", 1.050701),
}
