"""Freezes layers and gives them their rates. Only the engine sees this graph; checkpoints do not."""

from fnmatch import fnmatchcase

from train.config.settings import Recipe
from train.run.stochastic_depth import with_stochastic_depth
from zoo import Model, ZooError
from zoo.card.class_names import listed
from zoo.graph import INPUT, Graph
from zoo.graph.heads import head_nodes
from zoo.graph.node import Node
from zoo.runtime import Symbol

BACKBONE = "backbone"
# layer_decay applies this often from the head to the first layer, as it does in a ViT of 12 blocks.
_DECAY_STEPS = 12


def graph_to_train(model: Model, recipe: Recipe) -> Symbol:
    symbol = _with_rates(model, recipe)
    return with_stochastic_depth(symbol, model.input_shape, recipe.drop_path) if recipe.drop_path else symbol


def _with_rates(model: Model, recipe: Recipe) -> Symbol:
    symbol = model.symbol
    if not recipe.frozen_patterns and recipe.head_lr is None and recipe.layer_decay == 1:
        return symbol
    graph = Graph(symbol)
    head = head_nodes(graph, model.card.heads)
    frozen = {node for pattern in recipe.frozen_patterns for node in _matching(graph, head, pattern)}
    frozen |= _arrays_of(frozen)
    faster = _arrays_of(set(head)) if recipe.head_lr is not None and recipe.lr else set()
    slower = _decayed_rates(graph, head, recipe.layer_decay) if recipe.layer_decay < 1 else {}

    def adjust(original: Node, node: Node) -> Node:
        if node.op == "BatchNorm" and original.input(3) in frozen:
            return node.changed(use_global_stats=True)
        if node.is_variable and original in frozen:
            return node.changed(__lr_mult__=0)
        if original in faster and node.multiplier("lr_mult"):
            return node.changed(__lr_mult__=(recipe.head_lr or 0) / recipe.lr)
        if original in slower:
            return node.changed(__lr_mult__=node.multiplier("lr_mult") * slower[original])
        return node

    return graph.rewritten(adjust).symbol


def _decayed_rates(graph: Graph, head: list[Node], decay: float) -> dict[Node, float]:
    """Cut the layers before the head into equal groups, and give each array its factor on the rate."""
    trainable = set(graph.trainable()) - _arrays_of(set(head))
    layers = [arrays for node in graph.operators if (arrays := _arrays_of({node}) & trainable)]
    return {
        array: decay ** (_DECAY_STEPS - _DECAY_STEPS * place // len(layers))
        for place, arrays in enumerate(layers)
        for array in arrays
    }


def _matching(graph: Graph, head: list[Node], pattern: str) -> list[Node]:
    if pattern == BACKBONE and head:
        return [node for node in graph.operators if node not in head]
    nodes = [node for node in graph.nodes if fnmatchcase(node.name, pattern) and node.name != INPUT]
    if not any(node.is_variable or _arrays_of({node}) for node in nodes):
        layers = [node.name for node in graph.operators if _arrays_of({node})]
        raise ZooError(
            f"freeze has {pattern!r}, which matches no layer with weights. They are {listed(layers, 8)}; "
            "`python -m zoo info MODEL` lists all. Wildcards work, as in freeze=[stem*,stage1*]."
        )
    return nodes


def _arrays_of(layers: set[Node]) -> set[Node]:
    return {
        source for node in layers for source, _ in node.inputs if source.is_variable and source.name != INPUT
    }
