"""Memory that a loader shares with its processes.

It lies in files without a name, so it needs no room in /dev/shm and is gone with the last process.
"""

import ctypes
import io
import math
import mmap
import os
import pickle
import platform
from itertools import accumulate
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from zoo.data.loader.batcher import Rows
from zoo.data.records.recordio import RecordFile

_ALIGNMENT = 64
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}
_CLOSE_ON_EXEC = 1


def new_memory(size: int) -> int:
    """Open a file of zeros in memory. Only the pages that are written take room."""
    # Python has os.memfd_create only where it was built for a recent glibc, and conda's is not.
    call = _MEMFD_CREATE[platform.machine()]
    descriptor: int = ctypes.CDLL(None, use_errno=True).syscall(call, b"symbol-zoo", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(descriptor, size)
    return descriptor


class SlotLayout(NamedTuple):
    """The shapes in one slot, which has room for a batch."""

    rows: int
    image: tuple[int, int, int]
    draws: int

    def fields(self) -> list[tuple[np.dtype[Any], tuple[int, ...]]]:
        """Give the type and shape of each array of ``Rows``."""
        return [
            (np.dtype(np.uint8), (self.rows, *self.image)),
            (np.dtype(np.int64), (self.rows,)),
            (np.dtype(np.float64), (self.rows, self.draws)),
            (np.dtype(np.int64), (self.rows,)),
            (np.dtype(np.float64), (self.rows,)),
        ]

    def offsets(self) -> list[int]:
        """Say where each array begins, and last, where the slot ends."""
        sizes = [kind.itemsize * math.prod(shape) for kind, shape in self.fields()]
        return list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))


class Slots:
    """Room for a number of batches."""

    def __init__(self, descriptor: int, layout: SlotLayout) -> None:
        self._memory = mmap.mmap(descriptor, 0)
        *offsets, self._bytes = layout.offsets()
        self._fields = list(zip(layout.fields(), offsets, strict=True))

    def rows(self, slot: int, size: int) -> Rows:
        """View the first rows of a slot. All views of them hold on to one new array, their ``base``."""
        whole = np.frombuffer(self._memory, np.uint8, self._bytes, slot * self._bytes)
        return Rows(
            *(np.ndarray(shape, kind, whole, offset)[:size] for (kind, shape), offset in self._fields)
        )


class Shared(NamedTuple):
    """An object as a child process gets it: with the same arrays and open files as all other children."""

    pickled: bytes
    # The file that holds the arrays, and where each begins and ends in it
    memory: int
    spans: list[tuple[int, int]]
    # The descriptors that the child must inherit, besides ``memory``
    files: list[int]

    def load(self) -> Any:
        content = memoryview(mmap.mmap(self.memory, 0))
        return pickle.loads(self.pickled, buffers=[content[start:end] for start, end in self.spans])


def share(value: object) -> Shared:
    """Copy an object's arrays into shared memory. The caller closes ``memory``."""
    pickled, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(pickled, buffers)
    pickler.dump(value)
    memory, spans = new_memory(1), []
    with os.fdopen(memory, "wb", closefd=False) as file:
        for buffer in buffers:
            start = file.tell()
            file.write(buffer.raw())
            spans.append((start, file.tell()))
            file.write(bytes(-file.tell() % mmap.PAGESIZE))
    return Shared(pickled.getvalue(), memory, spans, pickler.files)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Hands on a record file as it is open, since its name may by now mean another file, or none."""

    def __init__(self, file: io.BytesIO, buffers: list[pickle.PickleBuffer]) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.append)
        self.files: list[int] = []

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, RecordFile):
            return super().reducer_override(value)
        self.files.append(value.descriptor)
        return object.__new__, (RecordFile,), vars(value)
