"""Lets a network that was built for one input size take others."""

from dataclasses import replace

from zoo.card import ImageShape
from zoo.graph import Graph
from zoo.graph.node import Node, operator
from zoo.runtime import Symbol


def for_any_size(symbol: Symbol, shape: ImageShape) -> Symbol:
    """Have the last map averaged to fit, as in torchvision. At ``shape`` nothing changes."""

    def adapt(original: Node, node: Node) -> Node:
        if node.op == "Pooling" and original.shape[2:] == (1, 1):
            return operator(node.name, node.op, *node.inputs, pool_type=node["pool_type"], global_pool=True)
        size = original.input_shapes[0][2:] if node.op in ("Flatten", "FullyConnected") else ()
        if len(size) != 2 or size == (1, 1):
            return node
        pool = operator(f"{node.name}_fit", "_contrib_AdaptiveAvgPooling2D", node.inputs[0], output_size=size)
        return replace(node, inputs=((pool, 0), *node.inputs[1:]))

    return Graph(symbol, (1, *shape)).rewritten(adapt).symbol
