"""Writes an array into a model card's JSON."""

import base64
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Its type, its shape, and its compressed bytes in base64
Packed = list[Any]


def packed(array: NDArray[Any]) -> Packed:
    content = base64.b64encode(zlib.compress(array.tobytes(), 1)).decode()
    return [array.dtype.str, list(array.shape), content]


def unpacked(array: Packed) -> NDArray[Any]:
    dtype, shape, content = array
    return np.frombuffer(zlib.decompress(base64.b64decode(content)), dtype).reshape(shape).copy()
