"""Replaces a model's head, and moves its rows to other classes."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from zoo.builders.initialize import initial_arrays
from zoo.builders.layers import added_classifier
from zoo.card import numbered
from zoo.card.class_names import positions
from zoo.errors import ZooError
from zoo.graph import Arrays, Graph, array_shapes
from zoo.graph.blocks import global_average
from zoo.graph.heads import find_heads, head_nodes
from zoo.graph.node import Node
from zoo.model import Model, stored
from zoo.model.outputs import ending_in_embedding
from zoo.runtime import Symbol, mx

log = logging.getLogger(__name__)


def with_new_head(model: Model, num_classes: int, seed: int | None = None) -> Model:
    """Make a copy for other classes. Its head starts afresh; a backbone gets a pooled classifier."""
    _, weights, card = stored(model)
    graph = Graph(model.symbol, (2, *model.input_shape))
    head = head_nodes(graph, card.heads)
    symbol = _resized(graph, head, card.class_axes, num_classes)
    if symbol is None:
        symbol = _with_dense_head(_features(graph, head), model, num_classes)
    names = set(symbol.list_inputs())
    kept = {name: weights[name].copy() for name in weights if name in names and name not in card.class_axes}
    fresh = initial_arrays(symbol, model.input_shape, seed, skip=kept)
    for name in _broadcast_weights(head) & card.class_axes.keys() & names:
        fresh[name][...] = weights[name].mean(card.class_axes[name], keepdims=True)
    log.info(f"{model.name} gets a new head for {num_classes} classes: {', '.join(fresh)}.")
    new_card = card.with_outputs(numbered(num_classes), find_heads(symbol, model.input_shape))
    return Model(symbol, kept | fresh, new_card)


def without_head(model: Model) -> Model:
    """Make a model that ends in the embedding of another."""
    return Model(*ending_in_embedding(stored(model)))


def copy_known_classes(source: Model, target: Model) -> list[str]:
    """Copy the head's row of each class that two versions of one model share, and name those classes."""
    axes = source.card.class_axes
    if not axes or axes != target.card.class_axes:
        return []
    places = positions(target.classes, source.classes)
    rows = {row: place for row, place in enumerate(places) if place is not None}
    known_weights: Arrays = stored(source).arrays
    for name, axis in axes.items():
        known = np.moveaxis(known_weights[name], axis, 0)
        np.moveaxis(target.params[name], axis, 0)[list(rows)] = known[list(rows.values())]
    return [target.card.classes[row] for row in rows]


def reorder_classes(model: Model, order: Sequence[int]) -> None:
    """Make output i what was output ``order[i]``, by moving the rows of the head."""
    if not model.card.class_axes or len(order) != len(model.classes):
        raise ZooError(
            f"Only a classifier of {len(order):,} classes can be put in this order. Leave class_order out."
        )
    for name, axis in model.card.class_axes.items():
        model.params[name] = model.params[name].take(order, axis)
    model.classes = [model.card.classes[index] for index in order]
    if model.card.thresholds:
        model.thresholds = [model.card.thresholds[index] for index in order]


def _features(graph: Graph, head: list[Node]) -> Symbol:
    """Cut the graph before its first head. Without a head, all of it gives the features."""
    for node in head:
        if node.kind.width:
            return graph.output(*node.inputs[0])
    return graph.symbol


def _with_dense_head(features: Symbol, model: Model, num_classes: int) -> Symbol:
    (shape,) = array_shapes(features, (1, *model.input_shape))[1]
    if len(shape) == 4:
        features = global_average(features, "new_head_pool")
    return added_classifier(features, num_classes)


def _broadcast_weights(head: list[Node]) -> set[str]:
    """Name the weights that are no layer's own, such as a bias of shape (1, N) that is added afterwards."""
    readers = (node for node in head if not node.kind.is_layer and not node.op.endswith(("Norm", "ReLU")))
    return {source.name for node in readers for source, _ in node.inputs if source.is_variable}


def _resized(graph: Graph, head: list[Node], class_axes: dict[str, int], classes: int) -> Symbol | None:
    """Give the head that many outputs. It gives None if a later layer has the old one built in."""
    if not class_axes:
        return None
    old_classes = graph.heads[0][0].shape[1]
    broadcast = _broadcast_weights(head)
    layer_weights = {node.input(1) for node in head if node.kind.width}

    def resize(original: Node, node: Node) -> Node:
        if original not in head:
            return node
        if node.kind.width:
            return node.changed(**{node.kind.width: classes})
        if node.op == "Reshape":
            return node.changed(
                shape=tuple(classes if size == old_classes else size for size in node["shape"])
            )
        if not node.is_variable or node.name not in class_axes:
            return node
        # The weight's shape, its initialiser and any freezing were meant for the old head.
        bare = replace(node, attrs={})
        if original in layer_weights:
            return bare.changed(__init__=mx.init.Normal(0.01).dumps())
        if node.name in broadcast:
            shape = list(original.shape)
            shape[class_axes[node.name]] = classes
            return bare.changed(__shape__=tuple(shape))
        return bare

    with suppress(ZooError):
        resized = graph.rewritten(resize)
        if resized.heads[0][0].shape == (2, classes):
            return resized.symbol
    return None
