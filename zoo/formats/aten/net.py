"""What every converter works with: its call, and the symbol so far with its variables and shape operators.

Shapes are those at one stand-in batch size, a prime. An axis holds the batch if that prime divides its size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from zoo.card.state import CONSTANT
from zoo.formats import limits
from zoo.formats.layer import Tensor
from zoo.graph import INPUT, Arrays, Shape
from zoo.graph.batch_axis import checked_axis, free_shape, require_same_for_each_image, with_size
from zoo.graph.node import UnsupportedError
from zoo.graph.spatial import slice_range
from zoo.graph.translation import UniqueNames
from zoo.runtime import Symbol, mx

# It stands for infinity in a mask, and stays finite when something is added to it.
LARGEST = 1e30
_MOST_TRANSPOSED_AXES = 6


# A Tensor depends on the images or on a parameter. Any other value is computed at once, by PyTorch.
Value = Tensor | torch.Tensor


class Net:
    def __init__(self, batch: int) -> None:
        self.batch = batch
        self.arrays: Arrays = {}
        self.data = mx.sym.var(INPUT)
        self.buffer_names: dict[int, str] = {}
        self._statistics: dict[str, Symbol] = {}
        self._constants: dict[tuple[Shape, bytes], Symbol] = {}

    def batch_axes(self, shape: Sequence[int]) -> list[int]:
        return [axis for axis, size in enumerate(shape) if size % self.batch == 0]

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
        if not self.batch_axes(value.shape):
            return Tensor(self.constant(value), tuple(value.shape))
        axis = self.batch_axes(value.shape)[0]
        for_each = value.unflatten(axis, (self.batch, -1))
        once = for_each.narrow(axis, 0, 1)
        if for_each.stride(axis):
            require_same_for_each_image(once, for_each)
        if may_broadcast and value.shape[axis] == self.batch:
            return self.tensor(once.squeeze(axis))
        return self.reshape(self.expand(self.tensor(once), for_each.shape), value.shape)

    def symbol(self, value: Value) -> Symbol:
        return self.tensor(value).symbol

    def reshape(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        shape = tuple(sizes)
        if (shape or (1,)) == (x.shape or (1,)):
            return Tensor(x.symbol, shape)
        codes = list(free_shape(shape, self.batch_axes(shape))) or [1]
        # The code 0 copies the batch axis. With -1, larger images would pass for more images.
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
        batch_axis = next((axis for axis in self.batch_axes(shape) if axis in grown), None)
        fixed = shape
        if batch_axis is not None:
            fixed = with_size(shape, batch_axis, shape[batch_axis] // self.batch)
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
        """Count an axis that an operator works along from the front, and refuse the batch axis."""
        return checked_axis(axis, max(x.rank, 1), self.batch_axes(x.shape))

    def narrow(self, x: Tensor, axis: int, start: int, end: int, step: int = 1) -> Tensor:
        if (start, end, step) == (0, x.shape[axis], 1):
            return x
        axis, kept = self.along(x, axis), range(start, end, step)
        return Tensor(slice_range(x.symbol, axis, kept, x.shape[axis]), with_size(x.shape, axis, len(kept)))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        axis = self.along(parts[0], axis)
        shape = with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return Tensor(mx.sym.concat(*(part.symbol for part in parts), dim=axis), shape)

    def take(self, x: Tensor, axis: int, indices: torch.Tensor) -> Tensor:
        """Index one axis by a constant. The axes of ``indices`` take that axis's place."""
        axis = self.along(x, axis)
        if x.shape[axis] > 1 << 24 or self.batch_axes(indices.shape):
            raise UnsupportedError("with indices that float32 cannot hold, or for each image")
        picked = mx.sym.take(x.symbol, self.constant(indices.flatten() % x.shape[axis]), axis)
        flat = Tensor(picked, with_size(x.shape, axis, indices.numel()))
        return self.reshape(flat, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@dataclass(frozen=True)
class AtenCall:
    """What a converter gets, besides its operator's own arguments."""

    net: Net
    # The operator's name without its overload, and the operator itself
    op: str
    target: Any
    # The shape of each of its results
    shapes: list[Shape]
    # The innermost module that runs it: its path, and its class
    module: str
    kind: str

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def name(self) -> str | None:
        """The name for a layer, which is the path of its module."""
        return self.module or None


Result = Symbol | Tensor
# It takes an AtenCall, and then all of the operator's arguments in the order of its schema.
Converter = Callable[..., Result | list[Result]]


class Names(mx.name.NameManager):  # type: ignore[misc]
    """Names a layer after the module that runs it, and any other operator ``module/kind``."""

    def __init__(self) -> None:
        super().__init__()
        self.module = ""
        self._taken = UniqueNames([INPUT])

    def get(self, name: str | None, hint: str) -> Any:
        return self._taken.take(name or f"{self.module}/{hint.strip('_')}".lstrip("/"))
