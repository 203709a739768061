"""From the labels that a source gives, as text, to class numbers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from zoo.card import imagenet
from zoo.card.class_names import listed, positions
from zoo.data.sources.cells import whole_number
from zoo.errors import ZooError

# float32, which carries labels in records and to the device, is exact up to here.
LABEL_LIMIT = 1 << 24
# Up to this share of words among numbers are slips, such as N/A, rather than class names.
_STRAY_WORDS = 0.4


class ClassList(NamedTuple):
    names: tuple[str, ...]
    origin: str

    def numbers(self, names: Sequence[str]) -> list[int]:
        places = positions(names, self.names)
        if unknown := [name for name, place in zip(names, places, strict=True) if place is None]:
            raise ZooError(
                f"{len(unknown):,} classes are not among those of {self.origin}, or are there twice: "
                f"{listed(unknown)}. Its classes are {listed(self.names)}. Rename them, or add them there."
            )
        return [place for place in places if place is not None]


def sorted_classes(names: Iterable[str]) -> tuple[str, ...]:
    """Put class names in the order of their labels.

    Folders 0 to 10 get the labels 0 to 10. Other names go by code point, as in im2rec and torchvision.
    """
    unique = sorted(set(names))
    if all(name.isdecimal() for name in unique):
        unique.sort(key=int)
    return tuple(unique)


def classes_named_by(counts: Mapping[str, int], origin: str) -> ClassList:
    """Make the classes from labels that are not all numbers. ``counts`` says how often each occurs."""
    words = [text for text in counts if whole_number(text) is None]
    if sum(counts[word] for word in words) <= _STRAY_WORDS * sum(counts.values()):
        raise ZooError(
            f"The labels in {origin} are numbers, except for some such as {words[0]!r}. Correct or "
            "remove those rows. If all labels are names of classes, list them in a file for --classes."
        )
    synsets = tuple(imagenet.names_by_synset())
    return ClassList(synsets if set(counts) <= set(synsets) else sorted_classes(counts), origin)


def check_highest(label: int, given: ClassList | None) -> None:
    if given and label >= len(given.names):
        raise ZooError(
            f"{given.origin} has {len(given.names):,} classes, 0 to {len(given.names) - 1}, but there is a "
            f"label {label}. Number the labels from 0, or complete the list."
        )
    if label >= LABEL_LIMIT:
        raise ZooError(f"A record cannot hold the label {label}. Number the classes from 0.")
