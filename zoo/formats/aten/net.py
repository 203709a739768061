"""The symbol that an import builds: its arrays, and the moves of data that all converters need.

Shapes are those at one stand-in batch size, a prime. An axis holds the batch if that divides its size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch

from zoo.card.state import CONSTANT
from zoo.formats import limits
from zoo.graph import INPUT, Arrays, Shape
from zoo.graph.node import UnsupportedError
from zoo.runtime import Symbol, mx

# It stands for infinity in a mask, and stays finite when something is added to it.
LARGEST = 1e30
_MOST_TRANSPOSED_AXES = 6


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value that depends on the images or on a parameter. One of no axes has a symbol of shape (1,)."""

    symbol: Symbol
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)


# Whatever depends on neither is computed at once, as one of PyTorch's own tensors.
Value = Tensor | torch.Tensor


class Net:
    def __init__(self, batch: int) -> None:
        self.batch = batch
        self.arrays: Arrays = {}
        self.data = mx.sym.var(INPUT)
        self.buffer_names: dict[int, str] = {}
        self._statistics: dict[str, Symbol] = {}
        self._constants: dict[tuple[Shape, bytes], Symbol] = {}

    def has_batch(self, size: int) -> bool:
        return size % self.batch == 0

    def variable(self, name: str, values: torch.Tensor, **multipliers: float) -> Symbol:
        array = np.atleast_1d(values.detach().to("cpu", torch.float32).numpy())
        limits.check_tensor(name, array.shape)
        self.arrays[name] = np.array(array, order="C")
        return mx.sym.var(name, shape=array.shape, **multipliers)

    def constant(self, values: torch.Tensor) -> Symbol:
        """Make a variable that does not train. Equal constants, such as each block's mask, share one."""
        floats = values.float().clamp(-LARGEST, LARGEST)
        key = tuple(floats.shape), floats.numpy().tobytes()
        if key not in self._constants:
            self._constants[key] = self.variable(f"{CONSTANT}{len(self._constants)}", floats, lr_mult=0)
        return self._constants[key]

    def statistic(self, buffer: torch.Tensor) -> Symbol:
        """Make the variable for one of BatchNorm's running statistics, under its buffer's name."""
        name = self.buffer_names.get(id(buffer))
        if name is None:
            raise UnsupportedError("with statistics that are no buffers")
        if name not in self._statistics:
            self._statistics[name] = self.variable(name, buffer)
        return self._statistics[name]

    def filled(self, size: int, number: float) -> Symbol:
        return self.constant(torch.full((size,), number))

    def tensor(self, value: Value, may_broadcast: bool = False) -> Tensor:
        """Make any value a tensor. With ``may_broadcast``, a constant need not be repeated for each image."""
        if isinstance(value, Tensor):
            return value
        axis = next((axis for axis, size in enumerate(value.shape) if self.has_batch(size)), None)
        if axis is None:
            return Tensor(self.constant(value), tuple(value.shape))
        for_each = value.unflatten(axis, (self.batch, -1))
        once = for_each.narrow(axis, 0, 1)
        if for_each.stride(axis) and not (for_each == once).all():
            raise UnsupportedError("with numbers that differ from image to image")
        if may_broadcast and value.shape[axis] == self.batch:
            return self.tensor(once.squeeze(axis))
        return self.reshape(self.expand(self.tensor(once), for_each.shape), value.shape)

    def symbol(self, value: Value) -> Symbol:
        return self.tensor(value).symbol

    def reshape(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        shape = tuple(sizes)
        if (shape or (1,)) == (x.shape or (1,)):
            return Tensor(x.symbol, shape)
        codes = [-1 if self.has_batch(size) else size for size in shape] or [1]
        if codes.count(-1) > 1:
            raise UnsupportedError("with the batch on two axes")
        # Copying the batch's axis makes images of another size fail, and not pass for more images.
        if codes[0] == -1 and shape[0] == x.shape[0]:
            if len(shape) == 2:
                return Tensor(mx.sym.flatten(x.symbol), shape)
            codes[0] = 0
        return Tensor(mx.sym.reshape(x.symbol, tuple(codes)), shape)

    def with_rank(self, x: Tensor, rank: int) -> Tensor:
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def permute(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        order = [axis % x.rank for axis in axes]
        shape = tuple(x.shape[axis] for axis in order)
        if order == sorted(order):
            return x
        if x.rank <= _MOST_TRANSPOSED_AXES:
            return Tensor(mx.sym.transpose(x.symbol, tuple(order)), shape)
        # MXNet takes no more axes, so each in turn moves to its place, with its neighbours merged.
        sizes, current = x.shape, list(range(x.rank))
        for place, axis in enumerate(order):
            source = current.index(axis)
            groups = current[:place], current[place:source], [axis], current[source + 1 :]
            merged = [math.prod(sizes[one] for one in group) for group in groups]
            if min(merged[1:3]) > 1:
                x = self.permute(self.reshape(x, merged), (0, 2, 1, 3))
            current.insert(place, current.pop(source))
        return self.reshape(x, shape)

    def expand(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        """Repeat the axes of size 1."""
        shape = tuple(sizes)
        x = self.with_rank(x, len(shape))
        grown = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
        batch_axis = next((axis for axis in grown if self.has_batch(shape[axis])), None)
        fixed = tuple(size // self.batch if axis == batch_axis else size for axis, size in enumerate(shape))
        if fixed != x.shape:
            zeros = torch.zeros([size if axis in grown else 1 for axis, size in enumerate(fixed)])
            x = Tensor(mx.sym.broadcast_add(x.symbol, self.constant(zeros)), fixed)
        if batch_axis is None:
            return x
        before, after = fixed[:batch_axis], fixed[batch_axis:]
        if after[0] == 1:
            after = after[1:]
        once = self.reshape(x, (*before, 1, *after)).symbol
        for_each = mx.sym.broadcast_like(once, self.data, lhs_axes=(batch_axis,), rhs_axes=(0,))
        return self.reshape(Tensor(for_each, (*before, self.batch, *after)), shape)

    def along(self, x: Tensor, axis: int) -> int:
        """Count an axis to work along from the front, and refuse the batch's."""
        if x.rank and self.has_batch(x.shape[axis]):
            raise UnsupportedError("along the batch")
        return axis % max(x.rank, 1)

    def narrow(self, x: Tensor, axis: int, start: int, end: int) -> Tensor:
        if (start, end) == (0, x.shape[axis]):
            return x
        if end <= start:
            raise UnsupportedError("with an empty result")
        axis = self.along(x, axis)
        return Tensor(mx.sym.slice_axis(x.symbol, axis, start, end), _with_size(x.shape, axis, end - start))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        axis = self.along(parts[0], axis)
        shape = _with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return Tensor(mx.sym.concat(*(part.symbol for part in parts), dim=axis), shape)

    def take(self, x: Tensor, axis: int, indices: torch.Tensor) -> Tensor:
        """Pick places along an axis, which the indices' axes replace."""
        axis = self.along(x, axis)
        if x.shape[axis] > 1 << 24 or any(map(self.has_batch, indices.shape)):
            raise UnsupportedError("with indices that float32 cannot hold, or for each image")
        picked = mx.sym.take(x.symbol, self.constant(indices.flatten() % x.shape[axis]), axis)
        flat = Tensor(picked, _with_size(x.shape, axis, indices.numel()))
        return self.reshape(flat, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


class Names(mx.name.NameManager):  # type: ignore[misc]
    """Names each operator after the module that runs it, with its kind if that has several."""

    def __init__(self) -> None:
        super().__init__()
        self.module = ""
        self._taken = {INPUT}

    def get(self, name: str | None, hint: str) -> Any:
        stem = name or f"{self.module}/{hint.strip('_')}".lstrip("/")
        numbered = (f"{stem}_{number}" for number in count(2))
        free = stem if stem not in self._taken else next(one for one in numbered if one not in self._taken)
        self._taken.add(free)
        return free
