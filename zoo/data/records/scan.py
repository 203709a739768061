"""Walks a ``.rec`` file from its start, and notes where each record is and what its header says."""

import os
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.data.records import recordio
from zoo.data.records.recordio import IMAGE_HEADER, LENGTH_BITS, MAGIC, DamagedRecordError

# `bare` marks a record with two labels and no image, as InsightFace's headers are.
HEADER = np.dtype([("offset", "<i8"), ("id", "<u8"), ("label", "<f4"), ("bare", "?")])
_BARE_LENGTH = IMAGE_HEADER.size + 8
# A part header, an image header, and the first label of an array if there is one
_START = struct.Struct("<IIIfQ8xf")
_BLOCK_BYTES = 1 << 20
# Below this size, reading all bytes in blocks is faster than a system call for each record.
_SMALL_RECORD_BYTES = 8 << 10
_SINGLY_AT_A_TIME = 256


class Damage(NamedTuple):
    """The bytes from ``start`` to ``end`` hold no readable record."""

    start: int
    end: int
    reason: str


def scan(descriptor: int, advance: Callable[[int], None]) -> Iterator[NDArray[Any] | Damage]:
    """Give runs of headers in file order. After damage, it goes on at the next record."""
    offset, size, in_blocks = 0, os.fstat(descriptor).st_size, True
    held: NDArray[Any] = np.empty(0, HEADER)  # Until what follows confirms the last one's length
    while offset < size:
        try:
            headers, end = (_read_block if in_blocks else _read_singly)(descriptor, offset, size)
        except DamagedRecordError as error:
            damage = _damage_at(descriptor, offset, size, held, str(error))
            yield from (held[held["offset"] < damage.start], damage)
            held, end = held[:0], damage.end
        else:
            if len(headers):
                yield held
                held = headers
            are_small = end - offset < len(headers) * _SMALL_RECORD_BYTES
            in_blocks = are_small and (not in_blocks or end - offset > _BLOCK_BYTES // 2)
        advance(end - offset)
        offset = end
    yield held


def _read_block(descriptor: int, offset: int, _size: int) -> tuple[NDArray[Any], int]:
    """Read the records of one block, up to the first that is not plain, whole and right behind the last."""
    words = _words(descriptor, offset)
    starts = np.flatnonzero(words[: -_START.size // 4] == MAGIC)
    lengths, counts = (words[starts + field].astype(np.int64) for field in (1, 2))
    ends = starts + 2 + (lengths + 3) // 4
    plain = (starts == np.append(0, ends)[:-1]) & (ends <= len(words))
    plain &= lengths >= IMAGE_HEADER.size + 4 * counts
    run = int(np.argmin(np.append(plain, False)))
    starts, counts, headers = starts[:run], counts[:run], np.empty(run, HEADER)
    headers["offset"] = offset + 4 * starts
    headers["id"] = words[starts + 4] | words[starts + 5].astype(np.uint64) << np.uint64(32)
    headers["label"] = words[starts + np.where(counts, 8, 3)].view("<f4")
    headers["bare"] = (counts == 2) & (lengths[:run] == _BARE_LENGTH)
    return headers, offset + 4 * int(ends[run - 1]) if run else offset


def _read_singly(descriptor: int, offset: int, size: int) -> tuple[NDArray[Any], int]:
    headers: list[tuple[int, int, float, bool]] = []
    while offset < size and len(headers) < _SINGLY_AT_A_TIME:
        start = os.pread(descriptor, _START.size, offset).ljust(_START.size, b"\0")
        magic, length, count, label, identity, first_label = _START.unpack(start)
        end = offset + recordio.part_size(length)
        if magic != MAGIC or length >> LENGTH_BITS or end > size or length < IMAGE_HEADER.size + 4 * count:
            try:
                payload, end = recordio.read_record(descriptor, offset)
                label = first_label = recordio.split_payload(payload)[0]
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


def _damage_at(descriptor: int, offset: int, size: int, before: NDArray[Any], reason: str) -> Damage:
    """Find where the damage starts and ends.

    The fault may be the length of the last record, which then swallows whole ones.
    """
    last = int(before["offset"][-1]) if len(before) else offset
    if (swallowed := _next_record(descriptor, last, size)) < offset:
        return Damage(last, swallowed, f"the record at byte {last:,} has a wrong length")
    return Damage(offset, _next_record(descriptor, offset, size), reason)


def _next_record(descriptor: int, offset: int, size: int) -> int:
    """Find the next record's offset.

    Writers keep an aligned magic out of the data, so the next one starts a part.
    """
    for start in range(offset + 4, size, _BLOCK_BYTES // 2):
        words = _words(descriptor, start)
        found = np.flatnonzero((words[:-1] == MAGIC) & (words[1:] >> LENGTH_BITS <= recordio.FIRST))
        if found.size:
            return start + 4 * int(found[0])
    return size


def _words(descriptor: int, offset: int) -> NDArray[np.uint32]:
    block = os.pread(descriptor, _BLOCK_BYTES, offset)
    return np.frombuffer(block, "<u4", len(block) // 4)
