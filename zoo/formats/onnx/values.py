"""The values of an ONNX graph while it is imported.

Each is followed at two batch sizes. That shows which axis holds the batch, and which numbers depend on it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.graph import Shape
from zoo.graph.batch_axis import differing_axes, require_same_for_each_image
from zoo.graph.node import UnsupportedError
from zoo.runtime import Symbol


@dataclass(frozen=True, eq=False)
class OnnxTensor:
    """A value that depends on the images, with its shape at both batch sizes."""

    symbol: Symbol
    shapes: tuple[Shape, Shape]
    # Whether any weights have acted on it yet
    is_learned: bool = False

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def batch_axes(self) -> list[int]:
        """The axes that grow with the batch. There is one at most."""
        return differing_axes(*self.shapes)


@dataclass(frozen=True, eq=False)
class Known:
    """A value that does not depend on the images. ``stored`` names its initializer, if it has one."""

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
        """Return the constant for one image, if it was repeated for each image of the batch."""
        axes = differing_axes(self.arrays[0].shape, self.arrays[1].shape)
        if not axes:
            return self.fixed()
        once = self.arrays[0].take([0], axes[0])
        require_same_for_each_image(once, *self.arrays)
        return once


Value = OnnxTensor | Known
