"""The kinds of plain layer. Each holds its weights, and gives one feature map for each image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.graph.geometry import Kernel
from zoo.graph.node import ancestors
from zoo.graph.spatial import KernelGrid

# (channels, height, width). A vector is a feature map of 1 x 1.
MapShape = tuple[int, int, int]
Array = NDArray[Any]


@dataclass(eq=False, repr=False)
class PlainLayer:
    name: str
    inputs: list["PlainLayer"]
    shape: MapShape

    @property
    def source(self) -> "PlainLayer":
        return self.inputs[0]


class Input(PlainLayer):
    """The images."""


class Refused(PlainLayer):
    """Stands for an operator that has no plain form, so that the later ones can still be checked."""


@dataclass(eq=False, repr=False)
class Weighted(PlainLayer):
    weight: Array
    bias: Array | None


class Dense(Weighted):
    """A fully connected layer, which flattens its input."""


@dataclass(eq=False, repr=False)
class Convolution(Weighted):
    kernel: Kernel
    groups: int = 1
    is_transposed: bool = False
    # Its weights only stand in for another operation.
    is_fixed: bool = False


@dataclass(eq=False, repr=False)
class BatchNorm(PlainLayer):
    gamma: Array
    beta: Array
    mean: Array
    variance: Array
    eps: float
    # The name of the Scale layer that came with it from Caffe. Without one, "" means that it needs none.
    scale_name: str | None = None


@dataclass(eq=False, repr=False)
class Affine(PlainLayer):
    """``x * scale + shift``. Each has three axes, and one number in all, per channel or per value."""

    scale: Array
    shift: Array

    @property
    def is_uniform(self) -> bool:
        return self.scale.size == self.shift.size == 1

    @property
    def is_by_channel(self) -> bool:
        return self.scale.shape[1:] == self.shift.shape[1:] == (1, 1)

    def by_channel(self) -> tuple[Array, Array]:
        scale, shift = (np.broadcast_to(one.ravel(), self.shape[0]) for one in (self.scale, self.shift))
        return scale, shift


@dataclass(eq=False, repr=False)
class Function(PlainLayer):
    """An activation without settings."""

    kind: str


@dataclass(eq=False, repr=False)
class Leaky(PlainLayer):
    slope: Array
    is_learned: bool


@dataclass(eq=False, repr=False)
class Elu(PlainLayer):
    alpha: float


@dataclass(eq=False, repr=False)
class Clip(PlainLayer):
    """Clamps its input. Either bound may be infinite."""

    low: float
    high: float


@dataclass(eq=False, repr=False)
class Power(PlainLayer):
    """``(x * scale + shift) ** exponent``"""

    exponent: float
    scale: float = 1
    shift: float = 0


@dataclass(eq=False, repr=False)
class Pool(PlainLayer):
    """A pool whose first kernel starts ``kernel.pad`` before the input. Its shape says where it ends."""

    kernel: Kernel
    # What an average divides by, for each row and each column of outputs. A maximum has None.
    divisors: list[Array] | None

    @property
    def grid(self) -> KernelGrid:
        return self.kernel.on(self.source.shape[1:])

    def cropped(self, shape: MapShape) -> "Pool":
        """Drop the last rows and columns of its output."""
        if self.divisors is None:
            return replace(self, shape=shape)
        rows, columns = self.divisors
        return replace(self, shape=shape, divisors=[rows[: shape[1]], columns[: shape[2]]])


@dataclass(eq=False, repr=False)
class GlobalPool(PlainLayer):
    is_maximum: bool


@dataclass(eq=False, repr=False)
class Combine(PlainLayer):
    """Joins two feature maps of one shape by "add", "sub", "mul" or "maximum"."""

    kind: str


class Gate(PlainLayer):
    """Multiplies each channel of its first input by that number of its second."""


class Concat(PlainLayer):
    """Joins channels."""


@dataclass(eq=False, repr=False)
class Move(PlainLayer):
    """Copies values. ``index`` gives each one's place in the flattened input from 1, or 0 for a zero."""

    index: Array


@dataclass(eq=False, repr=False)
class Dropout(PlainLayer):
    rate: float


@dataclass(eq=False, repr=False)
class ResponseNorm(PlainLayer):
    size: int
    alpha: float
    beta: float
    k: float
    is_within_channel: bool = False


class Softmax(PlainLayer):
    """A softmax over the channels."""


def affine(name: str, source: PlainLayer, scale: Any = 1, shift: Any = 0) -> Affine:
    """Make an ``Affine`` of numbers, vectors or feature maps."""
    factors = [np.asarray(values, np.float64) for values in (scale, shift)]
    scale, shift = (one if one.ndim == 3 else one.reshape(-1, 1, 1) for one in factors)
    return Affine(name, [source], source.shape, scale, shift)


def readers_of(layers: Sequence[PlainLayer]) -> dict[PlainLayer, list[PlainLayer]]:
    readers: dict[PlainLayer, list[PlainLayer]] = {layer: [] for layer in layers}
    for layer in layers:
        for source in layer.inputs:
            readers[source].append(layer)
    return readers


def needed(layers: Sequence[PlainLayer], output: PlainLayer) -> list[PlainLayer]:
    """Keep the layers that the output depends on, in their order."""
    wanted = ancestors([output], lambda layer: layer.inputs)
    return [layer for layer in layers if layer in wanted]


def rewritten(
    layers: Sequence[PlainLayer], rule: Callable[[PlainLayer, bool], PlainLayer]
) -> list[PlainLayer]:
    """Put ``rule(layer, is_sole_reader)`` in each layer's place, with any new layers that it reads.

    The flag says that no other layer reads its first input, which the rule may then absorb.
    """
    readers = readers_of(layers)
    new: dict[PlainLayer, PlainLayer] = {}
    placed: dict[PlainLayer, None] = {}

    def place(layer: PlainLayer) -> None:
        if layer not in placed:
            for source in layer.inputs:
                place(source)
            placed[layer] = None

    for layer in layers:
        copy = replace(layer, inputs=[new[source] for source in layer.inputs])
        new[layer] = rule(copy, bool(layer.inputs) and len(readers[layer.source]) == 1)
        place(new[layer])
    return needed(list(placed), new[layers[-1]])


def merge_affines(layers: Sequence[PlainLayer]) -> list[PlainLayer]:
    """Merge each run of ``Affine`` layers, and drop those that change nothing."""

    def merge(layer: PlainLayer, is_sole_reader: bool) -> PlainLayer:
        match layer:
            case Affine(inputs=[Affine() as first], scale=scale, shift=shift) if is_sole_reader:
                return affine(layer.name, first.source, first.scale * scale, first.shift * scale + shift)
        return layer

    def drop(layer: PlainLayer, _is_sole_reader: bool) -> PlainLayer:
        if isinstance(layer, Affine) and layer.is_uniform and layer.scale == 1 and layer.shift == 0:
            return layer.source
        return layer

    return rewritten(rewritten(layers, merge), drop)
