"""The pass that keeps training on the CPU from MXNet's sums over broadcast axes.

The gradient of a broadcast is such a sum, which MXNet takes one value at a time. A matrix product or a
depthwise convolution does the same broadcast, and its gradient is two to ten times as fast.
"""

import math

from zoo.graph import INPUT, Graph
from zoo.graph.node import Node, Port, operator

# For each image. Below that, the further operators cost more than they save.
_FEWEST_VALUES = 2048


def with_fast_gradients(graph: Graph) -> Graph:
    """Give the same function with the same weights, for inputs of the graph's size."""
    image_shape = (graph.input_shapes or {})[INPUT][1:]
    of_two = dict(zip(graph.nodes, Graph(graph.symbol, (2, *image_shape)).nodes, strict=True))

    def is_batch_first(node: Node, slot: int) -> bool:
        first, *others = node.input_shapes[slot]
        return of_two[node].input_shapes[slot] == (2 * first, *others)

    def faster(original: Node, node: Node) -> Node:
        if not original.inputs or math.prod(original.input_shapes[0]) < _FEWEST_VALUES:
            return node
        if not is_batch_first(original, 0):
            return node
        if node.op == "Pooling" and _is_global_average(original):
            return _average_by_product(original, node)
        if node.activation == "prelu" and _has_a_slope_for_each_channel(original):
            return _prelu_by_convolutions(original, node)
        if node.op == "LayerNorm" and original.axis() == original.rank - 1 and not node["output_mean_var"]:
            return _layer_norm_by_products(original, node)
        if node.op == "broadcast_mul" and _multiplies_whole_channels(original):
            if is_batch_first(original, 1):
                return _gate_by_product(original, node)
            return _scaled(node.name, node.inputs[0], node.inputs[1], original.shape[1])
        return node

    return graph.rewritten(faster, keep_shapes=True)


def _multiplies_whole_channels(node: Node) -> bool:
    """Say whether each channel of the first input is multiplied by one number."""
    shape, factors = node.input_shapes
    return len(shape) == 4 and shape[0] == 1 and factors == (1, shape[1], 1, 1)


def _has_a_slope_for_each_channel(node: Node) -> bool:
    return node.rank == 4 and node.input_shapes[1] == node.shape[1:2]


def _is_global_average(node: Node) -> bool:
    return node["global_pool"] and node["pool_type"] == "avg" and node["layout"] == "NCHW" and node.rank == 4


def _average_by_product(original: Node, node: Node) -> Node:
    name, (_, channels, height, width) = node.name, original.input_shapes[0]
    rows = operator(f"{name}_rows", "Reshape", node.inputs[0], shape=(-1, height * width))
    means = operator(f"{name}_means", "dot", rows, _shares(f"{name}_shares", height * width))
    return operator(name, "Reshape", means, shape=(-1, channels, 1, 1))


def _gate_by_product(original: Node, node: Node) -> Node:
    """Spread each image's factors over its feature map, as in squeeze-and-excitation."""
    name, (x, gate), (_, channels, height, width) = node.name, node.inputs, original.shape
    column = operator(f"{name}_column", "Reshape", gate, shape=(-1, 1))
    spread = _repeated(f"{name}_spread", column, height * width)
    factors = operator(f"{name}_factors", "Reshape", spread, shape=(-1, channels, height, width))
    return operator(name, "elemwise_mul", x, factors)


def _prelu_by_convolutions(original: Node, node: Node) -> Node:
    """Write it as slope * x + (1 - slope) * relu(x), all of which keeps oneDNN's layout."""
    name, (x, slopes), channels = node.name, node.inputs, original.shape[1]
    above = operator(f"{name}_above", "Activation", x, act_type="relu")
    rests = operator(f"{name}_rests", "_rminus_scalar", slopes, scalar=1)
    parts = _scaled(f"{name}_all", x, slopes, channels), _scaled(f"{name}_rest", above, rests, channels)
    return operator(name, "elemwise_add", *parts)


def _scaled(name: str, x: Node | Port, factors: Node | Port, channels: int) -> Node:
    """Multiply each channel by a learned number, as in ConvNeXt."""
    kernels = operator(f"{name}_kernels", "Reshape", factors, shape=(channels, 1, 1, 1))
    depthwise = {"kernel": (1, 1), "num_filter": channels, "num_group": channels, "no_bias": True}
    return operator(name, "Convolution", x, kernels, **depthwise)


def _layer_norm_by_products(original: Node, node: Node) -> Node:
    name, (x, gamma, beta), width = node.name, node.inputs, original.shape[-1]
    shares = _shares(f"{name}_shares", width)
    rows = operator(f"{name}_rows", "Reshape", x, shape=(-1, width))
    mean = operator(f"{name}_mean", "dot", rows, shares)
    centred = operator(f"{name}_centred", "elemwise_sub", rows, _repeated(f"{name}_means", mean, width))
    variance = operator(f"{name}_variance", "dot", operator(f"{name}_square", "square", centred), shares)
    floored = operator(f"{name}_floored", "_plus_scalar", variance, scalar=node["eps"])
    factors = _outer(f"{name}_factors", operator(f"{name}_root", "rsqrt", floored), gamma)
    ones = operator(f"{name}_ones", "ones_like", operator(f"{name}_fixed", "BlockGrad", mean))
    scaled = operator(f"{name}_scaled", "elemwise_mul", centred, factors)
    shifted = operator(f"{name}_shifted", "elemwise_add", scaled, _outer(f"{name}_shifts", ones, beta))
    return operator(name, "Reshape", shifted, shape=(-1, *original.shape[1:]))


def _shares(name: str, count: int) -> Node:
    return operator(name, "_full", shape=(count, 1), value=1 / count)


def _repeated(name: str, column: Node, width: int) -> Node:
    return operator(name, "dot", column, operator(f"{name}_ones", "_ones", shape=(1, width)))


def _outer(name: str, column: Node, vector: Port) -> Node:
    return operator(name, "dot", column, operator(f"{name}_row", "Reshape", vector, shape=(1, -1)))
