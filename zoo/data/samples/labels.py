"""Reads the labels that a script passes: beside its images, or in a data frame of pandas or Polars."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.card.pixels import as_array, is_array
from zoo.data.sources.columns import SAMPLE_ROWS, choose_columns, image_in
from zoo.data.sources.groups import GroupColumn
from zoo.data.sources.labels import UNUSED, LabelColumn
from zoo.errors import ZooError

_WHAT_TO_PASS = (
    "Pass one class number or name for each image; for several classes, a list or a row of 0 and 1."
)
_HOW_TO_TITLE = 'Title them "image" and "label", or pass the pair (frame[IMAGES], frame[LABELS]).'


class Labels(NamedTuple):
    """As a ``Dataset`` takes them."""

    values: NDArray[Any]
    classes: tuple[str, ...] | None = None


def read_labels(given: Any, column: LabelColumn) -> Labels:
    """Read one label for each image, in the way of that empty column."""
    if isinstance(given, str | Mapping) or not (isinstance(given, Iterable) or is_array(given)):
        raise ZooError(f"The labels are a {type(given).__name__}. {_WHAT_TO_PASS}")
    with suppress(ValueError):  # Lists of unequal length make no array.
        array = as_array(given)
        if array.dtype.kind in "biuf":
            if array.ndim not in (1, 2):
                raise ZooError(f"The labels have the shape {array.shape}. {_WHAT_TO_PASS}")
            if array.size == len(array):
                return Labels(array.ravel(), column.titles)
            given = array
        elif is_frame(given):
            given = array
    for value in given:
        column.add(value)
    return _checked(column)[0]


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "dtypes")


def read_frame(frame: Any, column: LabelColumn, groups: GroupColumn) -> tuple[list[Any], Labels]:
    """Give a data frame's images and their labels, and note their groups, without importing its library."""
    sample = _rows_of(frame.head(SAMPLE_ROWS), list(frame.columns))
    columns = choose_columns(list(sample), "the data frame", column.options, _HOW_TO_TITLE)
    column.name_columns(columns.classes)
    images = list(map(image_in, frame[columns.image].to_list()))
    for image, row in zip(images, _rows_of(frame, columns.labels), strict=True):
        column.add(columns.label_in(row), image if isinstance(image, str) else None)
    labels, rows = _checked(column)
    groups.titles = columns.titles
    if groups.title is not None:
        cells = frame[groups.title].to_list()
        groups.cells = {index: cells[row] for index, row in enumerate(rows)}
    return [images[row] for row in rows], labels


def _rows_of(frame: Any, titles: Sequence[Any]) -> Iterable[dict[Any, Any]]:
    for values in zip(*(frame[title].to_list() for title in titles), strict=True):
        yield dict(zip(titles, values, strict=True))


def _checked(column: LabelColumn) -> tuple[Labels, NDArray[np.int64]]:
    """Read a column in which every label must be usable. It also gives the rows that are not merged."""
    labels = column.read()
    for row, problem in column.problems.items():
        raise ZooError(f"Sample {row} cannot be used: {problem}. Correct it, or leave the sample out.")
    rows = np.flatnonzero(labels.numbers != UNUSED)
    return Labels(labels.of_rows(rows), labels.classes), rows
