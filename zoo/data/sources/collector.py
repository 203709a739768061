"""Lists images whose labels are text, and numbers the classes once all are known."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np

from zoo.card.class_names import tidy
from zoo.data.records.options import PackReport
from zoo.data.sources.class_numbers import ClassList, can_be_label, number_labels
from zoo.data.sources.listing import Found, Item, Listing
from zoo.errors import ZooError


class Collector:
    """``origin`` names the source in messages."""

    def __init__(self, listing: Listing, given: ClassList | None, origin: str, report: PackReport) -> None:
        self.listing, self.given, self._origin, self._report = listing, given, origin, report
        self.is_multi_label = False
        self._distinct: dict[tuple[str, ...], int] = {}
        self._part_starts = [0]

    def add(self, item: Item, texts: Sequence[str], where: str) -> None:
        """List an image with the names or numbers of its classes. ``where`` is named if it is skipped."""
        if not self.given and not all(map(can_be_label, texts)):
            self._report.skip(where, f"the label {' '.join(texts)!r} is no class number")
            return
        self.listing.add(item, self._distinct.setdefault(tuple(sorted(set(texts))), len(self._distinct)))

    def add_value(self, item: Item, label: Any) -> None:
        """List an image whose label has a type, as in JSON. A list makes the set multi-label."""
        self.is_multi_label |= isinstance(label, list)
        texts = list(map(_as_text, label if isinstance(label, list) else [label]))
        if all(texts):
            self.add(item, texts, item.name)
        else:
            self._report.skip(
                item.name, "it has no label" if label in (None, -1) else f"its label is {label!r}"
            )

    def skip(self, name: str, reason: str) -> None:
        self._report.skip(name, reason)

    def start_validation_set(self) -> None:
        self._part_starts.append(len(self.listing))

    def found(self) -> Found:
        bounds = [*self._part_starts, len(self.listing)]
        parts = [np.arange(start, end, dtype=np.int32) for start, end in pairwise(bounds)]
        if not all(map(len, parts)) or not any(self._distinct):
            raise ZooError(
                f"No row of {self._origin} can be used. Give each a file name, and a class name or number."
            )
        kinds, counts = self.listing.finish(), Counter[str]()
        for texts, count in zip(self._distinct, np.bincount(kinds).tolist(), strict=True):
            counts.update(dict.fromkeys(texts, count))
        numbers, classes = number_labels(counts, self.given, self._origin)
        number_of = dict(zip(counts, numbers, strict=True))
        label_sets = [sorted({number_of[text] for text in texts}) for texts in self._distinct]
        found = Found(kinds, classes and classes.names, parts, read=self.listing.read, label_sets=label_sets)
        if self.is_multi_label:
            return found
        return found._replace(labels=np.array(label_sets, np.int32)[kinds, 0], label_sets=None)


def _as_text(label: Any) -> str:
    """Spell a name or a class number. Anything else gives ""."""
    if isinstance(label, Real):
        number = float(label)
        return str(int(number)) if number.is_integer() and number >= 0 else ""
    return tidy(label) if isinstance(label, str) else ""
