"""Writes CSV files in which text stays text."""

import codecs
import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from zoo.system.atomic import atomic_file
from zoo.system.storage import writing_to

# Without it, Excel reads UTF-8 as the machine's own encoding.
CSV_START = codecs.BOM_UTF8
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def csv_line(cells: Iterable[object]) -> bytes:
    """Spell one row. Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    line = io.StringIO()
    csv.writer(line).writerow(
        f"'{cell}" if isinstance(cell, str) and cell.startswith(_STARTS_A_FORMULA) else cell for cell in cells
    )
    return line.getvalue().encode(errors="backslashreplace")


def as_typed(cell: str) -> str:
    """Take off the apostrophe that ``csv_line`` has put before a text."""
    return cell[1:] if cell.startswith("'") and cell.startswith(_STARTS_A_FORMULA, 1) else cell


@contextmanager
def csv_file(path: Path, header: Sequence[str]) -> Iterator[Callable[[Iterable[object]], object]]:
    """Give a function that writes a row. The file appears when it is whole."""
    with writing_to(path), atomic_file(path) as file:
        file.write(CSV_START + csv_line(header))
        yield lambda cells: file.write(csv_line(cells))
