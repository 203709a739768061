"""The pass to mixed precision.

MXNet's ``amp.convert_symbol`` fails on a spatial transformer, and ``tojson`` drops the casts it adds.
"""

from dataclasses import replace

from zoo.graph import Graph
from zoo.graph.node import Node, Port, operator
from zoo.runtime import mx


def in_float16(graph: Graph) -> Graph:
    """Compute in float16 where that is faster or safe.

    Inputs, weights and the output stay float32, so gradients arrive on float32 master weights.
    """
    halves: set[Node] = set()
    casts: dict[Port, Port] = {}

    def typed(port: Port, half: bool) -> Port:
        if (port[0] in halves) == half:
            return port
        dtype = "float16" if half else "float32"
        return casts.setdefault(port, (operator(f"{port[0].name}_{dtype}", "Cast", port, dtype=dtype), 0))

    def convert(_original: Node, node: Node) -> Node:
        if node.is_variable:
            return node
        count = 1 if node.op == "BatchNorm" else len(node.inputs)  # Its four vectors must be float32.
        is_safe = node.kind.follows_type and node.activation != "softrelu"
        gets_halves = any(source in halves for source, _ in node.inputs[:count])
        half = bool(node.kind.macs) or (is_safe and gets_halves)
        inputs = (typed(port, half and slot < count) for slot, port in enumerate(node.inputs))
        node = replace(node, inputs=tuple(inputs))
        if half:
            halves.add(node)
        return node

    logits = mx.sym.cast(graph.rewritten(convert).symbol, "float32", name="logits_float32")
    return Graph(logits, graph.input_shapes)
