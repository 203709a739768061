"""Reads the cells of a table that names image files: an im2rec list, or a CSV as any spreadsheet saves it."""

import csv
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from zoo.card.class_names import listed
from zoo.data.sources.cells import is_number
from zoo.data.sources.columns import LABEL_TITLES, SAMPLE_ROWS, image_column, plain_title
from zoo.data.sources.walk import IMAGE_ENDINGS
from zoo.errors import ZooError
from zoo.system.storage import reading
from zoo.system.text import open_text

log = logging.getLogger(__name__)

_HEADING_ROWS = 3
# Where spaces divide the cells and a file name has no ending, it is the first word, or all but the last.
_FIRST_SPACE, _LAST_SPACE = "first space", "last space"
_DELIMITERS = ("\t", ";", ",", "|", _FIRST_SPACE, _LAST_SPACE)
_PATH_FIRST = re.compile(rf"(.*(?:{'|'.join(map(re.escape, IMAGE_ENDINGS))}))\s+(.+)", re.IGNORECASE)
_NOT_TEXT = {
    b"PK\3\4": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "compressed",
    b"\x0a\x23\xd7\xce": "packed already",
}

Cells = tuple[int, list[str]]  # With the number of their line


class Grid:
    """A file's cells, its header, and which column names the images.

    ``names_file`` tells whether a cell without an image's ending is the name of one all the same.
    ``columns`` is the option of that name.
    """

    def __init__(
        self, path: Path, columns: str | None, encoding: str | None, names_file: Callable[[str], bool]
    ) -> None:
        _require_text(path)
        self.path, self._encoding, self._names_file = path, encoding, names_file
        with open_text(path, encoding) as file:
            lines = list(islice((line for line in file if line.strip()), SAMPLE_ROWS))
        self.delimiter, self.path_column, is_path = self._find_paths(lines, must_be_sure=not columns)
        top = list(islice(self._cells(), SAMPLE_ROWS))
        first = _first_data_row(top, self.path_column, is_path)
        above, self.sample = top[:first], top[first:]
        widths = Counter(len(cells) for _, cells in self.sample if len(cells) > self.path_column)
        usual_width = max(widths, key=widths.__getitem__, default=0)
        headings = [self._titles_in(cells, usual_width) for _, cells in above]
        # A row of units may follow the header, which is then known by the title of its file names.
        titled = [titles for titles in headings if image_column(titles[self.path_column :][:1])]
        self.header = (titled or headings or [[]])[-1]
        self.width = max(usual_width, len(self.header))
        for line, cells in above:
            log.info(f"{path}, line {line} is taken for a heading: {listed(cells)}")

    def data_rows(self) -> Iterator[Cells]:
        return (row for row in self._cells() if row[0] >= self.sample[0][0])

    def other_columns(self) -> list[int]:
        """List the columns but for the paths, and the one without a title that pandas adds."""
        header = self.header
        return [n for n in range(self.width) if n != self.path_column and (not header or header[n])]

    def titled_column(self, among: list[int]) -> int | None:
        """Find the column whose title says that it holds the labels."""
        titles = [plain_title(title) if n in among else "" for n, title in enumerate(self.header)]
        return next((titles.index(title) for title in LABEL_TITLES if title in titles), None)

    def is_laid_out_for_im2rec(self) -> bool:
        """Say whether each row has a key first, then any number of labels, and the path last."""
        if self.path_column != self.width - 1 or self.width < 3:
            return False
        numbered = sum(all(map(is_number, cells[:-1])) for _, cells in self.sample)
        return self.path.suffix == ".lst" or (not self.header and numbered > len(self.sample) / 2)

    def named_columns(self, wanted: str) -> list[int]:
        known = {str(n + 1): n for n in range(self.width)}
        known |= {title.lower(): n for n, title in enumerate(self.header)}
        names = [name.strip().lower() for name in wanted.split(",")]
        if len(names) < 2 or not set(names) <= set(known):
            raise ZooError(
                f"--columns takes PATH,LABEL, not {wanted!r}. The columns of {self.path} are "
                f"{listed(self.header or range(1, self.width + 1), 12)}."
            )
        return [known[name] for name in names]

    def _titles_in(self, heading: list[str], width: int) -> list[str]:
        """Give the titles in the last heading, or none if it has too few to be the header."""
        if self.delimiter in (_FIRST_SPACE, _LAST_SPACE) and width > 2:
            heading = " ".join(heading).split()
        # CelebA and R give the file names no title.
        has_numbers = width > 2 and all(map(is_number, self.sample[0][1][1:]))
        if len(heading) == width - 1 and has_numbers:
            return ["file", *heading]
        return heading if len(heading) >= width else []

    def _cells(self) -> Iterator[Cells]:
        line = 0
        try:
            with open_text(self.path, self._encoding) as file:
                for line, cells in _split(file, self.delimiter, strict=True):
                    yield line, cells
        except csv.Error as error:
            raise ZooError(
                f"{self.path}, after line {line}: a quote is not closed properly ({error}). Correct it."
            ) from error

    def _find_paths(self, lines: list[str], must_be_sure: bool) -> tuple[str, int, Callable[[str], bool]]:
        """Find the delimiter and the column that give the most different file names."""
        columns = _possible_columns(lines)
        for is_path in (_has_image_ending, self._names_file):
            hits = {choice: sum(map(is_path, set(cells))) for choice, cells in columns.items()}
            # Labels and row numbers can pass for the names of 1.png and 2.png.
            if is_path is self._names_file:
                hits = {one: count for one, count in hits.items() if not _is_titled_otherwise(columns[one])}
            if not any(hits.values()):
                continue
            best = max(hits, key=hits.__getitem__)
            rivals = [one for one in hits if one[0] == best[0] and hits[one] > 0.8 * hits[best]]
            if must_be_sure and is_path is self._names_file and len(rivals) > 1:
                raise ZooError(
                    f"Several columns of {self.path} could name the files. Pass --columns PATH,LABEL."
                )
            return *best, is_path
        start = f"It starts with {lines[0].strip()[:60]!r}" if lines else "It is empty"
        raise ZooError(
            f"No row of {self.path} has an image's file name and a label. {start}. "
            "Write rows such as cats/1.jpg,cat; if the names have no ending, pass their folder as --root."
        )


