"""The pass that spares a transformer's last layers the tokens that nothing reads.

A classifier that keeps only its class token needs the others no further than the last attention.
"""

from dataclasses import replace

from zoo.graph import Graph
from zoo.graph.node import Node, Port, operator

# Tokens come as (images, tokens, channels).
_RANK, _TOKENS = 3, 1


def with_tokens_chosen_early(graph: Graph) -> Graph:
    """Move each slice of tokens ahead of the operators that treat every token by itself.

    The function and the arrays stay the same, for inputs of the graph's size.
    """
    choice_for = _choices_after(graph)
    moved = set(choice_for.values())

    def narrowed(original: Node, node: Node) -> Node:
        if original in moved:
            return operator(node.name, "_copy", node.inputs[0])
        if original not in choice_for:
            return node
        inputs = [chosen(original, slot, port) for slot, port in enumerate(node.inputs)]
        return replace(node, inputs=tuple(inputs))

    def chosen(original: Node, slot: int, port: Port) -> Port:
        if original.input(slot) in choice_for or not _holds_tokens(original, slot):
            return port
        settings = choice_for[original].settings()
        return operator(f"{original.name}_chosen{slot}", "slice_axis", port, **settings), 0

    return graph.rewritten(narrowed, keep_shapes=True)


def _choices_after(graph: Graph) -> dict[Node, Node]:
    """Map operators to the slice that can move ahead of them. All their readers need only its tokens."""
    # For each node, the slices that its readers need. None stands for all of it.
    needs: dict[Node, set[Node | None]] = {node: set() for node in graph.nodes}
    for head, _ in graph.heads:
        needs[head].add(None)
    choice_for: dict[Node, Node] = {}
    for node in reversed(graph.operators):
        choice, *others = needs[node]
        if choice and not others and _keeps_tokens_apart(node):
            choice_for[node] = choice
        needed = node if _chooses_tokens(node) else choice_for.get(node)
        for slot, (source, _) in enumerate(node.inputs):
            is_narrowed = needed is not None and _holds_tokens(node, slot)
            needs[source].add(needed if is_narrowed else None)
    return choice_for


def _chooses_tokens(node: Node) -> bool:
    return node.op == "slice_axis" and node.rank == _RANK and node.axis() == _TOKENS


def _holds_tokens(node: Node, slot: int) -> bool:
    """Say whether that input has a row for each token, and is not a layer's array or one row for all."""
    shape = node.input_shapes[slot]
    return len(shape) == _RANK and shape[_TOKENS] > 1


def _keeps_tokens_apart(node: Node) -> bool:
    """Say whether each token of its result depends on that token alone."""
    if node.op == "FullyConnected":
        return not node["flatten"]
    if node.op == "LayerNorm":
        return node.axis() == _RANK - 1 and not node["output_mean_var"]
    if node.op == "Dropout":
        return _TOKENS in node["axes"]  # Else fewer tokens would change what it draws.
    if node.activation:
        return node.activation not in ("prelu", "rrelu")  # Their slopes go along the second axis.
    # An operand of two axes would hold its tokens along the first.
    return node.kind.is_pointwise and all(len(shape) != 2 for shape in node.input_shapes)
