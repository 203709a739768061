"""Lists the images of a source with their labels as it gives them, and numbers those at the end."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from zoo.data.sources.class_numbers import ClassList
from zoo.data.sources.labels import UNUSED, LabelColumn
from zoo.data.sources.listing import Found, Item, Listing
from zoo.data.sources.options import SourceOptions
from zoo.errors import ZooError


class Collector:
    """What every reader works with. The arguments after ``listing`` are those of a ``LabelColumn``."""

    def __init__(
        self,
        listing: Listing,
        origin: str,
        options: SourceOptions,
        given: ClassList | None,
        known: Sequence[str],
    ) -> None:
        self.listing, self.options, self.given = listing, options, given
        self.labels = LabelColumn(origin, options, given, known)
        # The set that the next images belong to: 0 for training, 1 for validation
        self.part = 0
        self._parts = array("b")

    def add(self, item: Item, label: Any) -> None:
        is_own_file = item.size is None
        self.labels.add(label, (self.part, item.file) if is_own_file else None)
        self.listing.add(item)
        self._parts.append(self.part)

    def found(self) -> Found:
        labels = self.labels.read()
        self.listing.finish()
        for row, problem in self.labels.problems.items():
            item = self.listing[row]
            self.listing.skip(item.line or item.name, problem)
        part_of = np.where(labels.numbers == UNUSED, UNUSED, self._parts)
        parts = [np.flatnonzero(part_of == part).astype(np.int32) for part in range(max(self._parts) + 1)]
        if not all(map(len, parts)):
            raise ZooError(f"One of the two sets in {self.labels.origin} has no labels. Pass only the other.")
        return Found(labels, parts)
