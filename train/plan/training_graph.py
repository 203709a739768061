"""The graph that the engine trains: with frozen layers, learning rates and stochastic depth.

Checkpoints hold the model's own graph.
"""

from fnmatch import fnmatchcase

from train.config.settings import Recipe
from train.plan.residual import with_stochastic_depth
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
    symbol = with_stochastic_depth(model, recipe.drop_path) if recipe.drop_path else model.symbol
    if (
        not (recipe.frozen_patterns or recipe.freeze_bn)
        and recipe.head_lr is None
        and recipe.layer_decay == 1
    ):
        return symbol
    graph = Graph(symbol)
    head = set(head_nodes(graph, model.card.heads))
    frozen = {node for pattern in recipe.frozen_patterns for node in _matching(graph, head, pattern)}
    frozen |= _weights_of(frozen)
    slower = _decay_factors(graph, head, recipe.layer_decay) if recipe.layer_decay < 1 else {}

    def adjust(original: Node, node: Node) -> Node:
        if node.op == "BatchNorm" and (recipe.freeze_bn or original.input(3) in frozen):
            return node.changed(use_global_stats=True)
        if not node.is_variable or not node.multiplier("lr_mult"):
            return node
        if original in frozen:
            return node.changed(__lr_mult__=0)
        if original in head and recipe.head_lr is not None and recipe.lr:
            return node.changed(__lr_mult__=recipe.head_lr / recipe.lr)
        if original in slower:
            return node.changed(__lr_mult__=node.multiplier("lr_mult") * slower[original])
        return node

    return graph.rewritten(adjust).symbol


def _decay_factors(graph: Graph, head: set[Node], decay: float) -> dict[Node, float]:
    """Cut the layers before the head into equal groups, and give each weight its learning rate factor."""
    trainable = set(graph.trainable()) - head
    layers = [_weights_of({node}) & trainable for node in graph.operators]
    layers = [weights for weights in layers if weights]
    return {
        weight: decay ** (_DECAY_STEPS - _DECAY_STEPS * place // len(layers))
        for place, weights in enumerate(layers)
        for weight in weights
    }


def _matching(graph: Graph, head: set[Node], pattern: str | float) -> list[Node]:
    if pattern == BACKBONE and head:
        return [node for node in graph.operators if node not in head]
    if isinstance(pattern, float):
        with_weights = [node for node in graph.operators if _weights_of({node}) and node not in head]
        return with_weights[: int(pattern * len(with_weights))]
    nodes = [node for node in graph.nodes if fnmatchcase(node.name, pattern) and node.name != INPUT]
    if not any(node.is_variable or _weights_of({node}) for node in nodes):
        layers = [node.name for node in graph.operators if _weights_of({node})]
        raise ZooError(
            f"freeze has {pattern!r}, which matches no layer with weights. They are {listed(layers, 8)}; "
            "`python -m zoo info MODEL` lists all. Wildcards work, as in freeze=[stem*,stage1*]."
        )
    return nodes


def _weights_of(layers: set[Node]) -> set[Node]:
    sources = {source for node in layers for source, _ in node.inputs}
    return {source for source in sources if source.is_variable and source.name != INPUT}
