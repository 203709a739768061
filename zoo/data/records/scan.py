"""Walks a ``.rec`` file from its start, and notes where each record is and what its header says."""

import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.data.records import recordio
from zoo.data.records.recordio import IMAGE_HEADER, LENGTH_BITS, MAGIC, DamagedRecordError, RecordFile
from zoo.system.progress import progress

# `bare` marks a record with two labels and no image, as InsightFace's headers are.
HEADER = np.dtype([("offset", "<i8"), ("id", "<u8"), ("label", "<f4"), ("bare", "?")])
_BARE_LENGTH = IMAGE_HEADER.size + 8
# A part header, an image header, and the first label of an array if there is one
_START = struct.Struct("<IIIfQ8xf")
_BLOCK_BYTES = 1 << 20
_RECORDS_AT_A_TIME = 1024


class Damage(NamedTuple):
    """The bytes from ``start`` to ``end`` hold no readable record."""

    start: int
    end: int
    reason: str


def scan(file: RecordFile) -> Iterator[NDArray[Any] | Damage]:
    """Give runs of headers in file order. After damage, it goes on at the next record."""
    offset = 0
    held: NDArray[Any] = np.empty(0, HEADER)  # Until what follows confirms the last one's length
    with progress(f"Checking {file.path.name}", file.size, "bytes") as advance:
        while offset < file.size:
            try:
                headers, end = _read_headers(file.descriptor, offset, file.size)
            except DamagedRecordError as error:
                damage = _damage_at(file, offset, held, str(error))
                yield from (held[held["offset"] < damage.start], damage)
                held, end = held[:0], damage.end
            else:
                yield held
                held = headers
            advance(end - offset)
            offset = end
    yield held


def _read_headers(descriptor: int, offset: int, size: int) -> tuple[NDArray[Any], int]:
    headers: list[tuple[int, int, float, bool]] = []
    while offset < size and len(headers) < _RECORDS_AT_A_TIME:
        start = os.pread(descriptor, _START.size, offset).ljust(_START.size, b"\0")
        magic, length, count, label, identity, first_label = _START.unpack(start)
        end = offset + recordio.part_size(length)
        if magic != MAGIC or length >> LENGTH_BITS or end > size or length < IMAGE_HEADER.size + 4 * count:
            try:
                payload, end = recordio.read_record(descriptor, offset)
                label = first_label = recordio.labels_in(payload)[0]
            except DamagedRecordError:
                if headers:
                    break  # The next call starts at this record, and raises.
                raise
            length, (count, _, identity, _) = len(payload), IMAGE_HEADER.unpack_from(payload)
        headers.append(
            (offset, identity, first_label if count else label, count == 2 and length == _BARE_LENGTH)
        )
        offset = end
    return np.array(headers, HEADER), offset


def _damage_at(file: RecordFile, offset: int, before: NDArray[Any], reason: str) -> Damage:
    """Find where the damage starts and ends.

    The fault may be the length of the last record, which then swallows whole ones.
    """
    last = int(before["offset"][-1]) if len(before) else offset
    if (swallowed := _next_record(file, last)) < offset:
        return Damage(last, swallowed, f"the record at byte {last:,} has a wrong length")
    return Damage(offset, _next_record(file, offset), reason)


def _next_record(file: RecordFile, offset: int) -> int:
    """Find the next record's offset.

    Writers keep an aligned magic out of the data, so the next one starts a part.
    """
    for start in range(offset + 4, file.size, _BLOCK_BYTES // 2):
        block = os.pread(file.descriptor, _BLOCK_BYTES, start)
        words = np.frombuffer(block, "<u4", len(block) // 4)
        found = np.flatnonzero((words[:-1] == MAGIC) & (words[1:] >> LENGTH_BITS <= recordio.FIRST))
        if found.size:
            return start + 4 * int(found[0])
    return file.size
