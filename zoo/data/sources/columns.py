"""Finds the images and the labels among the columns of a data frame, a Parquet file or a data set."""

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from zoo.card.class_names import listed, tidy
from zoo.errors import ZooError

# The first is that of `evaluate --csv`, whose "label" is the model's guess.
LABEL_TITLES = (
    "truelabel",
    "label",
    "labels",
    "class",
    "classname",
    "category",
    "target",
    "classid",
    "predictionstring",
)
_MORE_LABEL_TITLES = ("finelabel", "cls", "classes", "tags", "y")
_IMAGE_TITLES = (
    *("image", "img", "images", "pixelvalues", "jpg", "png", "webp", "jpeg"),
    *("path", "imagepath", "filepath", "file", "filename", "fname", "x"),
)


def plain_title(title: object) -> str:
    """Spell a title so that "File Name" and file_name are equal."""
    return re.sub(r"[\W_]", "", str(title).lower())


def label_column(titles: Sequence[Any]) -> Any:
    """Find the column whose title says that it holds the labels, or give None."""
    return _first_titled(titles, (*LABEL_TITLES, *_MORE_LABEL_TITLES))


def image_column(titles: Sequence[Any]) -> Any:
    return _first_titled(titles, _IMAGE_TITLES)


def image_and_label_columns(titles: Sequence[Any], owner: str, remedy: str) -> tuple[Any, Any]:
    """Choose the two columns by their titles. Of only two, one title is enough."""
    image, label = image_column(titles), label_column(titles)
    others = [title for title in titles if title not in (image, label)]
    if len(others) == 1 and (image is None) != (label is None):
        return (others[0], label) if image is None else (image, others[0])
    if image is None or label is None:
        wanted = "images" if image is None else "labels"
        raise ZooError(f"Which column of {owner} holds the {wanted}? It has {listed(titles, 12)}. {remedy}")
    return image, label


def image_in(cell: Any) -> Any:
    """Take an image out of the pair of bytes and path in which Hugging Face stores it."""
    if isinstance(cell, Mapping) and cell.keys() & {"bytes", "path"}:
        return cell.get("bytes") or cell.get("path")
    return cell


def names_in(cell: str, separator: str = ",") -> list[str]:
    """Split a cell, which may be a list as pandas saves one."""
    if cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, SyntaxError):
            return [tidy(str(name)) for name in ast.literal_eval(cell)]
    return list(filter(None, map(tidy, cell.split(separator))))


def _first_titled(titles: Sequence[Any], wanted: Sequence[str]) -> Any:
    by_plain = {plain_title(title): title for title in reversed(titles)}
    return next((by_plain[plain] for plain in wanted if plain in by_plain), None)
