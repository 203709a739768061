"""Recognises the layers whose values each belong to one place in the image."""

import math
from typing import NamedTuple

from zoo.card import ImageShape
from zoo.graph.node import Node
from zoo.runtime import Symbol, mx

# The height and width of a feature map
Grid = tuple[int, int]
# A class token, a distillation token and registers stand before those of the patches.
_MOST_OTHER_TOKENS = 8
_STRIDES = (2, 4, 8, 16, 32, 64)


class FeatureMap(NamedTuple):
    """A layer's output in NCHW, in NHWC, or as a transformer's tokens, row by row."""

    node: Node
    grid: Grid
    has_channels_last: bool = False

    @property
    def other_tokens(self) -> int:
        """The count of tokens that belong to no place."""
        return self.node.shape[1] - math.prod(self.grid) if len(self.node.shape) == 3 else 0

    def in_nchw(self, values: Symbol) -> Symbol:
        """Lay out values that have this layer's shape."""
        if not self.has_channels_last:
            return values
        name, shape = self.node.name, self.node.shape
        if len(shape) == 3:
            patches = mx.sym.slice_axis(values, 1, self.other_tokens, None, name=f"{name}/patches")
            values = mx.sym.reshape(patches, (0, *self.grid, shape[2]), name=f"{name}/grid")
        return mx.sym.transpose(values, (0, 3, 1, 2), name=f"{name}/nchw")


def grids_for(input_shape: ImageShape) -> set[Grid]:
    """List the sizes of the feature maps at the usual strides."""
    _, height, width = input_shape
    return {(math.ceil(height / stride), math.ceil(width / stride)) for stride in _STRIDES}


def as_tokens(node: Node, grids: set[Grid]) -> FeatureMap | None:
    """Take a layer for a feature map with its channels last, if its shape fits one of the grids."""
    fitting = [grid for grid in grids if math.prod(grid) > 1 and _has_tokens_of(node, grid)]
    if not fitting:
        return None
    return FeatureMap(node, max(fitting, key=math.prod), has_channels_last=True)


def _has_tokens_of(node: Node, grid: Grid) -> bool:
    if len(node.shape) == 3:
        return 0 <= node.shape[1] - math.prod(grid) <= _MOST_OTHER_TOKENS
    return len(node.shape) == 4 and node.shape[1:3] == grid
