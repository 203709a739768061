"""Pooling, padding and slicing in MXNet's terms, for the readers and writers of all formats."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zoo.graph.node import Shape, UnsupportedError
from zoo.runtime import Symbol, mx


@dataclass(frozen=True)
class KernelGrid:
    """Where a kernel is placed on a feature map. Each field has one number for each spatial axis."""

    sizes: Shape
    kernel: Shape
    stride: Shape
    # The padding on either side
    before: Shape
    after: Shape

    def outputs(self, rounds_up: bool = False) -> Shape:
        """Return the output's sizes. Rounding up, the last kernel may reach beyond the padding."""
        rounded = math.ceil if rounds_up else math.floor
        axes = zip(self._padded_sizes(), self.kernel, self.stride, strict=True)
        return tuple(rounded((size - kernel) / stride) + 1 for size, kernel, stride in axes)

    def without_empty(self, outputs: Shape) -> Shape:
        """Drop each last output whose kernel starts beyond the input. Only MXNet keeps such an output."""
        axes = zip(outputs, self._last_starts(outputs), self.sizes, strict=True)
        return tuple(count - (start >= size) for count, start, size in axes)

    def overhang(self, outputs: Shape) -> Shape:
        """Return how far the last output's kernel reaches beyond the input."""
        axes = zip(self._last_starts(outputs), self.kernel, self.sizes, strict=True)
        return tuple(max(0, start + kernel - size) for start, kernel, size in axes)

    def covered(self, outputs: Shape, before: Shape = (0, 0, 0), after: Shape = (0, 0, 0)) -> list[Any]:
        """Count, along each axis, the pixels under each output's kernel. So much padding counts too."""
        counts = []
        for axis, size in enumerate(self.sizes):
            starts = np.arange(outputs[axis]) * self.stride[axis] - self.before[axis]
            ends = np.minimum(starts + self.kernel[axis], size + after[axis])
            counts.append(ends - np.maximum(starts, -before[axis]))
        return counts

    def has_pad_as_large_as_kernel(self) -> bool:
        return bool((np.maximum(self.before, self.after) >= self.kernel).any())

    def fitted(self) -> "KernelGrid":
        """Shrink the kernel to the padded input, since MXNet refuses a larger one."""
        return replace(self, kernel=tuple(map(min, self.kernel, self._padded_sizes())))

    def fits_mxnet(self, outputs: Shape, rounds_up: bool = False) -> bool:
        """Say whether ``pool`` gives these output sizes."""
        symmetric = replace(self, after=self.before)
        return symmetric.fitted() == symmetric and symmetric.outputs(rounds_up) == outputs

    def pool(self, x: Symbol, rounds_up: bool = False, **settings: Any) -> Symbol:
        """Pool with MXNet's own padding, which is ``before`` on both sides."""
        if rounds_up:
            settings["pooling_convention"] = "full"
        return mx.sym.Pooling(x, kernel=self.kernel, stride=self.stride, pad=self.before, **settings)

    def pad_and_pool(
        self, x: Symbol, after: Shape, pool_type: str, pad_name: str | None = None, **settings: Any
    ) -> Symbol:
        """Pool behind a padding layer, whose two sides may differ."""
        mode = "edge" if pool_type == "max" else "constant"  # Repeating the edge changes no maximum.
        x = pad_sides(x, self.before, after, mode, pad_name)
        return mx.sym.Pooling(x, kernel=self.kernel, stride=self.stride, pool_type=pool_type, **settings)

    def _padded_sizes(self) -> Iterator[int]:
        return map(sum, zip(self.sizes, self.before, self.after, strict=True))

    def _last_starts(self, outputs: Shape) -> list[int]:
        axes = zip(outputs, self.stride, self.before, strict=True)
        return [(count - 1) * stride - before for count, stride, before in axes]


def pad_sides(
    x: Symbol, before: Shape, after: Shape, mode: str = "constant", name: str | None = None
) -> Symbol:
    """Pad the one, two or three axes that follow the batch and the channels."""
    if not any((*before, *after)):
        return x
    if len(before) == 1:
        return mx.sym.squeeze(pad_sides(mx.sym.expand_dims(x, 2), (0, *before), (0, *after), mode), axis=2)
    widths = [width for pair in zip(before, after, strict=True) for width in pair]
    return mx.sym.pad(x, name=name, mode=mode, pad_width=(0, 0, 0, 0, *widths))


def pad_image(x: Symbol, widths: Mapping[int, Sequence[int]], mode: str, value: float) -> Symbol:
    """Pad axes 2 and 3 of four. MXNet pads no others, so any other axis goes through ``as_rows`` first."""
    pad_width = (0, 0, 0, 0, *widths.get(2, (0, 0)), *widths.get(3, (0, 0)))
    return mx.sym.pad(x, mode=mode, pad_width=pad_width, constant_value=value)


def as_rows(shape: Sequence[int], axis: int) -> Shape:
    """Return the shape of four axes in which ``axis`` has become axis 2."""
    return math.prod(shape[:axis]), 1, shape[axis], math.prod(shape[axis + 1 :])


def slice_range(x: Symbol, axis: int, kept: range, size: int) -> Symbol:
    """Keep these indices of an axis of that size."""
    if not kept:
        raise UnsupportedError("with an empty result")
    if kept.step < 0:
        return mx.sym.reverse(slice_range(x, axis, kept[::-1], size), axis=axis)
    if kept.step > 1:
        whole = (None,) * axis
        return mx.sym.slice(x, (*whole, kept.start), (*whole, kept[-1] + 1), (*[1] * axis, kept.step))
    if len(kept) == size:
        return x
    return mx.sym.slice_axis(x, axis, kept.start, kept.stop)


def global_pool(x: Symbol, pool_type: str, name: str | None = None, spatial_rank: int = 2) -> Symbol:
    return mx.sym.Pooling(x, name=name, pool_type=pool_type, global_pool=True, kernel=(1,) * spatial_rank)
