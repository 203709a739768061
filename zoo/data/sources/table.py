"""Reads each image's file name and label from a table: a CSV file, an im2rec list, or lines of JSON."""

import json
import logging
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from zoo.card.class_names import listed, tidy
from zoo.data.sources.cells import flag_in, is_number
from zoo.data.sources.columns import (
    SAMPLE_ROWS,
    as_flags,
    choose_columns,
    class_columns,
    group_column,
    holds_flags,
    refuse_group_as_label,
)
from zoo.data.sources.grid import Grid
from zoo.data.sources.labels import ASK_FOR_SEVERAL
from zoo.data.sources.options import SourceOptions
from zoo.errors import ZooError
from zoo.system.spreadsheets import as_typed
from zoo.system.text import open_text

log = logging.getLogger(__name__)

# Takes a row's place, and the reason why it is left out.
Skip = Callable[[str, str], None]


class Row(NamedTuple):
    line: int
    path: str
    label: Any
    key: str = ""
    # Its cell in the column of groups, if there is one
    group: Any = None


class TextTable:
    """With a column for each class, ``classes`` has their titles. A row of im2rec's has a list of labels."""

    def __init__(self, grid: Grid, options: SourceOptions) -> None:
        self.path, self._grid, self._options = grid.path, grid, options
        self.titles = grid.header or [str(number + 1) for number in range(grid.width)]
        group = group_column(self.titles, options.group)
        self._group_column = None if group is None else self.titles.index(group)
        self._is_im2rec = not options.columns and group is None and grid.is_laid_out_for_im2rec()
        # Whether a row's first label is its class, and the others are only stored
        self.keeps_label_arrays = self._is_im2rec and not options.multi_label
        self._path_column, *self._label_columns = self._choose_columns()
        if self._group_column in self._label_columns:
            refuse_group_as_label(options.group, str(self.path))
        self._has_flags = len(self._label_columns) > 1 and self._are_flags(self._label_columns)
        self.classes = None
        if self._has_flags and grid.header:
            self.classes = tuple(tidy(grid.header[column]) for column in self._label_columns)
        elif len(self._label_columns) > 1 and not (self._has_flags or options.multi_label):
            raise ZooError(f"--columns takes PATH,LABEL, not {options.columns!r}. {ASK_FOR_SEVERAL}")

    def rows(self, skip: Skip) -> Iterator[Row]:
        width = self._grid.width
        # Commas that were typed without quotes make further cells.
        may_be_longer = self._options.multi_label and not self.classes and width - 1 in self._label_columns
        for line, cells in self._grid.data_rows():
            path = as_typed(_cell_at(cells, self._path_column))
            if self._is_im2rec and len(cells) >= 3:
                yield Row(line, cells[-1], [*map(self._text, cells[1:-1])], cells[0])
            elif self._is_im2rec or (len(cells) > width and not may_be_longer):
                skip(f"{self.path}, line {line}", f"it has {len(cells)} columns, not {width}")
            elif not path:
                skip(f"{self.path}, line {line}", f"it lacks a file name: {listed(cells)}")
            else:
                yield Row(line, path, self._label(cells), group=self._group(cells))

    def _group(self, cells: list[str]) -> str | None:
        return None if self._group_column is None else _cell_at(cells, self._group_column)

    def _label(self, cells: list[str]) -> Any:
        own = [_cell_at(cells, column) for column in self._label_columns] + cells[self._grid.width :]
        if self._has_flags:
            return as_flags(own)
        return (self._options.label_separator or ",").join(map(self._text, filter(None, own)))

    def _text(self, cell: str) -> str:
        may_have_decimal_comma = self._grid.delimiter != "," and not self._options.multi_label
        if may_have_decimal_comma and "," in cell and is_number(cell):
            return cell.replace(",", ".")
        return as_typed(cell)

    def _choose_columns(self) -> list[int]:
        grid, options = self._grid, self._options
        if options.columns:
            return grid.named_columns(options.columns)
        others = [column for column in grid.other_columns() if column != self._group_column]
        titled = grid.titled_column(others)
        if self._is_im2rec or len(others) < 2:
            return [grid.path_column, *(others[-1:] or [grid.path_column + 1])]
        if titled is not None:
            may_be_labels = len(others) > 2 and all(all(map(is_number, self._sample(n))) for n in others)
            say = log.warning if may_be_labels else log.info
            say(f"The labels are read from the column {grid.header[titled]!r} alone; --columns chooses.")
            return [grid.path_column, titled]
        if not grid.header and (options.multi_label or self._are_flags(others)):
            return [grid.path_column, *others]
        titles = [grid.header[column] for column in others if grid.header]
        if len(set(titles)) < len(titles):
            raise ZooError(f"Two columns of {self.path} have one title: {listed(titles, 12)}. Rename one.")
        flagged = class_columns(dict(zip(titles, map(self._sample, others), strict=False)), options)
        if not flagged:
            raise ZooError(
                f"Which column of {self.path} holds the labels? It starts with "
                f"{listed(grid.header or grid.sample[0][1], 12)}. Pass --columns PATH,LABEL, as titles or "
                f"as numbers from 1. {ASK_FOR_SEVERAL}"
            )
        return [grid.path_column, *map(grid.header.index, flagged)]

    def _are_flags(self, columns: list[int]) -> bool:
        """Say whether each column is one class. Without titles, they could also list an image's classes."""
        if self._grid.header:
            return all(holds_flags(self._sample(column)) for column in columns)
        return all(flag_in(cell) is not None for column in columns for cell in self._sample(column))

    def _sample(self, column: int) -> list[str]:
        return [_cell_at(cells, column) for _, cells in self._grid.sample]


class JsonTable:
    """Each line is an object, as in Hugging Face's ``metadata.jsonl``."""

    keeps_label_arrays = False

    def __init__(self, path: Path, options: SourceOptions) -> None:
        self.path, self._encoding = path, options.encoding
        sample = [row for _, row in islice(json_rows(path, options.encoding), SAMPLE_ROWS)]
        if not sample:
            raise ZooError(f"{path} is empty. Write a line for each image, with its file_name and label.")
        self._columns = choose_columns(sample, str(path), options)
        self.classes, self.titles = self._columns.classes, self._columns.titles
        self._group = group_column(self.titles, options.group)

    def rows(self, skip: Skip) -> Iterator[Row]:
        for line, row in json_rows(self.path, self._encoding):
            if isinstance(row.get(self._columns.image), str):
                yield Row(
                    line, row[self._columns.image], self._columns.label_in(row), group=row.get(self._group)
                )
            else:
                skip(f"{self.path}, line {line}", "it lacks a file name")


Table = TextTable | JsonTable


def open_table(path: Path, options: SourceOptions, names_file: Callable[[str], bool]) -> Table:
    """Open a table. ``names_file`` tells whether a cell without an image's ending names one all the same."""
    if path.suffix.lower() == ".jsonl":
        return JsonTable(path, options)
    return TextTable(Grid(path, options.columns, options.encoding, names_file), options)


def json_rows(path: Path, encoding: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    with open_text(path, encoding) as file:
        for line, text in enumerate(file, 1):
            try:
                row = json.loads(text) if text.strip() else {}
            except ValueError:
                row = None
            if not isinstance(row, dict):
                raise ZooError(f"{path}, line {line} is no JSON object. Correct it.")
            if row:
                yield line, row


def _cell_at(cells: list[str], place: int) -> str:
    """Give a cell of a row, which has lost the empty ones at its end."""
    return cells[place] if place < len(cells) else ""
