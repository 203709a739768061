"""IDX files, the format of MNIST, gzipped or not."""

import gzip
import io
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from zoo.data.decode.pictures import Pixels
from zoo.errors import ZooError

MAX_BYTES = 1 << 30
_UNSIGNED_BYTES = 8


def unzipped(content: bytes) -> bytes:
    """Unzip the content if it is gzipped. Damage gives no bytes.

    The name does not tell, since browsers unzip a download and keep it.
    """
    if not content.startswith(b"\x1f\x8b"):
        return content
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_BYTES)
    except (OSError, EOFError, zlib.error):
        return b""


def parse_pair(contents: list[bytes], paths: list[Path]) -> tuple[Pixels, Pixels]:
    """Read images and their labels."""
    images, labels = parse_idx(contents[0], 3, paths[0]), parse_idx(contents[1], 1, paths[1])
    if len(images) != len(labels):
        raise ZooError(
            f"{paths[0]} holds {len(images):,} images but {paths[1].name} {len(labels):,} labels. "
            "Use files of one set."
        )
    return images, labels


def parse_idx(content: bytes, rank: int, path: Path) -> Pixels:
    header = struct.Struct(f">I{rank}I")
    if len(content) >= header.size:
        magic, *shape = header.unpack_from(content)
        if magic == _UNSIGNED_BYTES << 8 | rank and 0 < math.prod(shape) == len(content) - header.size:
            return np.frombuffer(content, np.uint8, offset=header.size).reshape(shape)
    kind = "labels" if rank == 1 else "images"
    raise ZooError(f"{path} is not a whole IDX file of {kind}. Download or copy it again.")
