"""Small grey PNGs without row filters, which decode with one zlib call.

Every tool reads them, and for MNIST this is several times faster than going through Pillow.
"""

import struct
import zlib

import numpy as np
from numpy.typing import NDArray

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_GREY_8_BIT = b"\x08\0\0\0\0"
# The start, width, height, pixel format, a checksum, and the next chunk's length and type
_HEADER = struct.Struct(">16sII5s4xI4s")
_MAX_PIXELS = 1 << 16


def encode(pixels: NDArray[np.uint8]) -> bytes:
    height, width = pixels.shape
    rows = np.zeros((height, 1 + width), np.uint8)  # Each row starts with its filter; 0 is none.
    rows[:, 1:] = pixels
    chunks = (
        b"IHDR" + struct.pack(">II", width, height) + _GREY_8_BIT,
        b"IDAT" + zlib.compress(rows.data, 1),
        b"IEND",
    )
    return _START[:8] + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def decode(content: bytes) -> NDArray[np.uint8] | None:
    """Decode such a PNG to (height, width, 1). Any other kind of file gives None."""
    if len(content) < _HEADER.size:
        return None
    start, width, height, kind, length, chunk = _HEADER.unpack_from(content)
    if (start, kind, chunk) != (_START, _GREY_8_BIT, b"IDAT") or not 0 < width * height <= _MAX_PIXELS:
        return None
    size, stream = height * (1 + width), zlib.decompressobj()
    try:
        rows = stream.decompress(content[_HEADER.size : _HEADER.size + length], size + 1)
    except zlib.error:
        return None
    if not stream.eof or len(rows) != size or any(rows[:: 1 + width]):
        return None
    return np.frombuffer(rows, np.uint8).reshape(height, 1 + width, 1)[:, 1:]
