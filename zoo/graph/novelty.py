"""The features that novelty is scored on, and the score itself as a graph, for exports.

``zoo.scoring.novelty`` computes the same score in NumPy.
"""

import numpy as np

from zoo.card import Card
from zoo.card.novelty import LENGTH_EPSILON, Floats, NoveltySummary
from zoo.graph import Arrays, Graph
from zoo.graph.blocks import global_average
from zoo.graph.embedding import embedding_of
from zoo.graph.structure import Structure
from zoo.runtime import Symbol, mx


def layer_for_novelty(symbol: Symbol, card: Card) -> str | None:
    """Name the end of a convolutional network's last stage but one.

    Training can narrow the embedding down to the classes, until a foreign image looks like a clear example of
    one. The stage before still shows what kind of picture it is.
    """
    stages = Structure(symbol, card.input_shape).stages(card.origin)
    if len(stages) < 2 or stages[-2].has_channels_last:
        return None
    return stages[-2].node.name


def features_for_novelty(symbol: Symbol, card: Card, layer: str | None) -> Symbol:
    """Give each image's embedding, joined with the layer's pooled output. Each part is L2-normalised."""
    embedding = embedding_of(symbol, card)
    if layer is None:
        return embedding
    graph = Graph(symbol)
    with mx.name.Prefix("for_novelty/"):
        pooled = mx.sym.flatten(global_average(graph.output(graph.layer(layer)), "pool"))
        parts = [mx.sym.L2Normalization(part, eps=LENGTH_EPSILON) for part in (embedding, pooled)]
        return mx.sym.concat(*parts, dim=1)


def novelty_of(features: Symbol, summary: NoveltySummary) -> tuple[Symbol, Arrays]:
    """Give a number from 0 to 1 for each image, and the constants that this reads."""
    mean, axes, deviations, other_deviation = summary.gaussian
    constants: Arrays = {}

    def constant(name: str, values: Floats) -> Symbol:
        constants[f"novelty/{name}"] = np.ascontiguousarray(values)
        return mx.sym.var(f"novelty/{name}", shape=values.shape, lr_mult=0)

    def times(x: Symbol, name: str, matrix: Floats) -> Symbol:
        return mx.sym.FullyConnected(x, constant(name, matrix), num_hidden=len(matrix), no_bias=True)

    with mx.name.Prefix("novelty/"):
        of_length_one = mx.sym.L2Normalization(features, eps=LENGTH_EPSILON)
        centred = mx.sym.broadcast_sub(of_length_one, constant("mean", mean[None]))
        along_axes = times(centred, "axes", axes)
        rest = (centred - times(along_axes, "back", axes.T)) / other_deviation
        scaled = mx.sym.broadcast_div(along_axes, constant("deviations", deviations[None]))
        distance = mx.sym.sum(scaled * scaled, axis=1) + mx.sym.sum(rest * rest, axis=1)
        return 1 - 1 / (1 + distance * distance), constants
