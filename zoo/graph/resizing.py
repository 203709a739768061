"""Lets a network that was built for one input size take others."""

from dataclasses import replace

from zoo.card import ImageShape
from zoo.graph import Graph, Node
from zoo.runtime import Symbol


def for_any_size(symbol: Symbol, shape: ImageShape) -> Symbol:
    """At ``shape`` nothing changes. At another, the last map is averaged to fit, as in torchvision."""
    graph = Graph(symbol)
    shapes = graph.output_shapes((1, *shape))

    def adapt(original: Node, node: Node) -> Node:
        if node.op == "Pooling" and shapes[original][2:] == (1, 1):
            return replace(
                node, attrs={"pool_type": node.attrs.get("pool_type", "max"), "global_pool": "True"}
            )
        size = shapes[original.input(0)][2:] if node.op in ("Flatten", "FullyConnected") else ()
        if len(size) != 2 or size == (1, 1):
            return node
        pool = Node(
            f"{node.name}_fit", "_contrib_AdaptiveAvgPooling2D", {"output_size": str(size)}, node.inputs[:1]
        )
        return replace(node, inputs=((pool, 0), *node.inputs[1:]))

    return graph.rewritten(adapt)
