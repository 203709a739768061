"""Several sets as one, such as those for training and for validation."""

import bisect
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from zoo.card.class_names import positions
from zoo.data.decode.pictures import Picture
from zoo.data.samples import Dataset
from zoo.errors import ZooError


class Joined(Dataset):
    """Its classes are those of all sets, matched by name."""

    def __init__(self, sets: Sequence[Dataset]) -> None:
        sets = _with_same_classes(sets)
        self._sets, self._starts = sets, list(accumulate(map(len, sets), initial=0))
        name = " and ".join(dict.fromkeys(one.name for one in sets))
        super().__init__(name, np.concatenate([one.labels for one in sets]), sets[0].classes)
        self.window, self.encoded_size = sets[0].window, sum(one.encoded_size for one in sets)
        self.left_out = {name: reason for one in sets for name, reason in one.left_out.items()}

    def set_of(self, index: int) -> int:
        """Give the number of the set that an image comes from."""
        return bisect.bisect_right(self._starts, index) - 1

    def describe(self, index: int) -> str:
        return self._sets[self.set_of(index)].describe(self._within(index))

    def file_name(self, index: int) -> str:
        return self._sets[self.set_of(index)].unique_name(self._within(index))

    def encoded(self, index: int) -> bytes:
        return self._sets[self.set_of(index)].encoded(self._within(index))

    def picture(self, index: int) -> Picture:
        return self._sets[self.set_of(index)].picture(self._within(index))

    def _within(self, index: int) -> int:
        return int(index) - self._starts[self.set_of(index)]


def _with_same_classes(sets: Sequence[Dataset]) -> Sequence[Dataset]:
    if len({one.classes is None for one in sets}) > 1:
        nameless = next(one for one in sets if one.classes is None)
        raise ZooError(
            f"The classes of {nameless.name} have no names, and those of another set do. Name them alike."
        )
    classes: list[str] = []
    for one in sets:
        own = one.classes or ()
        classes += [name for name, place in zip(own, positions(own, classes), strict=True) if place is None]
    if classes:
        sets = [one.relabelled(classes, "the other sets", "Spell the classes alike.") for one in sets]
    if any(one.is_multi_label for one in sets):
        width = max(one.num_classes for one in sets)
        sets = [one.as_flags(width) for one in sets]
    return sets
