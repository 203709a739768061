"""The keys, places and labels of a ``.rec`` file's images, checked against its ``.idx``."""

import hashlib
import logging
import os
import shlex
import warnings
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from zoo.data.records.recordio import RecordFile
from zoo.data.records.scan import HEADER, Damage, scan
from zoo.errors import ZooError
from zoo.system.atomic import atomic_file
from zoo.system.storage import cache_home, reading

log = logging.getLogger(__name__)

# Reading every header of a large file takes minutes on a cold disk, so the result is kept.
_CACHE_FROM_BYTES = 256 << 20
_CACHE_VERSION = 1


class RecordIndex(NamedTuple):
    """One entry an image, in file order."""

    keys: NDArray[np.int64]
    offsets: NDArray[np.int64]
    labels: NDArray[np.float32]


class KeyList(NamedTuple):
    """The lines of an ``.idx``."""

    keys: NDArray[np.int64]
    offsets: NDArray[np.int64]


def index_records(file: RecordFile) -> RecordIndex:
    """Index a ``.rec`` file. It refuses a damaged one, and an ``.idx`` that is not its own."""
    path = file.path
    with reading(path, "Pass a .rec file."):
        if file.size < _CACHE_FROM_BYTES:
            arrays = _build(file)
        else:
            arrays = kept_until_changed(path, ".npz", lambda: _build(file))
    unlisted = int(arrays.pop("unlisted"))
    index = RecordIndex(**arrays)
    if unlisted:
        log.warning(
            f"{path.with_suffix('.idx')} lists {len(index.keys):,} of the {len(index.keys) + unlisted:,} "
            f"records in {path.name}, and only those are used. Remove it to use all."
        )
    return index


def read_key_list(path: Path) -> KeyList | None:
    """Read the ``.idx`` beside a ``.rec``, if there is one."""
    listing = path.with_suffix(".idx")
    if not listing.exists():
        return None
    with reading(listing), _open(listing) as file, warnings.catch_warnings(), suppress(ValueError, Warning):
        warnings.simplefilter("error")  # NumPy only warns of an empty file, and of a fraction.
        table = np.loadtxt(file, np.int64, comments=None, ndmin=2)
        if table.shape[1] == 2:
            return KeyList(table[:, 0], table[:, 1])
    raise ZooError(f"{listing}{_first_flaw(listing)}. {_index_remedy(path)}")


def images_among(headers: NDArray[Any], listed: KeyList | None, path: Path) -> tuple[RecordIndex, int]:
    """Find the images that the ``.idx`` lists, as Gluon's datasets take them, and count the others."""
    if listed is None:
        positions, keys = np.arange(len(headers)), headers["id"].astype(np.int64)
    else:
        positions, keys = _locate(listed, headers["offset"], path)
    is_image, bare = np.ones(len(headers), bool), headers["bare"]
    # InsightFace's key 0 and the records of its identities hold ranges of keys instead of images.
    if (bare & (headers["id"] == 0)).any() or (bare[positions] & (keys == 0)).any():
        is_image = ~bare
        positions, keys = positions[is_image[positions]], keys[is_image[positions]]
    if listed is None and len(np.unique(keys)) < len(keys):  # Some writers leave the ids at 0.
        keys = positions
    index = RecordIndex(np.ascontiguousarray(keys), headers["offset"][positions], headers["label"][positions])
    return index, int(is_image.sum()) - len(positions)


def kept_until_changed(path: Path, suffix: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Compute some arrays about a ``.rec``, and keep them in the cache until it or its ``.idx`` changes."""
    states = [file_state(file) for file in (path, path.with_suffix(".idx")) if file.exists()]
    key = hashlib.sha256(repr([str(path.resolve()), states]).encode()).hexdigest()
    cached = cache_home() / "indexes" / f"v{_CACHE_VERSION}-{key}{suffix}"
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(cached) as stored:
        return dict(stored)
    arrays = compute()
    with suppress(OSError):  # A cache that cannot be written only costs time.
        cached.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(cached) as file:
            np.savez(file, **arrays)
    return arrays


def file_state(path: str | Path) -> tuple[int, int, int]:
    """Give what changes whenever a file does. Tools restore the mtime, but none can restore the ctime."""
    status = os.stat(path)  # noqa: PTH116 - Paths are slow.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _build(file: RecordFile) -> dict[str, Any]:
    """Give the fields of a ``RecordIndex``, and the number of images that are "unlisted"."""
    path, found = file.path, bytearray()
    for run in scan(file):
        if isinstance(run, Damage):
            count = len(found) // HEADER.itemsize
            if not count and path.suffix != ".rec":
                raise ZooError(
                    f"{path} is no .rec file. If it is a list, a CSV or an archive of images, "
                    f"make one with: python -m zoo pack {shlex.quote(str(path))} -o packed"
                )
            state = f"is damaged after {count:,} records" if count else "is not a whole .rec file"
            raise ZooError(
                f"{path} {state}: {run.reason}. Copy or pack it again; "
                "`python -m zoo inspect` shows what is left of it."
            )
        found += run.tobytes()
    if not found:
        raise ZooError(f"{path} is empty. Copy or pack it again.")
    index, unlisted = images_among(np.frombuffer(found, HEADER), read_key_list(path), path)
    if not len(index.keys):
        raise ZooError(f"{path} holds no images. Copy or pack it again.")
    return {"unlisted": unlisted, **index._asdict()}


def _locate(
    listed: KeyList, offsets: NDArray[np.int64], path: Path
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Give the positions in the file of the listed records, rising, and their keys."""
    if np.array_equal(listed.offsets, offsets):
        return np.arange(len(offsets)), listed.keys
    positions = np.searchsorted(offsets, listed.offsets).clip(max=len(offsets) - 1)
    strays = np.flatnonzero(offsets[positions] != listed.offsets)
    if strays.size:
        raise ZooError(
            f"{path.with_suffix('.idx')} does not match {path}: it puts record {listed.keys[strays[0]]} at "
            f"byte {listed.offsets[strays[0]]:,}, where none starts. "
            f"The .rec is cut short, or the .idx is another set's. {_index_remedy(path)}"
        )
    positions, firsts = np.unique(positions, return_index=True)
    return positions, listed.keys[firsts]


def _open(listing: Path) -> TextIO:
    """Open an ``.idx``. Bytes that are no text show as a flawed line."""
    return listing.open(encoding="utf-8-sig", errors="replace")


def _first_flaw(listing: Path) -> str:
    with _open(listing) as file:
        for number, line in enumerate(file, 1):
            fields = line.split()
            are_numbers = all(one.isascii() and one.isdecimal() and len(one) < 19 for one in fields)
            if fields and not (len(fields) == 2 and are_numbers):
                return f", line {number}: expected a key and an offset, not {line.strip()[:40]!r}"
    return " lists no record"


def _index_remedy(path: Path) -> str:
    return f"Restore the right one, or remove it: {path.name} can be read without."
