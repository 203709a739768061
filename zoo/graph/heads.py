"""Finds a classifier's head in its graph. Builders and importers store the result in the model card."""

import math
from collections.abc import Iterable

from zoo.card import CLASSIFICATION, MULTI_LABEL, Head, ImageShape
from zoo.graph import Graph
from zoo.graph.geometry import softmax_axis_and_temperature
from zoo.graph.node import Node, ancestors
from zoo.runtime import Symbol


def find_heads(symbol: Symbol, input_shape: ImageShape) -> tuple[Head, ...]:
    """Find the last dense layer or convolution, or several whose outputs are added, as in a distilled DeiT.

    The result is empty if the logits come about in any other way.
    """
    graph = Graph(symbol, (2, *input_shape))
    output = graph.heads[0][0]
    of_images = graph.computed_from_images()
    paths = _paths_from_last_layers(output, of_images)
    backbone = ancestors((path[0].input(0) for path in paths), Node.sources)
    heads = []
    for path in paths:
        parameters = [source for node in path for source in node.sources() if source not in of_images]
        if not backbone.isdisjoint([*path, *ancestors(parameters, Node.sources)]):
            return ()
        axes: dict[str, int | None] = {}
        for parameter in parameters:
            axes |= _class_axes(parameter, classes=output.shape[1])
        # Where a later layer combines the outputs, no row belongs to one class.
        if int(path[0].attrs[str(path[0].kind.width)]) != output.shape[1]:
            axes = dict.fromkeys(axes)
        heads.append(Head(features=path[0].input(0).name, weights=axes))
    return tuple(heads)


def head_nodes(graph: Graph, heads: Iterable[Head]) -> list[Node]:
    """List the heads' weights and every operator after them, in running order."""
    return graph.descendants({name for head in heads for name in head.weights})


def ends_in_embedding(symbol: Symbol) -> bool:
    """Say whether a dense layer and BatchNorm end the graph, as they do in models for face recognition."""
    node = Graph(symbol).heads[0][0]
    while node.kind.only_reshapes or node.op == "L2Normalization":
        node = node.input(0)
    if node.op != "BatchNorm":
        return False
    return before_reshapes(node.input(0)).op == "FullyConnected"


def before_probabilities(symbol: Symbol, input_shape: ImageShape) -> tuple[Symbol, str | None]:
    """Cut a final softmax or sigmoid off a classifier, and name the task that it shows."""
    graph = Graph(symbol, (2, *input_shape))
    last = before_reshapes(graph.heads[0][0])
    if len(last.shape) < 2 or math.prod(last.shape[2:]) != 1:
        return symbol, None
    if "sigmoid" in (last.op, last.activation):
        return graph.output(*last.inputs[0]), MULTI_LABEL
    if last.kind.is_softmax and softmax_axis_and_temperature(last) == (1, 1):
        return graph.output(*last.inputs[0]), CLASSIFICATION
    return symbol, None


def before_reshapes(node: Node) -> Node:
    while node.kind.only_reshapes:
        node = node.input(0)
    return node


def _paths_from_last_layers(output: Node, of_images: set[Node]) -> list[list[Node]]:
    """Walk back from the output. Each path starts at a layer with weights, and ends at ``output``."""
    path = [output]
    while not path[0].kind.width:
        sources = list(dict.fromkeys(source for source in path[0].sources() if source in of_images))
        if len(sources) == 2 and path[0].kind.is_sum:
            first, second = (_paths_from_last_layers(source, of_images) for source in sources)
            return [start + path for start in first + second] if first and second else []
        if len(sources) != 1:
            return []
        path.insert(0, sources[0])
    is_grouped = path[0].op == "Convolution" and path[0]["num_group"] > 1
    return [] if is_grouped else [path]


def _class_axes(parameter: Node, classes: int, is_transposed: bool = False) -> dict[str, int | None]:
    """Find the axis that has an entry for each class, in each weight that a parameter is computed from."""
    if parameter.is_variable:
        axes = [axis for axis, size in enumerate(parameter.shape) if size == classes]
        if is_transposed:  # It decides only in a square matrix.
            axes.reverse()
        return {parameter.name: next(iter(axes), None)}
    if parameter.op in ("transpose", "SwapAxis"):
        is_transposed = not is_transposed
    found: dict[str, int | None] = {}
    for source in parameter.sources():
        found |= _class_axes(source, classes, is_transposed)
    return found
