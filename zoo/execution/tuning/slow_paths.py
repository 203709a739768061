"""The pass that keeps a few operators from MXNet's slow or imprecise paths on the CPU."""

import math
from dataclasses import replace

import numpy as np

from zoo.execution.repairs import is_average_rounded_up, plain_prelu
from zoo.graph import Graph
from zoo.graph.node import Node, Port, operator

_LONGEST_PLAIN_SUM = 1 << 14


def without_slow_paths(graph: Graph) -> Graph:
    """Give the same function with the same weights, for inputs of the graph's size."""
    return graph.rewritten(_faster, keep_shapes=True)


def _faster(original: Node, node: Node) -> Node:
    if "num_group" in node.kind.settings and node["num_group"] > 1:
        return _without_blocks_of_4(original, node)
    if node.activation == "prelu" and len(original.input_shapes[1]) > 1:  # MXNet's takes only a vector.
        return plain_prelu(original, node)
    if node.op == "InstanceNorm" and math.prod(original.shape[2:]) > _LONGEST_PLAIN_SUM:
        return _norm_by_means(original, node)
    if is_average_rounded_up(node) and not node["count_include_pad"]:
        return _symmetric_average(original, node)
    return node


def _without_blocks_of_4(original: Node, node: Node) -> Node:
    """Restore the plain layout around a grouped convolution, by reshapes that change nothing.

    With AVX-512, oneDNN gives one of 4 or 20 channels a group a layout in blocks of 4, on which BatchNorm
    is 50 times slower.
    """
    filters, inputs_per_group = original.input_shapes[1][:2]
    if math.gcd(filters // node["num_group"], inputs_per_group, 8) != 4:
        return node
    before = operator(f"{node.name}_in", "Reshape", node.inputs[0], shape=(-2,))  # For the gradient
    convolution = replace(node, inputs=((before, 0), *node.inputs[1:]))
    return operator(f"{node.name}_out", "Reshape", convolution, shape=(-2,))


def _norm_by_means(original: Node, node: Node) -> Node:
    """Write InstanceNorm with means. Its own sums lose four digits over a GroupNorm's feature map."""
    name, (x, *vectors) = node.name, node.inputs
    over_pixels = {"axis": tuple(range(2, original.rank)), "keepdims": True}
    by_channel = (1, -1) + (1,) * (original.rank - 2)
    gamma, beta = (operator(f"{name}_{n}", "Reshape", one, shape=by_channel) for n, one in enumerate(vectors))
    mean = operator(f"{name}_mean", "mean", x, **over_pixels)
    centred = operator(f"{name}_centred", "broadcast_sub", x, mean)
    square = operator(f"{name}_square", "square", centred)
    variance = operator(f"{name}_variance", "mean", square, **over_pixels)
    floored = operator(f"{name}_floored", "_plus_scalar", variance, scalar=node["eps"])
    factor = operator(f"{name}_factor", "broadcast_mul", operator(f"{name}_root", "rsqrt", floored), gamma)
    return operator(name, "broadcast_add", operator(f"{name}_scaled", "broadcast_mul", centred, factor), beta)


def _symmetric_average(original: Node, node: Node) -> Node:
    """Pad an average on both sides. MXNet keeps one whose kernel overhangs the edge from oneDNN.

    One more stride of padding on each side adds a first row and column, and changes no other. The padding is
    counted and then divided out, since MXNet otherwise prints a line for each such layer.
    """
    kernel, stride, pad = node["kernel"], node["stride"], node["pad"] or (0, 0)
    if not len(kernel) == len(stride) == len(pad) == 2 or node["layout"] != "NCHW":
        return node
    sizes, wider = original.input_shapes[0][2:], np.add(pad, stride)
    hangs_over = (np.add(sizes, pad) + pad - kernel) % stride
    if (wider >= kernel).any() or not hangs_over.all():
        return node
    pool = node.changed(pooling_convention="valid", count_include_pad=True, pad=tuple(wider.tolist()))

    def average(name: str, source: Port) -> Node:
        x = operator(f"{name}_wider", pool.op, source, **pool.attrs)
        for axis in (2, 3):
            x = operator(f"{name}_cut{axis}", "slice_axis", x, axis=axis, begin=1, end=None)
        return x

    ones = operator(f"{node.name}_ones", "_ones", shape=(1, 1, *sizes))
    factors = operator(f"{node.name}_factors", "reciprocal", average(f"{node.name}_share", (ones, 0)))
    return operator(node.name, "broadcast_mul", average(node.name, node.inputs[0]), factors)
