"""Reads the labels that a script passes: numbers or names, one for each image or any number."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.card.class_names import tidy
from zoo.card.pixels import as_array, is_array
from zoo.data.samples import flags_of
from zoo.data.sources.class_numbers import can_be_label, number_labels
from zoo.errors import ZooError

_WHAT_TO_PASS = (
    "Pass one class number or name for each image; for several classes, a list or a row of 0 and 1."
)


class Labels(NamedTuple):
    """As a ``Dataset`` takes them."""

    values: NDArray[Any]
    classes: tuple[str, ...] | None = None


def read_labels(given: Any) -> Labels:
    if isinstance(given, str | Mapping) or (not isinstance(given, Iterable) and not is_array(given)):
        raise ZooError(f"The labels are a {type(given).__name__}. {_WHAT_TO_PASS}")
    with suppress(ValueError):  # Lists of unequal length make no array.
        array = as_array(given)
        if array.dtype.kind in "biuf":
            return Labels(_from_numbers(array))
    entries = list(given)
    if any(map(_is_several, entries)):
        return _from_sets([one if _is_several(one) else [one] for one in entries])
    texts = [_as_text(label, sample) for sample, label in enumerate(entries)]
    number_of, classes = _numbered(texts)
    return Labels(np.array([number_of[text] for text in texts], np.int32), classes)


def _from_numbers(array: NDArray[Any]) -> NDArray[Any]:
    if array.ndim == 1:
        return array
    if array.ndim != 2:
        raise ZooError(f"The labels have the shape {array.shape}. {_WHAT_TO_PASS}")
    if array.shape[1] == 1:
        return array[:, 0]
    if not np.isin(array, (0, 1)).all():
        return _from_sets([[label for label in row if label != -1] for row in array.tolist()]).values
    is_one_hot = (array.sum(axis=1) == 1).all()
    return array.argmax(axis=1) if is_one_hot else array


def _from_sets(entries: Sequence[Collection[Any]]) -> Labels:
    sets = [[_as_text(label, sample) for label in labels] for sample, labels in enumerate(entries)]
    number_of, classes = _numbered(text for texts in sets for text in texts)
    return Labels(flags_of([[number_of[text] for text in texts] for texts in sets]), classes)


def _is_several(entry: Any) -> bool:
    return isinstance(entry, list | tuple | set | frozenset) or (is_array(entry) and len(entry.shape) == 1)


def _as_text(label: Any, sample: int) -> str:
    label = as_array(label).item() if is_array(label) and not len(label.shape) else label
    text = tidy(label) if isinstance(label, str) else ""
    if isinstance(label, Real) and float(label).is_integer():
        text = str(int(float(label)))
    if not text or not can_be_label(text):
        raise ZooError(f"The label of sample {sample} is {label!r}. Correct it, or leave the sample out.")
    return text


def _numbered(texts: Iterable[str]) -> tuple[dict[str, int], tuple[str, ...] | None]:
    """Number the labels as ``pack`` would."""
    counts = Counter(texts)
    if not counts:
        raise ZooError(f"There are no labels. {_WHAT_TO_PASS}")
    numbers, classes = number_labels(counts, None, "the data")
    return dict(zip(counts, numbers, strict=True)), classes.names if classes else None
