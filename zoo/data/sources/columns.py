"""Finds the images and the labels among the columns of a table, a data frame, Parquet or JSON."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from zoo.card.class_names import listed, tidy
from zoo.data.sources.cells import flag_in
from zoo.data.sources.options import SourceOptions
from zoo.errors import ZooError

log = logging.getLogger(__name__)

SAMPLE_ROWS = 200
# The first is that of `evaluate --csv`, whose "label" is the model's guess.
LABEL_TITLES = (
    *("truelabel", "label", "labels", "class", "classname", "category", "target", "classid"),
    *("predictionstring", "choice"),
)
_MORE_LABEL_TITLES = ("finelabel", "cls", "classes", "tags", "y")
_IMAGE_TITLES = (
    *("image", "img", "images", "pixelvalues", "jpg", "png", "webp", "jpeg"),
    *("path", "imagepath", "filepath", "file", "filename", "fname", "x"),
)


class Columns(NamedTuple):
    """The keys of a row's image, and of its one label or its yes or no for each class."""

    image: Any
    labels: Sequence[Any]
    # All that there are
    titles: Sequence[Any]

    @property
    def classes(self) -> tuple[str, ...] | None:
        return tuple(tidy(str(title)) for title in self.labels) if len(self.labels) > 1 else None

    def label_in(self, row: Mapping[Any, Any]) -> Any:
        if len(self.labels) == 1:
            return row.get(self.labels[0])
        return as_flags(row.get(title) for title in self.labels)


def plain_title(title: object) -> str:
    """Spell a title so that "File Name" and file_name are equal."""
    return re.sub(r"[\W_]", "", str(title).lower())


def label_column(titles: Sequence[Any]) -> Any:
    """Find the column whose title says that it holds the labels, or give None."""
    return _first_titled(titles, (*LABEL_TITLES, *_MORE_LABEL_TITLES))


def image_column(titles: Sequence[Any]) -> Any:
    return _first_titled(titles, _IMAGE_TITLES)


def group_column(titles: Sequence[Any], group: object) -> Any:
    """Find the column that the option ``group`` names, in any case, or give None."""
    if not isinstance(group, str):
        return None
    by_lower = {str(title).lower(): title for title in reversed(titles)}
    return group if group in titles else by_lower.get(group.strip().lower())


def refuse_group_as_label(group: str | None, owner: str) -> NoReturn:
    raise ZooError(
        f"The column {group!r} of {owner} cannot hold both the groups and the labels. "
        "Give each its own column, such as a patient and a diagnosis."
    )


def choose_columns(
    sample: Sequence[Mapping[Any, Any]],
    owner: str,
    options: SourceOptions,
    remedy: str = "Pass --columns IMAGE,LABEL.",
) -> Columns:
    """Choose the columns from the first rows. Of only two, one usual title is enough."""
    titles = list(dict.fromkeys(title for row in sample for title in row))
    group = group_column(titles, options.group)
    if options.columns:
        named = [name.strip() for name in options.columns.split(",")]
        if len(named) < 2 or not set(named) <= set(titles):
            raise ZooError(
                f"--columns takes IMAGE,LABEL, not {options.columns!r}. {owner} has {listed(titles, 12)}."
            )
        if group in named[1:]:
            refuse_group_as_label(options.group, owner)
        return Columns(named[0], named[1:], titles)
    image, label = image_column(titles), label_column([title for title in titles if title != group])
    others = [title for title in titles if title not in (image, label, group)]
    if group not in (None, image) and label is None and not others:
        refuse_group_as_label(options.group, owner)
    if image is None and label is not None and len(others) == 1:
        image = others[0]
    labels = [label]
    if label is None and len(others) == 1:
        labels = others
    elif label is None:
        labels = class_columns({title: [row.get(title) for row in sample] for title in others}, options)
    if image is None or not labels:
        wanted = "images" if image is None else "labels"
        raise ZooError(f"Which column of {owner} holds the {wanted}? It has {listed(titles, 12)}. {remedy}")
    return Columns(image, labels, titles)


def class_columns(samples: Mapping[Any, Sequence[Any]], options: SourceOptions) -> list[Any]:
    """Find the columns that each say yes or no to one class. Unless asked for, there may be no others."""
    titles = [title for title, values in samples.items() if holds_flags(values)]
    others = [title for title in samples if title not in titles]
    if len(titles) < 2 or (others and not options.multi_label):
        return []
    if others:
        log.warning(f"These columns hold more than 0 and 1, so they are no classes: {listed(others, 12)}.")
    return titles


def holds_flags(values: Iterable[Any]) -> bool:
    """Say whether most of a column's cells that are not empty say yes or no."""
    flags = [flag_in(value) for value in values if value is not None and str(value)]
    return flags.count(None) * 2 < max(len(flags), 1)


def as_flags(values: Iterable[Any]) -> list[Any]:
    """Spell each yes or no as a number, and keep anything else."""
    return [value if (flag := flag_in(value)) is None else flag for value in values]


def image_in(cell: Any) -> Any:
    """Take an image out of the pair of bytes and path in which Hugging Face stores it."""
    if isinstance(cell, Mapping) and cell.keys() & {"bytes", "path"}:
        return cell.get("bytes") or cell.get("path")
    return cell


def _first_titled(titles: Sequence[Any], wanted: Sequence[str]) -> Any:
    by_plain = {plain_title(title): title for title in reversed(titles)}
    return next((by_plain[plain] for plain in wanted if plain in by_plain), None)
