"""Lists of class names: reading one, and finding the classes of one list in another."""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from zoo.card import imagenet
from zoo.system.text import read_text


def read_class_names(path: Path, encoding: str | None = None) -> tuple[str, ...]:
    """Read one name from each line that is not blank."""
    names = (line.strip() for line in read_text(path, encoding).split("\n"))
    return tuple(name for name in names if name)


def tidy(name: str) -> str:
    """Spell a name so that it survives a line of a UTF-8 file, and is alike on macOS and Linux."""
    printable = name.encode(errors="backslashreplace").decode()
    return unicodedata.normalize("NFC", " ".join(printable.split()))


def positions(names: Sequence[str], among: Sequence[str]) -> list[int | None]:
    """Find where each name stands in ``among``; None if nowhere, or in more than one place."""
    if tuple(names) == tuple(among):
        return list(range(len(names)))
    exact, loose = _unique_positions(among, tidy), _unique_positions(among, _loose)
    return [exact.get(tidy(name), loose.get(_loose(name))) for name in names]


def in_numbered_order(names: Mapping[Any, str]) -> list[str]:
    """List names by their numbers, which may be text, and may start at 1."""
    return [names[number] for number in sorted(names, key=int)]


def are_just_numbers(names: Sequence[str]) -> bool:
    """Say whether these are the names of classes that have none."""
    return all(name == str(number) for number, name in enumerate(names))


def listed(names: Sequence[object], shown: int = 5) -> str:
    return ", ".join(map(str, names[:shown])) + (", ..." if len(names) > shown else "")


def _unique_positions(names: Sequence[str], spelling: Callable[[str], str]) -> dict[str, int | None]:
    found: dict[str, int | None] = {}
    for position, name in enumerate(map(spelling, names)):
        found[name] = None if name in found else position
    return found


def _loose(name: str) -> str:
    """Spell a name so that sea_lion, Sea Lion and n02077923 are equal."""
    return imagenet.readable(tidy(name)).replace("_", " ").casefold()
