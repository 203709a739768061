"""Reads and writes a head that is one linear layer, whichever way its weights lie."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.card import Card
from zoo.graph import Arrays, Graph
from zoo.graph.heads import head_nodes
from zoo.graph.node import Node
from zoo.runtime import Symbol

_KEEP_IT_LINEAR = ("transpose", "SwapAxis", "mean", "Dropout")


@dataclass(frozen=True)
class LinearHead:
    # The names of its two parameters
    weight: str
    bias: str
    # The axis of the weight that has an entry for each class
    axis: int

    @classmethod
    def of(cls, symbol: Symbol, card: Card) -> "LinearHead | None":
        """Give None unless the logits are a matrix times the features, plus a bias."""
        if len(card.heads) != 1 or not len(card.heads[0].weights) == len(card.class_axes) == 2:
            return None
        nodes = head_nodes(Graph(symbol, (2, *card.input_shape)), card.heads)
        if not all(map(_is_linear, nodes)):
            return None
        sizes = {node.name: int(np.prod(node.shape)) for node in nodes if node.is_variable}
        bias, weight = sorted(sizes, key=sizes.__getitem__)
        if not sizes[bias] == len(card.classes) < sizes[weight]:
            return None
        return cls(weight, bias, card.class_axes[weight])

    def read(self, weights: Arrays) -> tuple[NDArray[Any], NDArray[Any]]:
        """Give the matrix, with a row for each class, and the bias."""
        rows = np.moveaxis(weights[self.weight], self.axis, 0)
        return rows.reshape(len(rows), -1), weights[self.bias].ravel()

    def written(self, matrix: NDArray[Any], bias: NDArray[Any], like: Arrays) -> Arrays:
        """Give the two parameters with those values, in the shapes that they have in ``like``."""
        rows = matrix.reshape(np.moveaxis(like[self.weight], self.axis, 0).shape)
        return {
            self.weight: np.ascontiguousarray(np.moveaxis(rows, 0, self.axis), np.float32),
            self.bias: bias.reshape(like[self.bias].shape).astype(np.float32),
        }


def _is_linear(node: Node) -> bool:
    if node.is_variable or node.op in _KEEP_IT_LINEAR:
        return True
    if node.op == "Pooling":
        return bool(node["pool_type"] == "avg")
    return bool(node.kind.width or node.kind.only_reshapes or node.kind.is_sum)
