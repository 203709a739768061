"""Cuts a model where its embedding is: the vector that its head reads."""

import math

from zoo.card import Card
from zoo.errors import ZooError
from zoo.graph import Graph
from zoo.graph.blocks import global_average
from zoo.graph.node import Node
from zoo.runtime import Symbol, mx


def embedding_of(symbol: Symbol, card: Card) -> Symbol:
    """Give a row for each image. Several heads, as in a distilled DeiT, give the mean of their inputs."""
    graph = Graph(symbol, (2, *card.input_shape))
    if not card.classes:
        return _as_vectors(graph, graph.heads[0][0], is_pooled=True, name="embedding")
    nodes = {node.name: node for node in graph.nodes}
    if not card.heads or not all(head.features in nodes for head in card.heads):
        raise ZooError(
            f"{card.name} does not end in a classifier layer, so it has no embedding. "
            "Choose a layer from `python -m zoo info`, and pass it to features() or as output=."
        )
    sizes = {node.name: math.prod(node.shape) for node in graph.nodes if node.is_variable}
    inputs = []
    for head in card.heads:
        layer = nodes[head.features]
        reads_each_value = math.prod(layer.shape[1:]) * len(card.classes) in map(sizes.get, head.weights)
        inputs.append(_as_vectors(graph, layer, not reads_each_value, f"{layer.name}/embedding"))
    if len(inputs) == 1:
        return inputs[0]
    with mx.name.Prefix("embedding/"):
        return sum(inputs[1:], inputs[0]) / len(inputs)


def _as_vectors(graph: Graph, layer: Node, is_pooled: bool, name: str) -> Symbol:
    """Flatten a layer's output. With ``is_pooled``, a feature map is averaged first."""
    values = graph.output(layer)
    if len(layer.shape) == 2:
        return values
    if is_pooled and len(layer.shape) == 4 and math.prod(layer.shape[2:]) > 1:
        values = global_average(values, f"{name}/pool")
    return mx.sym.flatten(values, name=name)
