"""Lowers a graph to plain layers, in the order of the file that it came from, if any."""

from collections.abc import Callable, Mapping

import numpy as np

from zoo.formats.layer import PLACE_NOTE, SCALE_NOTE
from zoo.formats.plain import layers as plain
from zoo.formats.plain import pointwise, pools
from zoo.formats.plain.functions import Match, find_functions
from zoo.formats.plain.layers import Array, PlainLayer, affine, merge_affines, needed
from zoo.formats.plain.values import BATCH, Values, View, map_shape
from zoo.graph import Arrays, Graph, Shape
from zoo.graph.geometry import kernel_of, output_padding, softmax_axis_and_temperature
from zoo.graph.node import Node, Port, UnsupportedError
from zoo.graph.translation import Unsupported
from zoo.runtime import Symbol

_ARITHMETIC = ("add", "sub", "mul", "div", "maximum")
_MOVES = {
    *("Reshape", "Flatten", "squeeze", "expand_dims", "reshape_like", "transpose", "SwapAxis"),
    *("slice", "slice_axis", "SliceChannel", "reverse", "Pad"),
}


def lowered(
    symbol: Symbol,
    arrays: Arrays,
    input_shape: Shape,
    functions: Mapping[str, Callable[[Symbol], Symbol]],
    unsupported: Unsupported,
) -> list[PlainLayer]:
    """List the layers, from the input to the output.

    Whatever computes one of the format's ``functions`` becomes a ``Function`` of that name.
    """
    graph = Graph(symbol, (BATCH, *input_shape))
    values, matches = Values(graph, arrays), find_functions(graph, functions)
    for node in _in_written_order(graph):
        if values.fold(node) or (node in matches and not matches[node]):
            continue
        try:
            _lower(values, node, matches.get(node))
        except UnsupportedError as error:
            unsupported.add(node.op, error, node.name)
            values.refuse(node)
    head = graph.heads[0]
    try:
        output = values.layer(head)
    except UnsupportedError as error:
        unsupported.add("An output", error, head[0].name)
        output = values.layers[-1]
    return merge_affines(needed(values.layers, output))


def _in_written_order(graph: Graph) -> list[Node]:
    """Sort the operators as the file had them, if the graph came from one."""
    places: dict[Node, int] = {}
    for node in graph.nodes:
        own = 0 if node.is_variable else int(node.attrs.get(PLACE_NOTE, 0))
        places[node] = max([own, *(places[source] for source in node.sources())])
    return sorted(graph.operators, key=lambda node: places[node])


def _lower(values: Values, node: Node, match: Match | None) -> None:
    if match:
        _of_each_value(values, node, match.source, lambda x: _named_function(node.name, x, match.name))
    elif node.activation == "prelu":
        _keep(values, node, pointwise.prelu(values, node))
    elif node.op in pointwise.OF_ONE_VALUE:
        _of_each_value(values, node, node.inputs[0], lambda x: pointwise.OF_ONE_VALUE[node.op](node, x))
    elif node.op == "Pad" and (node["mode"], node["constant_value"]) != ("constant", 0):
        # A pool after it may still absorb it.
        values.views[node, 0] = View(values.view(node.inputs[0]).layer, flaw="padding that is not zeros")
    elif node.op in _MOVES:
        values.move(node)
    elif node.op in _LAYERS:
        _keep(values, node, _LAYERS[node.op](values, node))
    else:
        raise UnsupportedError


def _named_function(name: str, x: PlainLayer, kind: str) -> PlainLayer:
    return x if kind == "linear" else plain.Function(name, [x], x.shape, kind)


def _of_each_value(
    values: Values, node: Node, source: Port, apply: Callable[[PlainLayer], PlainLayer]
) -> None:
    """Apply a function before any reshape, so that a flattened input needs no layer for that."""
    layer, index = values.shuffled_layer(source)
    result = apply(layer)
    _keep(values, node, result)
    if index is not None:
        values.views[node, 0] = View(result, index, values.view(source).name)


def _keep(values: Values, node: Node, layer: PlainLayer) -> None:
    """Make a layer the node's value. It may be an old one, or the last of several new ones."""
    if layer in values.layers:
        values.views[node, 0] = View(layer)
        return
    for source in layer.inputs:
        _keep(values, node, source)
    values.add(node, layer)


def _bias(values: Values, node: Node) -> Array | None:
    return values.array(node, 2) if len(node.inputs) > 2 else None


def _convolution(values: Values, node: Node) -> PlainLayer:
    is_transposed = node.op == "Deconvolution"
    if is_transposed and any(output_padding(node)):
        raise UnsupportedError("with output padding")
    source, shape, kernel = values.layer(node.inputs[0]), map_shape(node.shape), kernel_of(node)
    weight, bias = values.array(node, 1), _bias(values, node)
    return plain.Convolution(
        node.name, [source], shape, weight, bias, kernel, node["num_group"], is_transposed
    )


def _dense(values: Values, node: Node) -> PlainLayer:
    shape, weight = map_shape(node.shape), values.array(node, 1)
    if len(node.shape) != 2:
        raise UnsupportedError("on the last axis of a feature map")
    source, index = values.shuffled_layer(node.inputs[0])
    if index is not None:
        weight = weight.take(np.argsort(index[0].ravel()), axis=1)
    return plain.Dense(node.name, [source], shape, weight, _bias(values, node))


def _batch_norm(values: Values, node: Node) -> PlainLayer:
    if node.axis() != 1:
        raise UnsupportedError("on another axis than the channels")
    source = values.layer(node.inputs[0])
    gamma, beta, mean, variance = (values.array(node, slot) for slot in range(1, 5))
    scale_name = node.attrs.get(SCALE_NOTE)
    if node["fix_gamma"]:
        gamma = np.ones_like(gamma)
    if node["fix_gamma"] and not beta.any():
        scale_name = ""
    return plain.BatchNorm(
        node.name, [source], source.shape, gamma, beta, mean, variance, node["eps"], scale_name
    )


def _concat(values: Values, node: Node) -> PlainLayer:
    if node.axis("dim") != 1:
        raise UnsupportedError("along another axis than the channels")
    inputs = list(map(values.layer, node.inputs))
    return plain.Concat(node.name, inputs, map_shape(node.shape)) if len(inputs) > 1 else inputs[0]


def _response_norm(values: Values, node: Node) -> PlainLayer:
    x = values.layer(node.inputs[0])
    return plain.ResponseNorm(
        node.name, [x], x.shape, node["nsize"], node["alpha"], node["beta"], node["knorm"]
    )


def _softmax(values: Values, node: Node) -> PlainLayer:
    axis, temperature = softmax_axis_and_temperature(node)
    if axis != 1:
        raise UnsupportedError("over another axis than the channels")
    x = affine(f"{node.name}_temperature", values.layer(node.inputs[0]), 1 / temperature)
    return plain.Softmax(node.name, [x], x.shape)


_LAYERS: dict[str, Callable[[Values, Node], PlainLayer]] = {
    "Convolution": _convolution,
    "Deconvolution": _convolution,
    "FullyConnected": _dense,
    "BatchNorm": _batch_norm,
    "Pooling": pools.pooling,
    "mean": pools.reduction,
    "max": pools.reduction,
    "_contrib_AdaptiveAvgPooling2D": pools.adaptive_average,
    "Concat": _concat,
    "LRN": _response_norm,
    "softmax": _softmax,
    "SoftmaxActivation": _softmax,
    **{f"{kind}_{word}": pointwise.arithmetic for kind in ("elemwise", "broadcast") for word in _ARITHMETIC},
}
