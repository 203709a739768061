"""Cuts a model in two, where what is frozen ends and what learns begins."""

import math
from dataclasses import replace
from typing import NamedTuple

from zoo import Model, Preprocess
from zoo.graph import INPUT, Graph
from zoo.graph.node import Node, operator, variable
from zoo.runtime import Symbol, mx


class Parts(NamedTuple):
    # From images to features of (channels, height, width)
    frozen: Model
    # From those to logits
    learning: Model


def cut_after_frozen(model: Model) -> Parts | None:
    """Give None unless one value carries all that the frozen layers hand on."""
    graph = Graph(model.symbol, (2, *model.input_shape))
    last = _last_frozen(graph)
    if not last or last.shape[0] != 2 or len(last.shapes) > 1:
        return None
    own = last.shape[1:]
    shape = own if len(own) == 3 else (math.prod(own), 1, 1)
    features = mx.sym.reshape(graph.output(last), (0, *shape), name="kept/features")

    def from_features(original: Node, node: Node) -> Node:
        return (
            operator("kept/input", "Reshape", variable(INPUT), shape=(0, *own)) if original is last else node
        )

    rest = graph.rewritten(from_features).symbol
    return Parts(
        _part(model, features, classes=(), thresholds=None, task=""),
        _part(model, rest, input_shape=shape, preprocess=Preprocess(std=(1,))),
    )


def _part(model: Model, symbol: Symbol, **of_card: object) -> Model:
    arrays = {name: model.params[name] for name in symbol.list_inputs() if name != INPUT}
    return Model(symbol, arrays, replace(model.card, **of_card))  # type: ignore[arg-type]


def _last_frozen(graph: Graph) -> Node | None:
    learning, of_images = set(graph.trainable()), set[Node]()
    for node in graph.nodes:
        sources = {source for source, _ in node.inputs}
        moves_statistics = node.op == "BatchNorm" and not node["use_global_stats"]
        if moves_statistics or sources & learning:
            learning.add(node)
        if (node.is_variable and node.name == INPUT) or sources & of_images:
            of_images.add(node)
    handed_on = {source for node in learning for source, _ in node.inputs} & (of_images - learning)
    if len(handed_on) != 1:
        return None
    last = _before_dropout(handed_on.pop())
    return None if last.is_variable else last


def _before_dropout(last: Node) -> Node:
    """Leave a dropout that stands right before the learning layers with those."""
    node = last
    while node.op == "Dropout" or node.kind.only_reshapes:
        last, node = node.input(0) if node.op == "Dropout" else last, node.input(0)
    return last
