"""Cuts a model in two, where what is frozen ends and what learns begins."""

import math
from dataclasses import replace
from typing import NamedTuple

from zoo import Model, Preprocess
from zoo.card import Card
from zoo.graph import INPUT, Graph
from zoo.graph.node import Node, operator, variable
from zoo.model import stored
from zoo.runtime import Symbol, mx


class ModelParts(NamedTuple):
    # From images to features of (channels, height, width)
    frozen: Model
    # From those to logits
    learning: Model


def cut_after_frozen(model: Model) -> ModelParts | None:
    """Give None unless one value carries all that the frozen layers hand on."""
    graph = Graph(model.symbol, (2, *model.input_shape))
    last = _last_frozen(graph)
    if not last or last.shape[0] != 2 or len(last.shapes) > 1:
        return None
    own = last.shape[1:]
    shape = own if len(own) == 3 else (math.prod(own), 1, 1)
    features = mx.sym.reshape(graph.output(last), (0, *shape), name="kept/features")

    def from_features(original: Node, node: Node) -> Node:
        if original is last:
            return operator("kept/input", "Reshape", variable(INPUT), shape=(0, *own))
        return node

    rest = graph.rewritten(from_features).symbol
    return ModelParts(
        _part(model, features, model.card.with_outputs(())),
        _part(model, rest, replace(model.card, input_shape=shape, preprocess=Preprocess(std=(1,)))),
    )


def _part(model: Model, symbol: Symbol, card: Card) -> Model:
    weights = stored(model).arrays
    return Model(symbol, {name: weights[name] for name in symbol.list_inputs() if name != INPUT}, card)


def _last_frozen(graph: Graph) -> Node | None:
    learning, of_images = set(graph.trainable()), graph.computed_from_images()
    for node in graph.nodes:
        sources = {source for source, _ in node.inputs}
        moves_statistics = node.op == "BatchNorm" and not node["use_global_stats"]
        if moves_statistics or sources & learning:
            learning.add(node)
    handed_on = {source for node in learning for source, _ in node.inputs} & (of_images - learning)
    if len(handed_on) != 1:
        return None
    last = _before_dropout(handed_on.pop())
    return None if last.is_variable else last


def _before_dropout(last: Node) -> Node:
    """Leave a dropout that stands right before the learning layers with those."""
    node = last
    while node.op == "Dropout" or node.kind.only_reshapes:
        if node.op == "Dropout":
            last = node.input(0)
        node = node.input(0)
    return last
