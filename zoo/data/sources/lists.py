"""Lists the images that a table names."""

import logging
import os
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zoo.data.sources.cells import is_number, whole_number
from zoo.data.sources.class_numbers import LABEL_LIMIT, check_highest
from zoo.data.sources.columns import SAMPLE_ROWS
from zoo.data.sources.label_arrays import DETECTION_LABELS, ONLY_THE_FIRST_LABEL, are_detection_labels
from zoo.data.sources.labels import NumberedLabels
from zoo.data.sources.layout import role_of
from zoo.data.sources.listing import Found, Item, Listing
from zoo.data.sources.table import Row, Table, open_table
from zoo.data.sources.walk import IMAGE_ENDINGS, subfolders
from zoo.errors import ZooError
from zoo.system.progress import with_progress

log = logging.getLogger(__name__)

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_ENDINGS_TO_TRY = (".jpg", ".png", ".jpeg", ".JPEG", ".JPG", ".PNG", ".tif")


class _Locator(NamedTuple):
    """``dropped`` folders at the start of an absolute path are those of the machine that wrote the list."""

    root: str
    dropped: int = 0

    def __call__(self, cell: str) -> str:
        path = cell.replace("\\", "/")
        if self.dropped and _ABSOLUTE.match(path):
            path = path.split("/", self.dropped)[-1]
        path = path if path.startswith("/") else f"{self.root}/{path}"
        if path.lower().endswith(IMAGE_ENDINGS):
            return path
        return next((path + ending for ending in _ENDINGS_TO_TRY if _is_file(path + ending)), path)


def list_table(source: Path, listing: Listing, root: Path | None = None) -> Found:
    """List a table's images. Their paths start from ``root``, or else from where most are found."""
    roots = [root] if root else [source.parent, Path(), source.with_suffix(""), source.parent / "images"]
    remedy = "Pass --root FOLDER, the folder that its paths start from."
    table, locate = _opened(source, [*map(str, roots)], listing, remedy)
    if table.keeps_label_arrays:
        return _list_im2rec(table, locate, listing)
    listing.labels.name_columns(table.classes)
    for row in _rows(table, listing):
        listing.groups.note(len(listing), row.group)
        listing.add_labelled(Item(row.path, locate(row.path), line=f"{source}, line {row.line}"), row.label)
    return listing.numbered()


def list_metadata(folder: Path, sources: Sequence[Path], listing: Listing) -> Found:
    """List a folder's images by the tables in it. The subfolder that each lies in decides on its set."""
    log.info(f"The labels are read from {' and '.join(map(str, sources))}.")
    remedy = "Pass it with --labels, or rename it if the subfolders are the classes."
    tables = [_opened(source, [str(source.parent)], listing, remedy) for source in sources]
    classes = tuple(dict.fromkeys(name for table, _ in tables for name in table.classes or ()))
    listing.labels.name_columns(classes)
    roles = set(map(role_of, subfolders(folder)))
    has_sets = "train" in roles and bool(roles & {"val", "test"})
    for table, locate in tables:
        for row in _rows(table, listing):
            path = locate(row.path)
            name = os.path.relpath(path, folder)
            role = role_of(name.partition("/")[0]) if has_sets else None
            if role != "test":
                item = Item(name, path, line=f"{table.path}, line {row.line}")
                listing.groups.note(len(listing), row.group)
                listing.add_labelled(item, _for_all(classes, table, row.label), int(role == "val"))
    return listing.numbered()._replace(is_sorted=True)


def _for_all(classes: tuple[str, ...], table: Table, label: Any) -> Any:
    """Widen a row of a table that has columns for only some of the classes."""
    if not table.classes or table.classes == classes:
        return label
    flags = dict(zip(table.classes, label, strict=True))
    return [flags.get(name, 0) for name in classes]


def _opened(source: Path, roots: list[str], listing: Listing, remedy: str) -> tuple[Table, _Locator]:
    def names_file(cell: str) -> bool:
        return any(_is_file(_Locator(root)(cell)) for root in roots)

    table = open_table(source, listing.options, names_file)
    listing.groups.titles = table.titles
    return table, _best_locator(table, roots, remedy)


def _list_im2rec(table: Table, locate: _Locator, listing: Listing) -> Found:
    """List the rows with their own keys, and with all their labels, of which the first is the class."""
    keys, numbers = array("q"), array("i")
    # For each number of labels, how many rows have it, and the line of the first
    rows_with, first_with = Counter[int](), dict[int, int]()
    for row in _rows(table, listing):
        number, key = whole_number(row.label[0]), whole_number(row.key)
        if number is None or number >= LABEL_LIMIT or not all(map(_fits_float32, row.label[1:])):
            problem = f"the label {' '.join(row.label)!r} is no class number"
            listing.skip(f"{table.path}, line {row.line}", problem)
            continue
        listing.add(Item(row.path, locate(row.path), key=key, more_labels=tuple(map(float, row.label[1:]))))
        numbers.append(number)
        keys.append(-1 if key is None else key)
        rows_with[len(row.label)] += 1
        first_with.setdefault(len(row.label), row.line)
    if not numbers:
        raise ZooError(f"No row of {table.path} can be used. Give each a key, a class number and a path.")
    listing.finish()
    if are_detection_labels((number, *listing[row].more_labels) for row, number in enumerate(numbers)):
        raise ZooError(f"{table.path} {DETECTION_LABELS}")
    usual, *others = (count for count, _ in rows_with.most_common())
    if others:
        raise ZooError(
            f"The rows of {table.path} have from {min(rows_with)} to {max(rows_with)} labels, which MXNet "
            f"cannot read as one set: line {first_with[others[0]]} has {others[0]}, and most have {usual}. "
            "Give each row the same number."
        )
    if usual > 1:
        log.warning(f"Each row of {table.path} has {usual} labels. {ONLY_THE_FIRST_LABEL}")
    rising = np.sort(keys)
    are_usable = bool(rising[0] >= 0 and (rising[1:] != rising[:-1]).all())
    if not are_usable:
        log.warning(f"The keys in {table.path} are not all different whole numbers, so they are replaced.")
    given = listing.labels.given
    check_highest(max(numbers), given)
    labels = NumberedLabels(np.frombuffer(numbers, np.int32), given.names if given else None)
    return Found(labels, [np.arange(len(numbers), dtype=np.int32)], has_own_keys=are_usable)


def _rows(table: Table, listing: Listing) -> Iterator[Row]:
    return with_progress(table.rows(listing.skip), f"Reading {table.path.name}", "rows")


def _best_locator(table: Table, roots: list[str], remedy: str) -> _Locator:
    cells = [row.path for row in islice(table.rows(lambda *_: None), SAMPLE_ROWS)]
    depth = max(
        (path.count("/") for cell in cells if _ABSOLUTE.match(path := cell.replace("\\", "/"))), default=0
    )
    found = {
        locator: sum(_is_file(locator(cell)) for cell in cells)
        for locator in (_Locator(root, dropped) for dropped in range(depth + 1) for root in roots)
    }
    best = max(found, key=found.__getitem__)
    if cells and not found[best]:
        raise ZooError(
            f"None of the first {len(cells)} files in {table.path} exists, such as {best(cells[0])}. {remedy}"
        )
    if best != _Locator(roots[0]):
        log.info(f"{cells[0]} is read as {best(cells[0])}, and the other paths alike.")
    return best


def _fits_float32(text: str) -> bool:
    return is_number(text) and "," not in text and abs(float(text)) < 3e38


def _is_file(path: str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - Path.is_file raises for a name that is too long.
