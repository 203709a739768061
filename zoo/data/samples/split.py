"""Sets a share of every class aside for validation."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.data.decode.pictures import UndecodableError
from zoo.data.samples.digest import image_hash
from zoo.data.sources.labels import UNUSED, NumberedLabels
from zoo.data.sources.listing import Found, Listing, Positions
from zoo.errors import ZooError
from zoo.system.parallel import map_in_order
from zoo.system.progress import with_progress


def split(
    listing: Listing, found: Found, fraction: float, seed: int, workers: int | None, copies_together: bool
) -> list[Positions]:
    """Give the training and the validation set. Every further copy of an image goes with its first."""
    positions = found.parts[0]
    identities: NDArray[Any] = positions
    if copies_together:
        identities = np.fromiter(_hashes(listing, positions, workers), np.uint64, len(positions))
    _, firsts, groups = np.unique(identities, return_index=True, return_inverse=True)
    chosen = _share_of_each_class(listing, _strata(found.labels), np.sort(positions[firsts]), fraction, seed)
    is_val = np.isin(positions[firsts], chosen)[groups]
    return [positions[~is_val], positions[is_val]]


def _strata(labels: NumberedLabels) -> NDArray[np.int32]:
    """Give the class by which each image is split: of several the rarest, and of none -1."""
    if labels.label_sets is None:
        return labels.numbers
    sizes = Counter[int]()
    counts = np.bincount(labels.numbers[labels.numbers != UNUSED]).tolist()
    for classes, count in zip(labels.label_sets, counts, strict=False):
        sizes.update(dict.fromkeys(classes, count))
    rarest = [min(classes, key=sizes.__getitem__, default=-1) for classes in labels.label_sets]
    return np.array(rarest, np.int32)[labels.numbers]


def _share_of_each_class(
    listing: Listing, labels: NDArray[np.int32], positions: Positions, fraction: float, seed: int
) -> Positions:
    """Choose a share of each class. One with at least two images has one on each side.

    The choice goes by a hash of the names, so adding images moves few others across.
    """
    own = labels[positions]
    ranks = np.fromiter((_rank(listing[int(one)].name, seed) for one in positions), np.uint32, len(positions))
    by_class, is_val = np.lexsort((ranks, own)), np.zeros(len(positions), bool)
    sizes = np.unique(own, return_counts=True)[1].tolist()
    start = 0
    for size in sizes:
        is_val[by_class[start : start + min(size - 1, max(1, round(size * fraction)))]] = True
        start += size
    if not is_val.any():
        raise ZooError(
            "No class has two images that differ, so none can validate. Add images, or do not split."
        )
    return positions[is_val]


def _hashes(listing: Listing, positions: Positions, workers: int | None) -> Iterator[int]:
    def hash_of(position: int) -> int:
        with suppress(UndecodableError):
            content = listing.read(listing[position])
            if content:
                return image_hash(content)
        return position  # Files that are missing or empty are no copies of each other.

    return with_progress(map_in_order(hash_of, map(int, positions), workers), "Finding copies", "images")


def _rank(name: str, seed: int) -> int:
    return int.from_bytes(hashlib.sha1(f"{seed}/{name}".encode(errors="replace")).digest()[:4], "little")
