"""The bytes of MXNet's RecordIO format.

A file is a run of parts: magic, a word of kind (3 bits) and length (29 bits), data, padding to 4
bytes. A record is cut into several parts wherever it holds the magic at an aligned offset.
"""

import os
import resource
import struct
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from zoo.data.decode.pictures import UndecodableError
from zoo.errors import ZooError
from zoo.system.atomic import atomic_file
from zoo.system.storage import reading

MAGIC = 0xCED7230A
PART_HEADER = struct.Struct("<II")
# The number of labels in an array (0 for a single label), the single label, and two ids
IMAGE_HEADER = struct.Struct("<IfQQ")
LENGTH_BITS = 29
WHOLE, FIRST, MIDDLE, LAST = range(4)

_MAGIC_BYTES = struct.pack("<I", MAGIC)
_LARGE_PART = 1 << 20
_FILES_WITHIN_USUAL_LIMIT = 256
_CUT_SHORT = "the file ends in the middle of a record"


class DamagedRecordError(Exception):
    """Says what is wrong with the bytes; the caller knows the file and the record."""


class RecordFile:
    """One open ``.rec``. Safe to read from several threads."""

    def __init__(self, path: Path) -> None:
        if path.is_dir():
            raise ZooError(
                f"{path} is a folder. Pass a .rec file; `python -m zoo pack` makes one from a folder."
            )
        with reading(path, "Pass a .rec file."):
            self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        self._absolute_path = path.absolute()
        weakref.finalize(self, os.close, self.descriptor)
        self.size = os.fstat(self.descriptor).st_size

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return RecordFile, (self._absolute_path,)  # A descriptor means nothing in another process.

    def image_at(self, offset: int) -> bytes:
        try:
            payload, _ = read_record(self.descriptor, offset)
            return payload[_image_start(payload) :]
        except (DamagedRecordError, OSError) as error:
            raise UndecodableError(str(error)) from error

    def labels_at(self, offset: int) -> tuple[float, ...]:
        """Read all labels of an image record, without its image if that can be avoided."""
        kind, _ = read_part_header(self.descriptor, offset)
        if kind != WHOLE:
            return labels_in(read_record(self.descriptor, offset)[0])
        start = offset + PART_HEADER.size
        count = IMAGE_HEADER.unpack(_read_exactly(self.descriptor, IMAGE_HEADER.size, start))[0]
        return labels_in(_read_exactly(self.descriptor, IMAGE_HEADER.size + 4 * count, start))


def open_files(paths: Sequence[Path]) -> list[RecordFile]:
    # The usual soft limit, 1,024, is also a usual number of shards.
    if len(paths) > _FILES_WITHIN_USUAL_LIMIT:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return [RecordFile(path) for path in paths]


def starts_as_records(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_MAGIC_BYTES)) == _MAGIC_BYTES
    return False


def read_part_header(descriptor: int, offset: int) -> tuple[int, int]:
    """Read the kind and length of the part at ``offset``."""
    magic, word = PART_HEADER.unpack(_read_exactly(descriptor, PART_HEADER.size, offset))
    if magic != MAGIC:
        raise DamagedRecordError(f"no record starts at byte {offset:,}")
    return word >> LENGTH_BITS, word & (1 << LENGTH_BITS) - 1


def part_size(length: int) -> int:
    return PART_HEADER.size + length + -length % 4


def read_record(descriptor: int, offset: int) -> tuple[bytes, int]:
    """Read the record at ``offset``, and give the offset of the next. Safe to call from several threads."""
    parts: list[bytes] = []
    while True:
        kind, length = read_part_header(descriptor, offset)
        if length > _LARGE_PART and offset + length > os.fstat(descriptor).st_size:  # Before allocating it
            raise DamagedRecordError(_CUT_SHORT)
        if kind not in ((MIDDLE, LAST) if parts else (WHOLE, FIRST)):
            raise DamagedRecordError(f"the part at byte {offset:,} is out of order")
        parts.append(_read_exactly(descriptor, length, offset + PART_HEADER.size))
        offset += part_size(length)
        if kind in (WHOLE, LAST):
            return _MAGIC_BYTES.join(parts), offset


def labels_in(payload: bytes) -> tuple[float, ...]:
    """Give an image record's array of labels, or else its single label."""
    labels = payload[IMAGE_HEADER.size : _image_start(payload)]
    return struct.unpack(f"<{len(labels) // 4}f", labels) or (IMAGE_HEADER.unpack_from(payload)[1],)


def _image_start(payload: bytes) -> int:
    if len(payload) < IMAGE_HEADER.size:
        raise DamagedRecordError("it is too short to be an image record")
    start: int = IMAGE_HEADER.size + 4 * IMAGE_HEADER.unpack_from(payload)[0]
    if start > len(payload):
        raise DamagedRecordError("it is not an image record")
    return start


def write_records(path: Path, samples: Iterable[tuple[int, bytes]]) -> None:
    """Write (label, encoded image) pairs as a ``.rec`` and its ``.idx``. The ``.rec`` appears last."""
    with atomic_file(path) as records, atomic_file(path.with_suffix(".idx")) as index:
        for key, (label, image) in enumerate(samples):
            index.write(b"%d\t%d\n" % (key, records.tell()))
            records.write(image_record(key, [label], image))


def image_record(key: int, labels: Sequence[float], image: bytes) -> bytes:
    """Frame an image and its labels as ``mx.recordio`` does."""
    if len(labels) == 1:
        return _frame(IMAGE_HEADER.pack(0, labels[0], key, 0) + image)
    return _frame(
        IMAGE_HEADER.pack(len(labels), 0, key, 0) + struct.pack(f"<{len(labels)}f", *labels) + image
    )


def _frame(payload: bytes) -> bytes:
    pieces, start, found = [], 0, payload.find(_MAGIC_BYTES)
    while found >= 0:
        if found % 4 == 0:
            pieces.append(payload[start:found])
            start = found + 4
        found = payload.find(_MAGIC_BYTES, found + 1)
    pieces.append(payload[start:])
    kinds = [WHOLE] if len(pieces) == 1 else [FIRST, *[MIDDLE] * (len(pieces) - 2), LAST]
    return b"".join(
        PART_HEADER.pack(MAGIC, kind << LENGTH_BITS | len(piece)) + piece + bytes(-len(piece) % 4)
        for kind, piece in zip(kinds, pieces, strict=True)
    )


def _read_exactly(descriptor: int, size: int, offset: int) -> bytes:
    content = os.pread(descriptor, size, offset)
    if len(content) < size:
        raise DamagedRecordError(_CUT_SHORT)
    return content
