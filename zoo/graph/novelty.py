"""An image's novelty as a graph, for exports. ``zoo.scoring.novelty`` computes the same in NumPy."""

import numpy as np

from zoo.card.novelty import LENGTH_EPSILON, Floats, NoveltySummary
from zoo.graph import Arrays
from zoo.runtime import Symbol, mx


def novelty_of(embedding: Symbol, summary: NoveltySummary) -> tuple[Symbol, Arrays]:
    """Give a number from 0 to 1 for each image, and the constants that this reads."""
    mean, axes, deviations, other_deviation = summary.gaussian
    constants: Arrays = {}

    def constant(name: str, values: Floats) -> Symbol:
        constants[f"novelty/{name}"] = np.ascontiguousarray(values)
        return mx.sym.var(f"novelty/{name}", shape=values.shape, lr_mult=0)

    def times(x: Symbol, name: str, matrix: Floats) -> Symbol:
        return mx.sym.FullyConnected(x, constant(name, matrix), num_hidden=len(matrix), no_bias=True)

    with mx.name.Prefix("novelty/"):
        of_length_one = mx.sym.L2Normalization(embedding, eps=LENGTH_EPSILON)
        centred = mx.sym.broadcast_sub(of_length_one, constant("mean", mean[None]))
        along_axes = times(centred, "axes", axes)
        rest = (centred - times(along_axes, "back", axes.T)) / other_deviation
        scaled = mx.sym.broadcast_div(along_axes, constant("deviations", deviations[None]))
        distance = mx.sym.sum(scaled * scaled, axis=1) + mx.sym.sum(rest * rest, axis=1)
        return 1 - 1 / (1 + distance * distance), constants
