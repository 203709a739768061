"""Lowers activations and arithmetic."""

import math
from collections.abc import Callable

import numpy as np

from zoo.formats.plain import layers as plain
from zoo.formats.plain.layers import Array, PlainLayer, affine
from zoo.formats.plain.values import BATCH, Values, map_shape
from zoo.graph.node import Node, UnsupportedError

_UNBOUNDED = 1e30
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
# The scale and shift that each operation with a constant amounts to. In "rsub" the constant comes first.
_AS_AFFINE: dict[str, Callable[[Array], tuple[object, object]]] = {
    "add": lambda constant: (1, constant),
    "sub": lambda constant: (1, -constant),
    "rsub": lambda constant: (-1, constant),
    "mul": lambda constant: (constant, 0),
    "div": lambda constant: (1 / constant, 0),
}


def _function(node: Node, x: PlainLayer) -> PlainLayer:
    return plain.Function(node.name, [x], x.shape, node.activation or node.op)


def _leaky_relu(node: Node, x: PlainLayer) -> PlainLayer:
    node.require("act_type", "leaky", "elu", "selu")
    if node.activation == "leaky":
        return plain.Leaky(node.name, [x], x.shape, np.array([node["slope"]]), is_learned=False)
    if node.activation == "elu":
        return plain.Elu(node.name, [x], x.shape, node["slope"])
    return affine(node.name, plain.Elu(f"{node.name}_elu", [x], x.shape, _SELU_ALPHA), _SELU_SCALE)


def _clip(node: Node, x: PlainLayer) -> PlainLayer:
    low = node["a_min"] if node["a_min"] > -_UNBOUNDED else -math.inf
    high = node["a_max"] if node["a_max"] < _UNBOUNDED else math.inf
    return plain.Clip(node.name, [x], x.shape, low, high)


def _hard_sigmoid(node: Node, x: PlainLayer) -> PlainLayer:
    return plain.Clip(node.name, [affine(f"{node.name}_line", x, node["alpha"], node["beta"])], x.shape, 0, 1)


def _dropout(node: Node, x: PlainLayer) -> PlainLayer:
    """Lower dropout. Stochastic depth does nothing in inference, and has no layer."""
    node.require("mode", "training")
    if node["axes"] or not node["p"]:
        return x
    return plain.Dropout(node.name, [x], x.shape, node["p"])


def _with_scalar(word: str) -> Callable[[Node, PlainLayer], PlainLayer]:
    return lambda node, x: affine(node.name, x, *_AS_AFFINE[word](np.array(node["scalar"])))


# These treat each value alike, so it does not matter how their input is laid out.
OF_ONE_VALUE: dict[str, Callable[[Node, PlainLayer], PlainLayer]] = {
    **dict.fromkeys(("Activation", "relu", "sigmoid", "tanh", "abs"), _function),
    **dict.fromkeys(("_copy", "BlockGrad"), lambda _, x: x),
    "LeakyReLU": _leaky_relu,
    "clip": _clip,
    "hard_sigmoid": _hard_sigmoid,
    "Dropout": _dropout,
    "negative": lambda node, x: affine(node.name, x, -1),
    "square": lambda node, x: plain.Power(node.name, [x], x.shape, 2),
    "sqrt": lambda node, x: plain.Power(node.name, [x], x.shape, 0.5),
    "_power_scalar": lambda node, x: plain.Power(node.name, [x], x.shape, node["scalar"]),
    "_plus_scalar": _with_scalar("add"),
    "_minus_scalar": _with_scalar("sub"),
    "_rminus_scalar": _with_scalar("rsub"),
    "_mul_scalar": _with_scalar("mul"),
    "_div_scalar": _with_scalar("div"),
    "_maximum_scalar": lambda node, x: plain.Clip(node.name, [x], x.shape, node["scalar"], math.inf),
    "_minimum_scalar": lambda node, x: plain.Clip(node.name, [x], x.shape, -math.inf, node["scalar"]),
}


def prelu(values: Values, node: Node) -> PlainLayer:
    x = values.layer(node.inputs[0])
    return plain.Leaky(node.name, [x], x.shape, values.array(node, 1).ravel(), is_learned=True)


def arithmetic(values: Values, node: Node) -> PlainLayer:
    word, shape = node.op.rpartition("_")[2], map_shape(node.shape)
    first, second = map(values.constants.get, node.inputs)
    if second is not None:
        return _with_constant(node, values.layer(node.inputs[0]), word, second)
    if first is not None and word != "div":
        return _with_constant(node, values.layer(node.inputs[1]), "rsub" if word == "sub" else word, first)
    if word == "div":
        raise UnsupportedError("by a value that depends on the image")
    larger, smaller = inputs = list(map(values.layer, node.inputs))
    if node.input_shapes[0] == node.input_shapes[1]:
        return plain.Combine(node.name, inputs, shape, word)
    if smaller.shape == shape:
        larger, smaller = smaller, larger
    is_gate = word == "mul" and {len(one) for one in node.input_shapes} == {4}
    if not is_gate or (larger.shape, smaller.shape) != (shape, (shape[0], 1, 1)):
        raise UnsupportedError("of unequal shapes, other than a gate on each channel")
    return plain.Gate(node.name, [larger, smaller], shape)


def _with_constant(node: Node, x: PlainLayer, word: str, constant: Array) -> PlainLayer:
    if word not in _AS_AFFINE or x.shape != map_shape(node.shape):
        raise UnsupportedError("with a constant")
    spread = np.broadcast_to(constant.astype(np.float64), node.shape).reshape(BATCH, *x.shape)[0]
    if constant.size == 1:
        spread = spread[:1, :1, :1]
    elif (spread == spread[:, :1, :1]).all():
        spread = spread[:, :1, :1]
    return affine(node.name, x, *_AS_AFFINE[word](spread))
