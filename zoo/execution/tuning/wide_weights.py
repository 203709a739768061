"""The way between a model's arrays and those of its widened graph."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray as Array

from zoo.graph import Arrays, Shape
from zoo.runtime import NDArray, mx


class Placement(NamedTuple):
    shape: Shape
    wide_shape: Shape
    index_in_wide: tuple[Array[np.int64], ...]


@dataclass(frozen=True)
class Widened:
    """Each of the model's arrays stays one array, so that an optimizer sees whole layers.

    A layer that runs in pieces reads ranges of its rows, which ``pieces`` names.
    """

    constants: Arrays = field(default_factory=dict)
    placements: dict[str, Placement] = field(default_factory=dict)
    pieces: dict[str, tuple[str, slice]] = field(default_factory=dict)

    def widen_all(self, params: Arrays) -> Arrays:
        return {name: self.widen(name, array) for name, array in params.items()} | self.constants

    def widen(self, name: str, array: Array[np.float32]) -> Array[np.float32]:
        if not (placement := self.placements.get(name)) or array.shape != placement.shape:
            return array
        wide = np.zeros(placement.wide_shape, np.float32)
        wide[placement.index_in_wide] = array
        return wide

    def narrow(self, name: str, array: Array[np.float32]) -> Array[np.float32]:
        return array[self.placements[name].index_in_wide] if name in self.placements else array

    def with_pieces(self, arrays: Arrays) -> Arrays:
        return arrays | {piece: arrays[name][rows] for piece, (name, rows) in self.pieces.items()}

    def views(self, arrays: dict[str, NDArray]) -> dict[str, NDArray]:
        """Make the pieces, which share the memory of the arrays and of the gradients attached to them."""
        views = {}
        for piece, (name, rows) in self.pieces.items():
            views[piece] = arrays[name][rows]
            if (gradient := arrays[name].grad) is not None:
                mx.autograd.mark_variables([views[piece]], [gradient[rows]])
        return views
