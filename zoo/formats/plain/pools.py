"""Lowers the operators that pool."""

import numpy as np

from zoo.formats.plain.layers import Array, GlobalPool, PlainLayer, Pool
from zoo.formats.plain.values import Values, map_shape
from zoo.graph.geometry import Window, reduced_axes, window_of
from zoo.graph.node import Node, UnsupportedError

_NEVER_THE_MAXIMUM = -1e30


def pooling(values: Values, node: Node) -> PlainLayer:
    node.require("pool_type", "max", "avg")
    shape, is_maximum = map_shape(node.shape), node["pool_type"] == "max"
    if node["global_pool"]:
        return GlobalPool(node.name, [values.layer(node.inputs[0])], shape, is_maximum)
    window, padder = window_of(node), node.input(0)
    counts_padding = not is_maximum and node["count_include_pad"]
    if any(window.ends_in_padding(node.input_shapes[0][2:])) and not counts_padding:
        raise UnsupportedError("with a window that holds no pixel")
    source, before = node.inputs[0], (0, 0)
    if padder.op == "Pad" and _is_neutral(padder, window, is_maximum):
        source, before = padder.inputs[0], padder["pad_width"][4::2]
    pad = (window.pad[0] + before[0], window.pad[1] + before[1])
    divisors = None if is_maximum else (_divisors(node, window, 0), _divisors(node, window, 1))
    return Pool(
        node.name, [values.layer(source)], shape, Window(window.kernel, window.stride, pad, (1, 1)), divisors
    )


def reduction(values: Values, node: Node) -> PlainLayer:
    """Lower a mean or a maximum."""
    if node.rank != 4 or reduced_axes(node) != [2, 3]:
        raise UnsupportedError("over anything but the rows and columns of a map")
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
    window = Window((rows, columns), (rows, columns), (0, 0), (1, 1))
    return Pool(node.name, [source], shape, window, (np.full(shape[1], rows), np.full(shape[2], columns)))


def covered(starts: Array, kernel: int, first: int, end: int) -> Array:
    """Count the cells from ``first`` to before ``end`` that each window along an axis holds."""
    return np.minimum(starts + kernel, end) - np.maximum(starts, first)


def starts_of(pool: Pool, axis: int) -> Array:
    return np.arange(pool.shape[1 + axis]) * pool.window.stride[axis] - pool.window.pad[axis]


def _is_neutral(padder: Node, window: Window, is_maximum: bool) -> bool:
    """Say whether the pool gives the same if it passes over what this Pad adds."""
    widths = padder["pad_width"][4:]
    if any(max(widths[2 * axis : 2 * axis + 2]) + window.pad[axis] >= window.kernel[axis] for axis in (0, 1)):
        return False
    if padder["mode"] != "constant":
        return is_maximum and padder["mode"] == "edge"
    return padder["constant_value"] <= _NEVER_THE_MAXIMUM if is_maximum else padder["constant_value"] == 0


def _divisors(node: Node, window: Window, axis: int) -> Array:
    size, pad = node.input_shapes[0][2 + axis], window.pad[axis]
    starts = np.arange(node.shape[2 + axis]) * window.stride[axis] - pad
    counted_pad = pad if node["count_include_pad"] else 0
    return covered(starts, window.kernel[axis], -counted_pad, size + counted_pad)