def _has_image_ending(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_ENDINGS)


def _is_titled_otherwise(column: list[str]) -> bool:
    return not column[0] or any(plain_title(cell) in LABEL_TITLES for cell in column[:_HEADING_ROWS])


def _possible_columns(lines: list[str]) -> dict[tuple[str, int], list[str]]:
    """Collect the cells of each possible column, by delimiter and place, the likelier first."""
    columns = defaultdict(list)
    for delimiter in _DELIMITERS:
        for _, cells in chain.from_iterable(_split([line[:4096]], delimiter, False) for line in lines):
            for place, cell in enumerate(cells if len(cells) > 1 else ()):
                columns[delimiter, place].append("" if "\t" in cell else cell)
    return columns


def _first_data_row(sample: list[Cells], column: int, is_path: Callable[[str], bool]) -> int:
    """Find the first row below the headings.

    The first rows may name files that are missing, and are no headings for that.
    """
    first = next((n for n, (_, cells) in enumerate(sample) if _is_data(cells, column, is_path)), 0)
    above = [cells for _, cells in sample[:first]]
    if headers := [n for n, cells in enumerate(above) if set(map(plain_title, cells)) & set(LABEL_TITLES)]:
        return headers[0] + 1 if len(above[headers[0]]) > 1 else first
    pattern = [*map(is_number, sample[first][1])]
    return next(
        (n for n, cells in enumerate(above) if any(pattern) and [*map(is_number, cells)] == pattern), first
    )


def _is_data(cells: list[str], column: int, is_path: Callable[[str], bool]) -> bool:
    return len(cells) > column and (is_path(cells[column]) or _has_image_ending(cells[column]))


def _split(lines: Iterable[str], delimiter: str, strict: bool) -> Iterator[Cells]:
    """Give the rows that are not blank, without empty cells at their end."""
    if delimiter in (_FIRST_SPACE, _LAST_SPACE):
        rows: Iterable[Cells] = enumerate((_split_at_spaces(line, delimiter) for line in lines), 1)
    else:
        # A space between a closing quote and the delimiter is harmless, but fails the strict parser.
        padded = re.compile(rf'" +(?={re.escape(delimiter)}|$)')
        cleaned = (padded.sub('"', line) if '" ' in line else line for line in lines)
        reader = csv.reader(
            (line.replace("\0", "") for line in cleaned),
            delimiter=delimiter,
            skipinitialspace=True,
            strict=strict,
        )
        rows = ((reader.line_num, cells) for cells in reader)
    for line, padded_cells in rows:
        cells = [cell.strip() for cell in padded_cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line, cells


def _split_at_spaces(line: str, delimiter: str) -> list[str]:
    """Split a line into a path and a label, as Caffe has them, or numbers and then a path.

    The path may hold spaces, and so may a label that is a name.
    """
    line = line.strip()
    match = _PATH_FIRST.fullmatch(line)
    if match:
        path, words = match[1], match[2].split()
    elif _has_image_ending(line):
        cells = line.split(maxsplit=2)
        return cells if len(cells) == 3 and is_number(cells[1]) else line.split(maxsplit=1)
    elif delimiter == _LAST_SPACE or not line:
        return line.rsplit(maxsplit=1)
    else:
        path, *words = line.split()
    are_columns = all(map(is_number, words[1:])) and (len(words) > 2 or all(map(is_number, words)))
    return [path, *words] if are_columns else [path, " ".join(words)]


def _require_text(path: Path) -> None:
    if _has_image_ending(path.name):
        raise ZooError(f"{path} is one image. Pass a folder with a subfolder for each class, or a table.")
    with reading(path), path.open("rb") as file:
        start = file.read(4)
    for signature, kind in _NOT_TEXT.items():
        if start.startswith(signature):
            raise ZooError(f"{path} is {kind}, not a text file. Unpack it, or save it as CSV.")
