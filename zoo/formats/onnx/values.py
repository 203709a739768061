"""The values of an ONNX graph while it is imported.

Each is followed at two batch sizes. That shows which axis holds the batch, and which numbers depend on it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.graph import Shape
from zoo.graph.node import UnsupportedError
from zoo.runtime import Symbol


@dataclass(frozen=True, eq=False)
class OnnxTensor:
    """It depends on the images."""

    symbol: Symbol
    shapes: tuple[Shape, Shape]
    # Whether any weights have acted on it yet
    is_learned: bool = False

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def batch_axis(self) -> int | None:
        return next(iter(differing_axes(*self.shapes)), None)


@dataclass(frozen=True, eq=False)
class Known:
    """It does not. ``stored`` names the initializer that it comes from, if any."""

    arrays: tuple[NDArray[Any], NDArray[Any]]
    stored: str | None = None
    # If it is the whole shape of that tensor
    shape_of: OnnxTensor | None = None

    @property
    def shape(self) -> Shape:
        return self.arrays[0].shape

    @property
    def is_fixed(self) -> bool:
        return self.arrays[0] is self.arrays[1] or np.array_equal(*self.arrays)

    def fixed(self) -> NDArray[Any]:
        if not self.is_fixed:
            raise UnsupportedError("with a setting that depends on the batch size")
        return self.arrays[0]

    def for_one_image(self) -> NDArray[Any]:
        """Give the array for one image, if it was repeated for each image of the batch."""
        axes = differing_axes(self.arrays[0].shape, self.arrays[1].shape)
        once = self.arrays[0].take([0], axes[0]) if axes else self.fixed()
        if axes and not all((array == once).all() for array in self.arrays):
            raise UnsupportedError("with numbers that differ from image to image")
        return once


Value = OnnxTensor | Known


def differing_axes(one: Shape, other: Shape) -> list[int]:
    return [axis for axis, (first, second) in enumerate(zip(one, other, strict=True)) if first != second]
