"""Converts between a model's weights and those of its widened graph."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray as Array

from zoo.graph import Arrays, Shape
from zoo.runtime import NDArray, mx


class WidePosition(NamedTuple):
    """Where a weight's values lie in its widened form."""

    shape: Shape
    wide_shape: Shape
    index_in_wide: tuple[Array[np.int64], ...]


@dataclass(frozen=True)
class Widened:
    """The weights of a widened graph. Each weight stays one tensor, so that an optimizer sees whole layers.

    A layer that runs in pieces reads ranges of that tensor's rows, which ``pieces`` names.
    """

    constants: Arrays = field(default_factory=dict)
    positions: dict[str, WidePosition] = field(default_factory=dict)
    pieces: dict[str, tuple[str, slice]] = field(default_factory=dict)

    def widen_all(self, params: Arrays) -> Arrays:
        return {name: self.widen(name, values) for name, values in params.items()} | self.constants

    def widen(self, name: str, values: Array[np.float32]) -> Array[np.float32]:
        position = self.positions.get(name)
        if not position or values.shape != position.shape:
            return values
        wide = np.zeros(position.wide_shape, np.float32)
        wide[position.index_in_wide] = values
        return wide

    def narrow(self, name: str, values: Array[np.float32]) -> Array[np.float32]:
        if name not in self.positions:
            return values
        return values[self.positions[name].index_in_wide]

    def with_pieces(self, tensors: Arrays) -> Arrays:
        return tensors | {piece: tensors[name][rows] for piece, (name, rows) in self.pieces.items()}

    def views(self, tensors: dict[str, NDArray]) -> dict[str, NDArray]:
        """Make the pieces, which share the memory of the tensors and of the gradients attached to them."""
        views = {}
        for piece, (name, rows) in self.pieces.items():
            views[piece] = tensors[name][rows]
            gradient = tensors[name].grad
            if gradient is not None:
                mx.autograd.mark_variables([views[piece]], [gradient[rows]])
        return views
