"""Keeps the user's name and folders out of the files that people hand on."""

import getpass
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# Where a path starts in a sentence, if it is absolute or leaves the working folder
_PATH_START = re.compile(r"""(?<![^\s'"(=])(?:\.\./|/|[A-Za-z]:[\\/])""")
_FOLDERS = re.compile(r"\S*[\\/](?=[^\s\\/])")


def without_folders(text: str, root: Path | None = None) -> str:
    """Shorten each absolute path in a text: to its part below ``root``, or else to its last name."""
    if root and root != root.parent:
        text = text.replace(f"{root}/", "")
    position = 0
    while found := _PATH_START.search(text, position):
        position = found.start()
        text = text[:position] + _after_folders(text[position:])
        position += 1
    return text


def _after_folders(text: str) -> str:
    """Drop the folders that a text starts with. Only the disk can tell where one with a space ends."""
    slashes = [found.end() for found in re.finditer(r"/(?=\S)", text)]
    known = max((end for end in slashes if os.path.isdir(text[:end])), default=0)  # noqa: PTH112 - never raises
    others = _FOLDERS.match(text, known)
    return text[others.end() if others else known :]


def with_one_folder(name: str) -> str:
    """Shorten an absolute path to the file and its folder, which is often its class. Others stay."""
    if not _PATH_START.match(name):
        return name
    short = Path(*name.replace("\\", "/").split("/")[-2:])
    return short.name if _names_user(short) else str(short)


def common_folder(paths: Iterable[str]) -> Path | None:
    """Find the deepest folder that holds all these files and folders. Other texts are passed over."""
    root = None
    for path in map(os.path.abspath, filter(os.path.exists, paths)):
        folder = path if os.path.isdir(path) else os.path.dirname(path)  # noqa: PTH112, PTH120 - many paths
        root = os.path.commonpath([root or folder, folder])
    return Path(root) if root else None


class FileNames:
    """Names the images below ``root`` for a file that is written into ``folder``.

    A relative path stays as it was given. An absolute one becomes the way from ``folder`` or from the working
    folder, where a table's paths are looked for. If every such way is private, it starts at ``root``.
    """

    def __init__(self, root: Path | None, folder: Path | None = None) -> None:
        self._root = root
        self._way = None
        if root and folder:
            ways = (_way(start.absolute(), root) for start in (folder, Path()))
            self._way = next(filter(None, ways), None)
        # Whether a reader will need to be told the root
        self.has_dropped_root = False

    def __call__(self, name: str) -> str:
        if not self._root or not Path(os.path.abspath(name)).is_relative_to(self._root):  # noqa: PTH100
            return without_folders(name)
        if not name.startswith(("/", "../")):
            return name if os.path.exists(name) else without_folders(name)  # noqa: PTH110 - never raises
        inner = Path(os.path.relpath(name, self._root))
        if _holds_home(self._root) and _names_user(inner):  # The images lie all over the machine.
            return inner.name
        if self._way:
            return str(self._way / inner)
        self.has_dropped_root = True
        return str(inner)


def _way(start: Path, end: Path) -> Path | None:
    """Give the relative path between two folders, unless it names the user or spells out the whole path."""
    start = start.resolve()
    way = Path(os.path.relpath(end, start))
    if _names_user(way) or os.path.commonpath([start, end]) == "/":
        return None
    return way


def _holds_home(folder: Path) -> bool:
    return folder in Path(os.path.expanduser("~")).parents  # noqa: PTH111 - never raises


def _names_user(path: Path) -> bool:
    names = {Path(os.path.expanduser("~")).name}  # noqa: PTH111 - never raises
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names.add(getpass.getuser())
    return not names.isdisjoint(path.parts)
