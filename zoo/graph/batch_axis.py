"""The rules that keep a graph valid at any batch size.

Each format finds the axes that grow with the batch in its own way, and passes them in as ``batch_axes``.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

from zoo.graph.node import Shape, UnsupportedError


def differing_axes(shape: Shape, at_other_batch: Shape) -> list[int]:
    """Find the batch axes of a tensor whose shape is known at two batch sizes."""
    return [axis for axis, size in enumerate(shape) if size != at_other_batch[axis]]


def checked_axis(axis: int, rank: int, batch_axes: Collection[int]) -> int:
    """Count an axis that an operator works along from the front, and refuse the batch axis."""
    if not -rank <= axis < rank:
        raise UnsupportedError(f"with axis {axis} of {rank}")
    if axis % rank in batch_axes:
        raise UnsupportedError("along the batch")
    return axis % rank


def free_shape(shape: Sequence[int], batch_axes: Collection[int]) -> Shape:
    """Return the shape with -1 on its batch axis, as the target of a reshape."""
    if len(batch_axes) > 1:
        raise UnsupportedError("with the batch on two axes")
    return tuple(-1 if axis in batch_axes else int(size) for axis, size in enumerate(shape))


def axis_after_reshape(shape: Shape, batch_axis: int, target: Sequence[int], batch: int) -> int | None:
    """Find the batch axis of a target shape that has a fixed batch size built in."""
    outer = math.prod(shape[:batch_axis])
    for axis, size in enumerate(target):
        if math.prod(target[:axis]) == outer and size % batch == 0:
            return axis
    return None


def require_same_for_each_image(first: Any, *batches: Any) -> None:
    """Refuse a constant, of NumPy or PyTorch, unless it only repeats the first image's values."""
    if not all((batch == first).all() for batch in batches):
        raise UnsupportedError("with numbers that differ from image to image")


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
