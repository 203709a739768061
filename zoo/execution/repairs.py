"""Graph rewrites that work around MXNet's faults. Saved models never hold them."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from zoo.execution.precision import in_float16
from zoo.graph import INPUT, Graph, Node, Shape
from zoo.runtime import Symbol
from zoo.runtime.devices import onednn_block

# From a node and the shapes of its inputs to what takes its place
_Rule = Callable[[Node, list[Shape]], Node]


def for_training(symbol: Symbol, input_shape: Shape, on_cpu: bool, float16: bool) -> Symbol:
    symbol = with_right_gradients(symbol, input_shape, on_cpu)
    symbol = tuned_for_cpu(symbol, input_shape) if on_cpu else symbol
    return in_float16(symbol) if float16 else symbol


def tuned_for_cpu(symbol: Symbol, input_shape: Shape) -> Symbol:
    """The same function with the same arrays, for inputs of this shape."""
    return _rewritten(symbol, input_shape, _tuning_for)


def with_right_gradients(symbol: Symbol, input_shape: Shape, on_cpu: bool) -> Symbol:
    """The same function with the same arrays, for training only."""
    return _rewritten(symbol, input_shape, partial(_repair_for, on_cpu=on_cpu))


def _rewritten(symbol: Symbol, input_shape: Shape, rule_for: Callable[[Node], _Rule | None]) -> Symbol:
    graph = Graph(symbol)
    rules = {node: rule for node in graph.operators if (rule := rule_for(node))}
    if not rules:
        return symbol
    shapes = graph.port_shapes((1, *input_shape))

    def apply(original: Node, node: Node) -> Node:
        if node.is_variable and node.name != INPUT:  # MXNet cannot infer them through what the rules add.
            return replace(node, attrs=node.attrs | {"__shape__": str(shapes[original, 0])})
        if original not in rules:
            return node
        return rules[original](node, [shapes[port] for port in original.inputs])

    return graph.rewritten(apply)


def _tuning_for(node: Node) -> _Rule | None:
    if node.attrs.get("num_group", "1") != "1":
        return _without_blocks_of_4
    if node.op == "LeakyReLU" and node.attrs.get("act_type") == "prelu":  # MXNet's takes only a vector.
        return lambda node, shapes: _plain_prelu(node, shapes) if len(shapes[1]) > 1 else node
    return _symmetric_average if _is_average_rounded_up(node) and not _counts_padding(node) else None


def _repair_for(node: Node, on_cpu: bool) -> _Rule | None:
    if node.op == "LeakyReLU":
        return {"prelu": _plain_prelu, "selu": _plain_selu}.get(node.attrs.get("act_type", ""))
    if node.op == "Concat" and on_cpu and onednn_block():
        return _concat_with_plain_gradient
    return _padded_average if _is_average_rounded_up(node) and _counts_padding(node) else None


def _is_average_rounded_up(node: Node) -> bool:
    is_average = node.op == "Pooling" and node.attrs.get("pool_type") == "avg"
    return (
        is_average and node.attrs.get("pooling_convention") == "full" and not node.flag("global_pool", False)
    )


def _counts_padding(node: Node) -> bool:
    return node.attrs.get("count_include_pad", "None").lower() not in ("false", "0")


def _without_blocks_of_4(node: Node, shapes: list[Shape]) -> Node:
    """With AVX-512, oneDNN gives a grouped convolution of 4 or 20 channels a group a layout in blocks of
    4, on which BatchNorm is 50 times slower. A reshape that changes nothing restores the plain layout.
    """
    filters, inputs_per_group = shapes[1][:2]
    if math.gcd(filters // int(node.attrs["num_group"]), inputs_per_group, 8) != 4:
        return node
    before = _plain_layout(f"{node.name}_in", node.inputs[0])  # For the gradient
    return _plain_layout(f"{node.name}_out", (replace(node, inputs=((before, 0), *node.inputs[1:])), 0))


def _symmetric_average(node: Node, shapes: list[Shape]) -> Node:
    """MXNet keeps an average whose last window hangs over the edge from oneDNN, and takes five times as long.

    One more stride of padding on each side adds a first row and column, and changes no other. The padding is
    counted and then divided out, since MXNet otherwise prints a line for each such layer.
    """
    kernel, stride, pad = node.numbers("kernel"), node.numbers("stride"), node.numbers("pad") or [0, 0]
    if not len(kernel) == len(stride) == len(pad) == 2 or node.attrs.get("layout", "None") not in (
        "None",
        "NCHW",
    ):
        return node
    wider = np.add(pad, stride)
    if (wider >= kernel).any() or not ((np.add(shapes[0][2:], pad) + pad - kernel) % stride).all():
        return node
    attrs = node.attrs | {
        "pooling_convention": "valid",
        "count_include_pad": "True",
        "pad": str(tuple(wider.tolist())),
    }

    def average(name: str, source: tuple[Node, int]) -> tuple[Node, int]:
        x = Node(f"{name}_wider", node.op, attrs, (source,)), 0
        for axis in "23":
            x = Node(f"{name}_cut{axis}", "slice_axis", {"axis": axis, "begin": "1", "end": "None"}, (x,)), 0
        return x

    ones = Node(f"{node.name}_ones", "_ones", {"shape": str((1, 1, *shapes[0][2:]))}, ()), 0
    factors = Node(f"{node.name}_factors", "reciprocal", {}, (average(f"{node.name}_share", ones),)), 0
    return Node(node.name, "broadcast_mul", {}, (average(node.name, node.inputs[0]), factors))


def _concat_with_plain_gradient(node: Node, shapes: list[Shape]) -> Node:
    """MXNet fails to cut a gradient in the middle of one of oneDNN's blocks. A slice's is never in blocks."""
    if len(shapes[0]) != 4 or int(node.attrs.get("dim", 1)) % 4 != 1:
        return node
    if not any(shape[1] % onednn_block() for shape in shapes) or sum(shape[1] for shape in shapes) % 4:
        return node
    joined = replace(node, name=f"{node.name}_joined"), 0
    return Node(node.name, "slice_axis", {"axis": "1", "begin": "0", "end": "None"}, (joined,))


def _plain_prelu(node: Node, shapes: list[Shape]) -> Node:
    """In a compiled graph, MXNet's PReLU overwrites the incoming gradient before it has computed that of
    its slopes, which then come out multiplied by the slopes.
    """
    x, slope = node.inputs
    if len(shapes[1]) == 1:
        by_channel = (1, -1) + (1,) * (len(shapes[0]) - 2)
        slope = Node(f"{node.name}_slope", "Reshape", {"shape": str(by_channel)}, (slope,)), 0
    above = Node(f"{node.name}_above", "relu", {}, (x,)), 0
    below = Node(f"{node.name}_below", "elemwise_sub", {}, (x, above)), 0
    scaled = Node(f"{node.name}_scaled", "broadcast_mul", {}, (below, slope)), 0
    return Node(node.name, "elemwise_add", {}, (above, scaled))


def _plain_selu(node: Node, _shapes: list[Shape]) -> Node:
    """The gradient of MXNet's SELU is off for negative inputs."""
    elu = Node(f"{node.name}_elu", "LeakyReLU", {"act_type": "elu", "slope": "1.6732632"}, node.inputs)
    return Node(node.name, "_mul_scalar", {"scalar": "1.050701"}, ((elu, 0),))


def _padded_average(node: Node, _shapes: list[Shape]) -> Node:
    """An average that rounds up counts the padding, but not what hangs over it.

    oneDNN's gradient divides by the whole window. Padding first and counting only real pixels is right.
    """
    x, pads = node.inputs[0], node.numbers("pad")
    if any(pads):
        widths = (0, 0, 0, 0, *(pad for pad in pads for _ in range(2)))
        x = Node(f"{node.name}_pad", "Pad", {"mode": "constant", "pad_width": str(widths)}, (x,)), 0
    attrs = {key: value for key, value in node.attrs.items() if key != "pad"}
    return Node(node.name, node.op, attrs | {"count_include_pad": "False"}, (x,))


def _plain_layout(name: str, source: tuple[Node, int]) -> Node:
    return Node(name, "Reshape", {"shape": "(-2,)"}, (source,))
