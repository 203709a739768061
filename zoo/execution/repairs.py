"""The pass that works around MXNet's wrong and failing gradients."""

from dataclasses import replace
from functools import partial

from zoo.graph import Graph
from zoo.graph.node import Node, operator
from zoo.runtime.devices import onednn_block


def with_right_gradients(graph: Graph, on_cpu: bool) -> Graph:
    """Give the same function with the same weights, for training only."""
    return graph.rewritten(partial(_repaired, on_cpu=on_cpu), keep_shapes=True)


def is_average_rounded_up(node: Node) -> bool:
    is_average = node.op == "Pooling" and node["pool_type"] == "avg" and not node["global_pool"]
    return is_average and node["pooling_convention"] == "full"


def plain_prelu(original: Node, node: Node) -> Node:
    """Write PReLU with plain operators.

    In a compiled graph, MXNet's own overwrites the incoming gradient before it has computed that of its
    slopes, which then come out multiplied by the slopes.
    """
    x, slope = node.inputs
    if len(original.input_shapes[1]) == 1:
        by_channel = (1, -1) + (1,) * (original.rank - 2)
        slope = operator(f"{node.name}_slope", "Reshape", slope, shape=by_channel), 0
    above = operator(f"{node.name}_above", "relu", x)
    below = operator(f"{node.name}_below", "elemwise_sub", x, above)
    scaled = operator(f"{node.name}_scaled", "broadcast_mul", below, slope)
    return operator(node.name, "elemwise_add", above, scaled)


def _repaired(original: Node, node: Node, on_cpu: bool) -> Node:
    if node.activation == "prelu":
        return plain_prelu(original, node)
    if node.activation == "selu":
        return _plain_selu(node)
    if node.op == "take":
        return _with_own_indices(node)
    if node.op == "Concat" and on_cpu and onednn_block():
        return _concat_with_plain_gradient(original, node)
    if on_cpu and onednn_block() and _makes_feature_map_of_a_transpose(original):
        return _with_plain_gradient(node)
    if is_average_rounded_up(node) and node["count_include_pad"]:
        return _padded_average(node)
    return node


def _with_own_indices(node: Node) -> Node:
    """Keep the gradient from a take's indices. MXNet fails to sum it over layers that share them.

    The note keeps MXNet from merging the copies again.
    """
    indices = operator(f"{node.name}_indices", "BlockGrad", node.inputs[1], __reader__=node.name)
    return replace(node, inputs=(node.inputs[0], (indices, 0)))


def _plain_selu(node: Node) -> Node:
    """Write SELU as a scaled ELU. The gradient of MXNet's own is off for negative inputs."""
    elu = operator(f"{node.name}_elu", "LeakyReLU", *node.inputs, act_type="elu", slope=1.6732632)
    return operator(node.name, "_mul_scalar", elu, scalar=1.050701)


def _concat_with_plain_gradient(original: Node, node: Node) -> Node:
    """Keep its gradient from oneDNN's blocks, in the middle of which MXNet fails to cut one."""
    if original.rank != 4 or original.axis("dim") != 1:
        return node
    widths = [shape[1] for shape in original.input_shapes]
    if not any(width % onednn_block() for width in widths) or sum(widths) % 4:
        return node
    return _with_plain_gradient(node)


def _makes_feature_map_of_a_transpose(node: Node) -> bool:
    """Say whether it reshapes a transposed value into a feature map, as from tokens.

    MXNet reshapes a gradient without taking it out of oneDNN's blocks, and then fails to transpose that.
    """
    if node.op != "Reshape" or len(node.shape) != 4:
        return False
    source = node.input(0)
    while source.op in ("Reshape", "Flatten"):
        source = source.input(0)
    return source.op == "transpose" and source.rank <= 4


def _with_plain_gradient(node: Node) -> Node:
    """Put a slice behind a node. A slice's gradient is never in oneDNN's blocks."""
    inner = replace(node, name=f"{node.name}_inner")
    return operator(node.name, "slice_axis", inner, axis=1, begin=0, end=None)


def _padded_average(node: Node) -> Node:
    """Pad first, and then count only real pixels.

    An average that rounds up counts the padding, but not what hangs over it. oneDNN's gradient divides by
    the whole kernel.
    """
    x = node.inputs[0]
    if any(node["pad"]):
        widths = (0, 0, 0, 0, *(pad for pad in node["pad"] for _ in range(2)))
        x = operator(f"{node.name}_pad", "Pad", x, mode="constant", pad_width=widths), 0
    settings = {key: text for key, text in node.attrs.items() if key != "pad"}
    return operator(node.name, node.op, x, **settings).changed(count_include_pad=False)
