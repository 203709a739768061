"""Reads a table that gives each image any number of classes: in one cell, or as a column for each."""

import logging
from collections.abc import Iterator

from zoo.card.class_names import listed, tidy
from zoo.data.sources.columns import names_in
from zoo.data.sources.grid import Grid, is_number
from zoo.data.sources.table import Row, Skip, cell_at
from zoo.errors import ZooError
from zoo.system.spreadsheets import as_typed

log = logging.getLogger(__name__)

_WORDS = {"true": 1, "yes": 1, "x": 1, "false": 0, "no": 0, "": 0}


class MultiLabelTable:
    """With a column for each class, ``classes`` has their titles, or else their places from 0."""

    def __init__(self, grid: Grid, columns: str | None, separator: str) -> None:
        self.path, self._grid, self._separator = grid.path, grid, separator
        self._is_im2rec = not columns and grid.is_laid_out_for_im2rec()
        self._path_column, *self._label_columns = self._choose_columns(columns)
        values = {_flag(cell_at(cells, n)) for _, cells in grid.sample for n in self._label_columns}
        # CelebA writes -1 for no. Beside 0, it means "uncertain" or fills up a list of class numbers.
        self._no = -1 if values == {-1, 1} and grid.header else 0
        has_flags = self._has_mostly_flags() if grid.header else values <= {0, 1}
        self.classes = self._titles() if has_flags and len(self._label_columns) > 1 else None

    def rows(self, skip: Skip) -> Iterator[Row]:
        for line, cells in self._grid.data_rows():
            path = cells[-1] if self._is_im2rec else cell_at(cells, self._path_column)
            problem = self._problem(cells) if path else f"it lacks a file name: {listed(cells)}"
            if problem:
                skip(f"{self.path}, line {line}", problem)
            else:
                yield Row(line, path, self._flagged(cells) if self.classes else self._listed(cells))

    def _choose_columns(self, wanted: str | None) -> list[int]:
        grid = self._grid
        if wanted:
            return grid.named_columns(wanted, several_labels=True)
        others, titled = grid.other_columns(), grid.titled_column()
        if self._is_im2rec:
            return [grid.path_column, *others[1:]]
        if titled is not None:
            return [grid.path_column, titled]
        if len(others) == 1 or not grid.header:
            return [grid.path_column, *(others or [grid.path_column + 1])]
        flags = [n for n in others if self._share_of_flags(n) > 0.5]
        if len(flags) < 2:
            raise ZooError(
                f"Which columns of {self.path} hold the labels? It starts with {listed(grid.header, 12)}. "
                "Pass --columns PATH,LABEL,..., as titles or as numbers from 1."
            )
        if len(flags) < len(others):
            unused = [grid.header[n] for n in others if n not in flags]
            log.warning(
                f"These columns hold more than 0 and 1, so they are no classes: {listed(unused, 12)}."
            )
        return [grid.path_column, *flags]

    def _share_of_flags(self, column: int) -> float:
        """Say what share of a column's cells that are not empty say yes or no."""
        flags = [_flag(cell_at(cells, column)) for _, cells in self._grid.sample if cell_at(cells, column)]
        return sum(flag is not None for flag in flags) / len(flags) if flags else 1

    def _has_mostly_flags(self) -> bool:
        return all(self._share_of_flags(column) > 0.5 for column in self._label_columns)

    def _titles(self) -> tuple[str, ...]:
        header, columns = self._grid.header, self._label_columns
        titles = [tidy(header[n]) for n in columns] if header else list(map(str, range(len(columns))))
        if len(set(titles)) < len(titles):
            raise ZooError(f"Two columns of {self.path} have one title: {listed(titles, 12)}. Rename one.")
        return tuple(titles)

    def _problem(self, cells: list[str]) -> str | None:
        may_be_longer = not self.classes and (self._is_im2rec or self._ends_in_labels())
        is_too_short = self._is_im2rec and self.classes and len(cells) < self._grid.width
        if is_too_short or (len(cells) > self._grid.width and not may_be_longer):
            return f"it has {len(cells)} columns, not {self._grid.width}"
        for name, column in zip(self.classes or (), self._label_columns, strict=False):
            if _flag(cell_at(cells, column)) not in (0, 1, self._no):
                return f"its cell for {name} is {cells[column]!r}, not 0 or 1"
        return None

    def _flagged(self, cells: list[str]) -> list[str]:
        pairs = zip(self.classes or (), self._label_columns, strict=True)
        return [name for name, column in pairs if _flag(cell_at(cells, column)) == 1]

    def _listed(self, cells: list[str]) -> list[str]:
        if self._is_im2rec:
            own = [cell for cell in cells[1:-1] if _flag(cell) != -1]
        else:
            own = [cell_at(cells, column) for column in self._label_columns]
            if self._ends_in_labels():  # Commas that were typed without quotes make further cells.
                own += cells[self._label_columns[-1] + 1 :]
        return [name for cell in own for name in names_in(as_typed(cell), self._separator)]

    def _ends_in_labels(self) -> bool:
        return self._label_columns[-1] >= self._grid.width - 1


def _flag(cell: str) -> int | None:
    """Read 1, 0 or -1 in any spelling. Anything else gives None."""
    value = float(cell.replace(",", ".")) if is_number(cell) else _WORDS.get(cell.lower())
    return int(value) if value is not None and value in (-1, 0, 1) else None
