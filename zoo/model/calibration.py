"""Folds a checkpoint's temperature into its head, so that every runtime gives calibrated probabilities."""

from collections import Counter
from dataclasses import replace

from zoo.card import Card
from zoo.errors import ZooError
from zoo.graph import Arrays, Graph
from zoo.graph.node import Node
from zoo.runtime import Symbol

# A positive factor on the first input of these operators and activations is the same factor on their output.
_KEEPS_FACTOR = (
    *("Pooling", "Dropout", "mean", "sum", "max", "relu", "leaky"),
    *("transpose", "SwapAxis", "expand_dims", "_mul_scalar", "_div_scalar"),
)


def calibrated(symbol: Symbol, weights: Arrays, card: Card) -> tuple[Arrays, Card]:
    """Divide the logits by the model card's temperature. The given arrays stay as they are."""
    if card.temperature == 1:
        return weights, card
    names = scaling_weights(symbol, card)
    if not names:
        raise ZooError(f"The head of {card.name} cannot take a temperature. Remove that from its model card.")
    divided = {name: weights[name] / card.temperature for name in names}
    return weights | divided, replace(card, temperature=1.0)


def scaling_weights(symbol: Symbol, card: Card) -> set[str]:
    """Name the head's weights that scale the logits if all get the same factor. Some heads have none."""
    graph = Graph(symbol)
    in_head = {name for head in card.heads for name in head.weights}
    return _scaling(graph.heads[0][0], in_head, graph.readers())


def _scaling(node: Node, in_head: set[str], readers: Counter[Node]) -> set[str]:
    if readers[node] > 1:  # The factor would reach its other readers too.
        return set()
    if node.is_variable:
        return {node.name} & in_head
    for sources in _ways_to_scale(node):
        found = [_scaling(source, in_head, readers) for source in sources]
        if all(found):
            return set().union(*found)
    return set()


def _ways_to_scale(node: Node) -> list[list[Node]]:
    """List the groups of inputs whose common factor becomes that of the node's output."""
    sources = node.sources()
    if node.kind.width:
        return [sources[1:]]
    if node.op == "LayerNorm" or (node.op == "BatchNorm" and not node["fix_gamma"]):
        return [sources[1:3]]
    if node.kind.is_sum:
        return [sources]
    if node.op in ("elemwise_mul", "broadcast_mul"):
        return [[source] for source in sources]
    if node.kind.only_reshapes or (node.activation or node.op) in _KEEPS_FACTOR:
        return [sources[:1]]
    return []
