"""Lists the images that a table names."""

import logging
import os
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zoo.card.class_names import are_just_numbers
from zoo.data.records.options import Options, PackReport
from zoo.data.samples import LABEL_LIMIT, ONLY_THE_FIRST_LABEL
from zoo.data.sources.class_numbers import ClassList, check_highest, whole_number
from zoo.data.sources.collector import Collector
from zoo.data.sources.grid import SAMPLE_ROWS, Grid, is_number
from zoo.data.sources.listing import Found, Item, Listing, all_of
from zoo.data.sources.multi_label_table import MultiLabelTable
from zoo.data.sources.table import Row, Table
from zoo.data.sources.walk import IMAGE_ENDINGS
from zoo.errors import ZooError
from zoo.system.progress import with_progress
from zoo.system.storage import user_path

log = logging.getLogger(__name__)

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_ENDINGS_TO_TRY = (".jpg", ".png", ".jpeg", ".JPEG", ".JPG", ".PNG", ".tif")
_AnyTable = Table | MultiLabelTable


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


def list_table(
    source: Path, listing: Listing, given: ClassList | None, options: Options, report: PackReport
) -> Found:
    roots = _possible_roots(source, options)
    grid = Grid(
        source,
        options.columns,
        options.encoding,
        lambda cell: any(_is_file(_Locator(root)(cell)) for root in roots),
    )
    if options.multi_label:
        table = MultiLabelTable(grid, options.columns, options.label_separator or ",")
        return _list_multi_label(table, _best_locator(table, roots), listing, given, report)
    single = Table(grid, options.columns)
    locate = _best_locator(single, roots)
    if single.is_im2rec:
        return _list_im2rec(single, locate, listing, given, report)
    return _collected(single, locate, Collector(listing, given, str(source), report), report)


def _list_multi_label(
    table: MultiLabelTable, locate: _Locator, listing: Listing, given: ClassList | None, report: PackReport
) -> Found:
    has_titles = table.classes and not are_just_numbers(table.classes)
    if has_titles and given:
        given.numbers(table.classes or ())  # It refuses a column that is no class.
    own = ClassList(table.classes, str(table.path)) if table.classes else None
    collector = Collector(listing, given or own, str(table.path), report)
    collector.is_multi_label = True
    found = _collected(table, locate, collector, report)
    if not table.classes and all(len(labels) < 2 for labels in found.label_sets or ()):
        log.warning(
            f"No image of {table.path} has more than one class. If something other than a comma stands "
            "between the classes in a cell, name it with --label-separator."
        )
    return found


def _collected(table: _AnyTable, locate: _Locator, collector: Collector, report: PackReport) -> Found:
    for row in _with_progress(table, report):
        collector.add(Item(row.path, locate(row.path)), row.labels, f"{table.path}, line {row.line}")
    return collector.found()


def _list_im2rec(
    table: Table, locate: _Locator, listing: Listing, given: ClassList | None, report: PackReport
) -> Found:
    keys = array("q")
    # For each number of labels, how many rows have it, and the line of the first
    rows_with, first_with = Counter[int](), dict[int, int]()
    for row in _with_progress(table, report):
        label, key = whole_number(row.labels[0]), whole_number(row.key)
        if label is None or label >= LABEL_LIMIT or not all(map(_fits_float32, row.labels[1:])):
            _skip_label(table, row, report)
            continue
        listing.add(
            Item(row.path, locate(row.path), key=key, more_labels=tuple(map(float, row.labels[1:]))), label
        )
        keys.append(-1 if key is None else key)
        rows_with[len(row.labels)] += 1
        first_with.setdefault(len(row.labels), row.line)
    _require_rows(table.path, listing)
    usual, *others = (count for count, _ in rows_with.most_common())
    if others:
        raise ZooError(
            f"The rows of {table.path} have from {min(rows_with)} to {max(rows_with)} labels, which MXNet "
            f"cannot read as one set: line {first_with[others[0]]} has {others[0]}, and most have {usual}. "
            "Give each row the same number."
        )
    if usual > 1:
        log.warning(
            f"Each row of {table.path} has {usual} labels. {ONLY_THE_FIRST_LABEL} "
            "If all are classes, pass --multi-label."
        )
    rising = np.frombuffer(keys, np.int64)
    rising.sort()
    if not (are_usable := bool(rising[0] >= 0 and (rising[1:] != rising[:-1]).all())):
        log.warning(
            f"The keys in {table.path} are not all different whole numbers, so the records get new ones."
        )
    check_highest(int(listing.finish().max()), given)
    return Found(listing.finish(), given and given.names, all_of(listing), has_own_keys=are_usable)


def _with_progress(table: _AnyTable, report: PackReport) -> Iterator[Row]:
    return with_progress(table.rows(report.skip), f"Reading {table.path.name}", "rows")


def _possible_roots(source: Path, options: Options) -> list[str]:
    if options.root:
        return [str(user_path(options.root))]
    return [str(root) for root in (source.parent, Path(), source.with_suffix(""), source.parent / "images")]


def _best_locator(table: _AnyTable, roots: list[str]) -> _Locator:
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
            f"None of the first {len(cells)} files in {table.path} exists, such as {best(cells[0])}. "
            "Pass --root FOLDER, the folder that its paths start from."
        )
    if best != _Locator(roots[0]):
        log.info(f"{cells[0]} is read as {best(cells[0])}, and the other paths alike.")
    return best


def _require_rows(source: Path, listing: Listing) -> None:
    if not len(listing):
        raise ZooError(f"No row of {source} can be used. Give each a file name, and a class name or number.")


def _skip_label(table: Table, row: Row, report: PackReport) -> None:
    report.skip(f"{table.path}, line {row.line}", f"the label {' '.join(row.labels)!r} is no class number")


def _fits_float32(text: str) -> bool:
    return is_number(text) and "," not in text and abs(float(text)) < 3e38


def _is_file(path: str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - Path.is_file raises for a name that is too long.
