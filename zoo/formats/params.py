"""MXNet's ``.params`` files, as NumPy arrays.

MXNet's own writer ignores an error at close, so a full disk can cut a file short unnoticed. Its
reader puts arrays back on the GPU they were saved from, and trusts the sizes in a damaged file.
"""

import math
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from zoo.errors import ZooError
from zoo.graph import Arrays
from zoo.system.storage import read_file

_FILE_MAGIC = 0x112
_ARRAY_MAGIC = 0xF993FAC9
_NUMPY_MAGIC, _OLD_MAGIC = 0xF993FACA, 0xF993FAC8
_DENSE, _CPU = 0, 1
_DTYPES = ("<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8")


def write_params(file: BinaryIO, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Write the weights as float32."""
    file.write(struct.pack("<QQQ", _FILE_MAGIC, 0, len(arrays)))
    for array in arrays.values():
        file.write(struct.pack(f"<Iii{array.ndim}q", _ARRAY_MAGIC, _DENSE, array.ndim, *array.shape))
        file.write(struct.pack("<iii", _CPU, 0, _DTYPES.index("<f4")))
        file.write(np.ascontiguousarray(array, "<f4").data)
    file.write(struct.pack("<Q", len(arrays)))
    for name in map(str.encode, arrays):
        file.write(struct.pack("<Q", len(name)) + name)


def read_params(path: Path) -> Arrays:
    return parse_params(read_file(path), path)


def parse_params(content: bytes, path: Path) -> Arrays:
    cursor = _Cursor(content)
    arrays: list[NDArray[Any]] = []
    try:
        magic, _, count = cursor.unpack("<QQQ")
        if magic != _FILE_MAGIC:
            raise ZooError(
                f"{path} is not an MXNet .params file, or its start is damaged. Pass this model's own "
                "weights. A file that holds a whole model, such as an ONNX file, is imported by itself."
            )
        while len(arrays) < count:
            cursor.reading = f"tensor {len(arrays) + 1} of {count:,}"
            arrays.append(_read_array(cursor))
        cursor.reading = "the list of names"
        names = [str(cursor.take(*cursor.unpack("<Q")), "utf-8") for _ in range(*cursor.unpack("<Q"))]
        if len(set(names)) != count:
            raise ValueError("its tensors do not each have a name")
    except ValueError as error:
        raise ZooError(f"{path} is not a whole .params file: {error}. Copy or save it again.") from error
    return dict(zip(names, arrays, strict=True))


def read_named_arrays(path: Path) -> Arrays:
    return without_prefixes(read_params(path))


def without_prefixes(arrays: Arrays) -> Arrays:
    """Strip the "arg:" or "aux:" that checkpoints put before each name."""
    return {re.sub("^(arg|aux):", "", name): array for name, array in arrays.items()}


class _Cursor:
    def __init__(self, content: bytes) -> None:
        self._rest = memoryview(content)
        self.reading = "the header"

    def take(self, size: int) -> memoryview:
        if size > len(self._rest):
            raise ValueError(f"{self.reading} needs {size:,} bytes and {len(self._rest):,} are left")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))


def _read_array(cursor: _Cursor) -> NDArray[Any]:
    shape = _read_shape(cursor)
    _, _, code = cursor.unpack("<iiI")
    if code >= len(_DTYPES):
        raise ValueError(f"{cursor.reading} has the unknown type {code}")
    dtype = np.dtype(_DTYPES[code])
    cursor.reading += f", of shape {shape},"
    return np.frombuffer(cursor.take(math.prod(shape) * dtype.itemsize), dtype).reshape(shape).copy()


def _read_shape(cursor: _Cursor) -> tuple[int, ...]:
    """Read a tensor's shape. The oldest entries start with the rank, and their sizes have 32 bits."""
    (first,) = cursor.unpack("<I")
    if first in (_ARRAY_MAGIC, _NUMPY_MAGIC) and cursor.unpack("<i") != (_DENSE,):
        raise ValueError(f"{cursor.reading} is sparse")
    has_magic = first in (_ARRAY_MAGIC, _NUMPY_MAGIC, _OLD_MAGIC)
    (rank,) = cursor.unpack("<I") if has_magic else (first,)
    if not 0 < rank <= 8:
        raise ValueError(f"{cursor.reading} has {rank:,} dimensions")
    return cursor.unpack(f"<{rank}{'Q' if has_magic else 'I'}")
