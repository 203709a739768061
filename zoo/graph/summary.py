"""A model's layers, shapes, parameters and multiply-accumulates."""

import math
from dataclasses import dataclass

from zoo.graph import Graph, Shape
from zoo.runtime import Symbol


@dataclass(frozen=True)
class Layer:
    name: str
    op: str
    shape: Shape
    parameters: int
    macs: int


@dataclass(frozen=True, repr=False)
class Summary:
    """Figures for one image. Prints as a table."""

    layers: tuple[Layer, ...]

    @property
    def parameters(self) -> int:
        return sum(layer.parameters for layer in self.layers)

    @property
    def macs(self) -> int:
        """Multiply-accumulates in convolutions, dense layers and matrix products."""
        return sum(layer.macs for layer in self.layers)

    def __repr__(self) -> str:
        rows = [("layer", "operator", "output", "trainable", "MACs")]
        rows += [
            (one.name, one.op, "x".join(map(str, one.shape)), f"{one.parameters:,}", f"{one.macs:,}")
            for one in self.layers
        ]
        rows.append(("total", "", "", f"{self.parameters:,}", f"{self.macs:,}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        line = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<>>>", widths, strict=True))
        return "\n".join(line.format(*row) for row in rows)


def summarize(symbol: Symbol, input_shape: Shape) -> Summary:
    graph = Graph(symbol, (1, *input_shape))
    uncounted = set(graph.trainable())
    layers = []
    for node in graph.operators:
        own = uncounted.intersection(node.sources())
        uncounted -= own  # A shared weight counts for its first reader.
        parameters = sum(math.prod(variable.shape) for variable in own)
        macs = node.kind.macs(node) if node.kind.macs else 0
        layers.append(Layer(node.name, node.op, node.shape[1:], parameters, macs))
    return Summary(tuple(layers))
