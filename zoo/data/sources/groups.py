"""Says what ``group`` means: a column, a pattern on the path, or a list with a value for each image."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.card.class_names import listed
from zoo.data.sources.cells import as_cell
from zoo.data.sources.columns import group_column
from zoo.errors import ZooError

Group = str | tuple[Any, ...] | None


def as_group(given: Any) -> Group:
    """Give a column or a pattern as text, and a value for each image as a tuple."""
    if isinstance(given, re.Pattern):
        return given.pattern
    if isinstance(given, int):
        return str(given)
    if given is None or isinstance(given, str):
        return given or None
    if isinstance(given, Mapping | Set) or not isinstance(given, Iterable):
        raise ZooError(
            f"group takes a column, a pattern or a value for each image, not a {type(given).__name__}."
        )
    return tuple(given)


class GroupColumn:
    """Takes the group of each row of a source. If the source has no such column, ``group`` is a pattern."""

    def __init__(self, origin: str, group: Group) -> None:
        self.origin, self.group = origin, group
        # The source's columns
        self.titles: Sequence[Any] = ()
        # By row: its cell in the column, or else its path where that is not its name
        self.cells: dict[int, Any] = {}

    @property
    def title(self) -> Any:
        """The column that holds the groups, or None."""
        return group_column(self.titles, self.group)

    def note(self, row: int, cell: Any) -> None:
        if self.group:
            self.cells[row] = cell

    def read(self, rows: Sequence[int], path_of: Callable[[int], str | None]) -> NDArray[np.int32] | None:
        """Number the groups of those rows. Without a ``group``, there are none."""
        if isinstance(self.group, tuple):
            self.cells = dict(enumerate(self.group))
            if len(self.group) != len(rows):
                raise ZooError(
                    f"group has {len(self.group):,} values for {len(rows):,} images. Pass one for each."
                )
        if isinstance(self.group, tuple) or self.title is not None:
            names: Iterable[str] = (self._in_cell(row, path_of) for row in rows)
        elif self.group:
            names = self._in_paths(self.group, [self.cells.get(row) or path_of(row) for row in rows])
        else:
            return None
        numbers: dict[str, int] = {}
        groups = np.fromiter((numbers.setdefault(name, len(numbers)) for name in names), np.int32, len(rows))
        if len(numbers) == 1:
            raise ZooError(
                f"All images of {self.origin} are in the one group {next(iter(numbers))!r}, so none can "
                "validate. Name a column or a part of the path that tells the groups apart."
            )
        return groups

    def _in_cell(self, row: int, path_of: Callable[[int], str | None]) -> str:
        cell = as_cell(self.cells.get(row))
        if not cell:
            raise ZooError(
                f"{path_of(row) or f'Image {row}'} in {self.origin} has no group. Give every image one."
            )
        return str(cell)

    def _in_paths(self, pattern: str, paths: list[str | None]) -> list[str]:
        problem = f"The group '{pattern}' is no column of {self.origin}"
        if self.titles:
            problem += f", which has {listed(self.titles, 12)}"
        if not any(paths):
            raise ZooError(f"{problem}. Its images have no paths to match either. Pass one value for each.")
        try:
            regex = re.compile(pattern)
        except re.error as error:
            raise ZooError(f"{problem}. It is no regular expression either: {error}. Correct it.") from error
        names = [_found(regex, path or "") for path in paths]
        unmatched = [path for path, name in zip(paths, names, strict=True) if not name]
        if len(unmatched) == len(paths):
            raise ZooError(f"{problem}. As a pattern it matches no path, such as {paths[0]}. Correct it.")
        if unmatched:
            raise ZooError(
                f"The group's pattern '{pattern}' does not match {len(unmatched):,} of the {len(paths):,} "
                f"paths in {self.origin}: {listed(unmatched, 3)}. Widen it, or rename those files."
            )
        return names


def _found(regex: re.Pattern[str], path: str) -> str:
    """Give the first group in brackets that has matched, or else the whole match."""
    match = regex.search(path.replace("\\", "/"))
    if not match:
        return ""
    return match[0] if match.lastindex is None else next(one for one in match.groups() if one is not None)
