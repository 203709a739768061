"""Lowers the operators that pool."""

import numpy as np

from zoo.formats.plain.layers import GlobalPool, PlainLayer, Pool
from zoo.formats.plain.values import Values, map_shape
from zoo.graph.geometry import Kernel, kernel_of, reduced_axes
from zoo.graph.node import Node, UnsupportedError

_NEVER_THE_MAXIMUM = -1e30


def pooling(values: Values, node: Node) -> PlainLayer:
    node.require("pool_type", "max", "avg")
    shape, is_maximum = map_shape(node.shape), node["pool_type"] == "max"
    if node["global_pool"]:
        return GlobalPool(node.name, [values.layer(node.inputs[0])], shape, is_maximum)
    kernel, padder = kernel_of(node), node.input(0)
    counts_padding = not is_maximum and node["count_include_pad"]
    if any(kernel.ends_in_padding(node.input_shapes[0][2:])) and not counts_padding:
        raise UnsupportedError("with a kernel that covers no pixel")
    source, before = node.inputs[0], (0, 0)
    if padder.op == "Pad" and _is_neutral(padder, kernel, is_maximum):
        source, before = padder.inputs[0], padder["pad_width"][4::2]
    pad = (kernel.pad[0] + before[0], kernel.pad[1] + before[1])
    divisors = None
    if not is_maximum:
        counted = kernel.pad if counts_padding else (0, 0)
        divisors = kernel.on(node.input_shapes[0][2:]).covered(shape[1:], counted, counted)
    kernel = Kernel(kernel.size, kernel.stride, pad, (1, 1))
    return Pool(node.name, [values.layer(source)], shape, kernel, divisors)


def reduction(values: Values, node: Node) -> PlainLayer:
    """Lower a mean or a maximum."""
    if node.rank != 4 or reduced_axes(node) != [2, 3]:
        raise UnsupportedError("over anything but the rows and columns of a feature map")
    return GlobalPool(node.name, [values.layer(node.inputs[0])], map_shape(node.shape), node.op == "max")


def adaptive_average(values: Values, node: Node) -> PlainLayer:
    source, shape = values.layer(node.inputs[0]), map_shape(node.shape)
    if shape[1:] == (1, 1):
        return GlobalPool(node.name, [source], shape, is_maximum=False)
    if shape == source.shape:
        return source
    (rows, rest_of_rows), (columns, rest_of_columns) = map(divmod, source.shape[1:], shape[1:])
    if rest_of_rows or rest_of_columns:
        raise UnsupportedError("to a size that does not divide its input")
    kernel = Kernel((rows, columns), (rows, columns), (0, 0), (1, 1))
    return Pool(node.name, [source], shape, kernel, [np.full(shape[1], rows), np.full(shape[2], columns)])


def _is_neutral(padder: Node, kernel: Kernel, is_maximum: bool) -> bool:
    """Say whether the pool gives the same if its own padding replaces this Pad."""
    widths = padder["pad_width"][4:]
    if any(max(widths[2 * axis : 2 * axis + 2]) + kernel.pad[axis] >= kernel.size[axis] for axis in (0, 1)):
        return False
    if padder["mode"] != "constant":
        return is_maximum and padder["mode"] == "edge"
    if is_maximum:
        return padder["constant_value"] <= _NEVER_THE_MAXIMUM
    return padder["constant_value"] == 0
