"""Stochastic depth for any graph: in training, each residual branch is left out for some of the images."""

from dataclasses import replace

from zoo import ZooError
from zoo.card import ImageShape
from zoo.graph import INPUT, Graph
from zoo.graph.node import Node, operator
from zoo.runtime import Symbol

# A prime, so that a first axis of this size is the batch's
_BATCH = 251


def with_stochastic_depth(symbol: Symbol, input_shape: ImageShape, last_rate: float) -> Symbol:
    """Drop the branches at rates that rise evenly to ``last_rate``. These replace any of the model's own."""
    graph = Graph(symbol, (_BATCH, *input_shape))
    branches = _residual_branches(graph)
    if not branches:
        raise ZooError("drop_path needs residual branches, and this model has none. Set drop_path=0.")
    rates = {node: last_rate * count / len(branches) for count, node in enumerate(branches, 1)}

    def drop(original: Node, node: Node) -> Node:
        if original not in branches:
            return node
        slot, axes = branches[original], tuple(range(1, original.rank))
        inputs, end = list(node.inputs), node.input(slot)
        is_dropped = end.op == "Dropout" and end["axes"] == axes
        branch = end.inputs[0] if is_dropped else inputs[slot]
        inputs[slot] = operator(f"{node.name}/drop_path", "Dropout", branch, p=rates[original], axes=axes), 0
        return replace(node, inputs=tuple(inputs))

    return graph.rewritten(drop).symbol


def _residual_branches(graph: Graph) -> dict[Node, int]:
    """Find each sum of a value and of what layers have made of it, with the place of the latter."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    branches = {}
    for node in graph.operators:
        is_sum = node.op in ("elemwise_add", "broadcast_add") and node.input_shapes == [node.shape] * 2
        if is_sum and node.shape[0] == _BATCH:
            first, last = sorted((0, 1), key=lambda slot: places[node.input(slot)])
            if _is_branch(node.input(first), node.input(last)):
                branches[node] = last
    return branches


def _is_branch(start: Node, end: Node) -> bool:
    """Say whether the images reach ``end`` only through ``start``, and pass a layer with weights between."""
    between, waiting = set(), [end]
    while waiting:
        node = waiting.pop()
        if node is not start and node not in between:
            between.add(node)
            waiting += [source for source, _ in node.inputs]
    is_bypassed = any(node.is_variable and node.name == INPUT for node in between)
    reads_start = any(source is start for node in between for source, _ in node.inputs)
    return reads_start and not is_bypassed and any(node.kind.width for node in between)
