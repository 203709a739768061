"""Finds images that stand in two sets, or twice with different labels. It compares their bytes."""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

IN_TWO_SETS, WITH_TWO_LABELS = "in training and validation", "with different labels"
MOST_NAMED = 1000
_MOST_SHOWN = 5


class Duplicate(NamedTuple):
    first: str
    second: str
    # IN_TWO_SETS or WITH_TWO_LABELS
    problem: str


class Duplicates:
    """It keeps 17 bytes for each image."""

    def __init__(self) -> None:
        self._digests, self._sets = array("Q"), array("B")
        self._labels, self._handles = array("I"), array("I")

    def add(self, content_hash: int, is_for_validation: bool, labels: Sequence[int], handle: int) -> None:
        self._digests.append(content_hash)
        self._sets.append(is_for_validation)
        self._labels.append(xxhash.xxh32_intdigest(array("q", labels).tobytes()))
        self._handles.append(handle)

    def found(self, name_of: Callable[[int], str]) -> list[Duplicate]:
        """Pair each later copy of an image with its first. ``name_of`` turns a handle into a name."""
        digests, sets, labels = map(np.asarray, (self._digests, self._sets, self._labels))
        ordered = np.sort(digests)
        places = np.flatnonzero(np.isin(digests, ordered[1:][ordered[1:] == ordered[:-1]]))
        _, firsts, kinds = np.unique(digests[places], return_index=True, return_inverse=True)
        originals = places[firsts[kinds]]
        is_relabelled = labels[places] != labels[originals]
        copies = np.flatnonzero(is_relabelled | (sets[places] != sets[originals]))[:MOST_NAMED]
        return [
            Duplicate(
                name_of(self._handles[originals[copy]]),
                name_of(self._handles[places[copy]]),
                WITH_TWO_LABELS if is_relabelled[copy] else IN_TWO_SETS,
            )
            for copy in copies.tolist()
        ]


def warnings_about(duplicates: Sequence[Duplicate], where_all_are: str) -> list[str]:
    """Write a warning for each kind, which names the first few."""
    advice = {
        IN_TWO_SETS: "in both training and validation, which flatters the accuracy. Remove one of each",
        WITH_TWO_LABELS: "twice, with different labels. Correct or remove one of each",
    }
    warnings = []
    for problem, text in advice.items():
        pairs = [f"\n  {one.first} and {one.second}" for one in duplicates if one.problem == problem]
        count = f"{len(pairs):,} images stand" if len(pairs) > 1 else "1 image stands"
        least = "At least " if len(duplicates) == MOST_NAMED else ""
        more = f"\n  {where_all_are}" if len(pairs) > _MOST_SHOWN else ""
        if pairs:
            warnings.append(f"{least}{count} {text}:{''.join(pairs[:_MOST_SHOWN])}{more}")
    return warnings
