"""Reads each image's file name and label from a table."""

import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

from zoo.card.class_names import listed, tidy
from zoo.data.sources.grid import Grid, is_number
from zoo.errors import ZooError
from zoo.system.spreadsheets import as_typed

log = logging.getLogger(__name__)

# Takes a row's place, and the reason why it is left out.
Skip = Callable[[str, str], None]


class Row(NamedTuple):
    line: int
    path: str
    labels: list[str]
    key: str = ""


class Table:
    """A table with one class for each image. Only an im2rec list may have further labels."""

    def __init__(self, grid: Grid, columns: str | None) -> None:
        self.path, self._grid = grid.path, grid
        self.is_im2rec = not columns and grid.is_laid_out_for_im2rec()
        if columns:
            self._path_column, self._label_column = grid.named_columns(columns)
        elif not self.is_im2rec:
            self._path_column, self._label_column = grid.path_column, _label_column(grid)

    def rows(self, skip: Skip) -> Iterator[Row]:
        for line, cells in self._grid.data_rows():
            if self.is_im2rec and len(cells) >= 3:
                yield Row(line, cells[-1], [*map(self._label, cells[1:-1])], cells[0])
                continue
            if self.is_im2rec or len(cells) > self._grid.width:
                skip(f"{self.path}, line {line}", f"it has {len(cells)} columns, not {self._grid.width}")
                continue
            path, label = (
                as_typed(cell_at(cells, place)) for place in (self._path_column, self._label_column)
            )
            if path and label:
                yield Row(line, path, [self._label(label)])
            else:
                skip(f"{self.path}, line {line}", f"it lacks a file name or a label: {listed(cells)}")

    def _label(self, cell: str) -> str:
        if cell.isalnum() and cell.isascii():
            return cell
        has_decimal_comma = "," in cell and self._grid.delimiter != "," and is_number(cell)
        return cell.replace(",", ".") if has_decimal_comma else tidy(cell)


def cell_at(cells: list[str], place: int) -> str:
    """Give a cell of a row, which has lost the empty ones at its end."""
    return cells[place] if place < len(cells) else ""


def _label_column(grid: Grid) -> int:
    others, titled = grid.other_columns(), grid.titled_column()
    if titled is None and len(others) != 1:
        raise ZooError(
            f"Which column of {grid.path} holds the labels? It starts with "
            f"{listed(grid.header or grid.sample[0][1], 12)}. "
            "Pass --columns PATH,LABEL, as titles or as numbers from 1; or --multi-label, if each is a class."
        )
    if titled is None:
        return others[0]
    if len(others) > 1:
        are_numbers = all(
            is_number(cell) for _, cells in grid.sample for n, cell in enumerate(cells) if n in others
        )
        say = log.warning if are_numbers and len(others) > 2 else log.info  # The rest may be labels too.
        say(f"The labels are read from the column {grid.header[titled]!r} alone; `pack --columns` chooses.")
    return titled
