"""Finds, replaces and reorders a model's classifier."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from zoo.builders.initialize import initial_arrays
from zoo.builders.layers import head_weight
from zoo.errors import ZooError
from zoo.graph import Graph, array_shapes
from zoo.graph.blocks import global_average
from zoo.graph.node import Node
from zoo.model import Model
from zoo.runtime import Symbol, mx

log = logging.getLogger(__name__)

_NEW = "new_head"


def with_new_head(model: Model, num_classes: int, seed: int | None = None) -> Model:
    """Make a copy for other classes. Its last layer starts afresh; a backbone gets a pooled classifier."""
    graph = Graph(model.symbol)
    tail = head_layers(graph) if model.classes else []
    symbol = _widened(graph, tail, model, num_classes) if tail else None
    if symbol is None:
        features = graph.output(*tail[0].inputs[0]) if tail else model.symbol
        is_map = len(array_shapes(features, (1, *model.input_shape))[1][0]) == 4
        features = global_average(features, f"{_NEW}_pool") if is_map else features
        symbol = mx.sym.FullyConnected(features, head_weight(_NEW), name=_NEW, num_hidden=num_classes)
    replaced = {variable.name for variable in _variables(tail)}
    kept = {
        name: model.params[name].copy()
        for name in symbol.list_inputs()
        if name in model.params.keys() - replaced
    }
    fresh = initial_arrays(symbol, model.input_shape, seed, skip=kept)
    log.info(f"{model.name} gets a new head for {num_classes} classes: {', '.join(fresh)}.")
    numbers = tuple(map(str, range(num_classes)))
    return Model(symbol, kept | fresh, replace(model.card, classes=numbers, thresholds=None))


def reorder_classes(model: Model, order: Sequence[int]) -> None:
    """Make output i what was output ``order[i]``, by moving the rows of the last layer."""
    tail = head_layers(Graph(model.symbol))
    if not tail or len(order) != len(model.classes):
        raise ZooError(
            f"Only a classifier of {len(order):,} classes can be put in this order. Leave class_order out."
        )
    for variable in _variables(tail):
        if len(model.params[variable.name]) == len(order):
            model.params[variable.name] = model.params[variable.name][list(order)]
    model.classes = [model.card.classes[index] for index in order]
    if model.card.thresholds:
        model.thresholds = [model.card.thresholds[index] for index in order]


def head_layers(graph: Graph) -> list[Node]:
    """Find the last convolution or dense layer and the plain chain after it, or nothing if they branch."""
    chain = [graph.heads[0][0]]
    while not chain[0].kind.width:
        computed = {source for source, _ in chain[0].inputs if not source.is_variable}
        if len(computed) != 1:
            return []
        chain.insert(0, computed.pop())
    is_grouped = chain[0].op == "Convolution" and chain[0]["num_group"] > 1
    return [] if is_grouped else chain


def _variables(tail: list[Node]) -> list[Node]:
    return [source for node in tail for source, _ in node.inputs[1:] if source.is_variable]


def _widened(graph: Graph, tail: list[Node], model: Model, classes: int) -> Symbol | None:
    """Give the last layer another width. It gives None if a later layer has the old one built in."""
    variables, weight = _variables(tail), tail[0].input(1)
    old = str(len(model.classes))

    def widen(original: Node, node: Node) -> Node:
        if original is tail[0]:
            return node.changed(**{str(node.kind.width): classes})
        if original is weight:
            return replace(node, attrs={"__init__": mx.init.Normal(0.01).dumps()})
        if original in variables:  # Its shape, start and any freezing were for the old head.
            return replace(node, attrs={})
        if original in tail and node.op == "Reshape" and old in node.attrs.get("shape", ""):
            return replace(node, attrs={"shape": node.attrs["shape"].replace(old, str(classes))})
        return node

    with suppress(ZooError):
        symbol = graph.rewritten(widen).symbol
        if array_shapes(symbol, (2, *model.input_shape))[1] == [(2, classes)]:
            return symbol
    return None
