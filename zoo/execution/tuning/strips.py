"""The pass that trains a wide depthwise convolution as a sum of narrow ones.

oneDNN's own kernel for the gradient of a depthwise weight takes at most three columns. For more, it falls
back on a matrix product for each channel, which takes two to seven times as long as the strips do.
"""

from zoo.graph import Graph
from zoo.graph.node import Node, operator

STRIP_WIDTH = 3


def is_wide_depthwise(node: Node) -> bool:
    if node.op != "Convolution" or node.rank != 4 or node["layout"] != "NCHW":
        return False
    is_depthwise = node.input_shapes[0][1] == node["num_group"] == node["num_filter"] > 1
    is_dilated = any(step > 1 for step in node["dilate"])
    return is_depthwise and not is_dilated and node["kernel"][1] > STRIP_WIDTH


def is_strided(node: Node) -> bool:
    """Say whether it skips pixels. Each strip then copies far more than its products read."""
    return any(step > 1 for step in node["stride"])


def strips_of(width: int) -> list[tuple[int, int]]:
    """Give the first column of each strip, and the column after its last."""
    return [(first, min(first + STRIP_WIDTH, width)) for first in range(0, width, STRIP_WIDTH)]


def with_depthwise_in_strips(graph: Graph) -> Graph:
    """Give the same function with the same weights, for inputs of the graph's size."""

    def faster(original: Node, node: Node) -> Node:
        if is_wide_depthwise(original) and not is_strided(original):
            return _sum_of_strips(original, node)
        return node

    return graph.rewritten(faster, keep_shapes=True)


def _sum_of_strips(original: Node, node: Node) -> Node:
    x, weight, *bias = node.inputs
    height, width = node["kernel"]
    above, beside = node["pad"] or (0, 0)
    channels, span = original.shape[1], original.shape[3] - 1
    margins = (0, 0, 0, 0, 0, 0, beside, beside)
    padded = operator(f"{node.name}_padded", "Pad", x, mode="constant", pad_width=margins)

    def strip(first: int, end: int) -> Node:
        name = f"{node.name}_from{first}"
        shifted = operator(f"{name}_input", "slice_axis", padded, axis=3, begin=first, end=end + span)
        columns = operator(f"{name}_columns", "slice_axis", weight, axis=3, begin=first, end=end)
        own_bias = bias if first == 0 else []
        geometry = {"kernel": (height, end - first), "pad": (above, 0)}
        depthwise = {"num_filter": channels, "num_group": channels, "no_bias": not own_bias}
        return operator(name, "Convolution", shifted, columns, *own_bias, **geometry, **depthwise)

    total, *others = (strip(first, end) for first, end in strips_of(width))
    for other in others:
        total = operator(f"{other.name}_sum", "elemwise_add", total, other)
    return total
