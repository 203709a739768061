"""Reads text files, which are UTF-8 unless the user names another encoding."""

import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from zoo.errors import ZooError
from zoo.system.storage import reading

_BYTE_ORDER_MARK = "\ufeff"
_CHARACTERS_TO_CHECK = 256


def read_text(path: Path, encoding: str | None = None) -> str:
    with open_text(path, encoding) as file:
        return file.read()


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a text file behind its byte order mark, if it has one. Any line ends become \\n."""
    check_encoding(encoding)
    try:
        with reading(path), path.open(encoding=encoding or "utf-8") as file:
            # Without its mark, UTF-16 is valid UTF-8 in which every other character is NUL.
            if "\0" in file.read(_CHARACTERS_TO_CHECK).rstrip("\0"):
                raise UnicodeError
            file.seek(0)
            if file.read(1) != _BYTE_ORDER_MARK:
                file.seek(0)
            yield file
    except UnicodeError as error:
        raise ZooError(
            f"{path} is not text in the encoding {encoding or 'UTF-8'}. Save it as UTF-8. For a table or a "
            "list of classes, you can instead name its encoding, such as cp1252, gbk or utf-16, with "
            "encoding= in a script, --encoding in a command, or data.encoding= in training."
        ) from error


def check_encoding(encoding: str | None) -> None:
    if encoding is None:
        return
    try:
        "a".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise ZooError(
            f"There is no text encoding {encoding!r}. "
            "Give encoding= one of Python's names, such as cp1252, gbk, shift_jis or utf-16."
        ) from None


def counted(number: int, noun: str, plural: str = "s") -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}{plural}"


def aligned(rows: Sequence[Sequence[str]], alignment: str) -> list[str]:
    """Give the lines of a table. ``alignment`` has < or > for each column."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = (
            cell + gap if side == "<" else gap + cell
            for cell, gap, side in zip(row, gaps, alignment, strict=True)
        )
        lines.append("  ".join(cells).rstrip())
    return lines


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)
