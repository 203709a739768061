"""Where files live, and reading and writing them with errors that a user can act on."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zoo.errors import NewerFormatError, ZooError
from zoo.system.atomic import atomic_file

PathLike = str | os.PathLike[str]

_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Make its folder writable"),
    **dict.fromkeys((errno.ENOTDIR, errno.EEXIST), "Move the file that stands where a folder must be"),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "Allow more open files with `ulimit -n`"),
    errno.EISDIR: "Add a file's name to the folder's",
    errno.EFBIG: "Allow larger files with `ulimit -f`",
    errno.ENOENT: "Create its folder",
    errno.ENAMETOOLONG: "Shorten the name",
}


def user_path(given: object) -> Path:
    """Take a path that a user gave, in which ~ means a home folder if there is such a one."""
    if not isinstance(given, str | os.PathLike):
        raise ZooError(f"Expected a path, not {'None' if given is None else f'a {type(given).__name__}'}.")
    return Path(os.path.expanduser(given))  # noqa: PTH111 - Path's own raises for a file named ~a.png.


def cache_home() -> Path:
    return user_path(os.environ.get("ZOO_HOME") or "~/.cache/symbol-zoo")


def shipped_folder(package: Path, name: str) -> Path:
    """Find a folder that is inside ``package`` in the wheel, and beside it in a checkout."""
    inside = package / name
    return inside if inside.is_dir() else package.parent / name


@contextmanager
def writing_to(path: Path, elsewhere: str = "choose another place", then: str = "") -> Iterator[None]:
    """Turn a failure to write into a ZooError, with the remedy for its cause.

    ``elsewhere`` says how the user names another place, if they can, and ``then`` what to do afterwards.
    """
    try:
        yield
    except OSError as error:
        remedy = ", or ".join(filter(None, (_REMEDIES.get(error.errno or 0, "Check the disk"), elsewhere)))
        raise ZooError(f"Cannot write {path}: {error.strerror or error}. {remedy}. {then}".strip()) from error


def json_bytes(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_file(path) as file:
        file.write(json_bytes(content))


@contextmanager
def reading(path: Path, remedy: str = "Check the path.") -> Iterator[None]:
    """Turn a failure to read into a ZooError."""
    try:
        yield
    except OSError as error:
        remedy = "Make it readable." if isinstance(error, PermissionError) else remedy
        raise ZooError(f"Cannot read {path}: {error.strerror or error}. {remedy}") from error


def read_file(path: Path) -> bytes:
    with reading(path):
        return path.read_bytes()


def read_versioned_json(path: Path, newest: int) -> dict[str, Any]:
    """Read one of the project's JSON files, refusing one that a later release wrote."""
    return parse_versioned_json(read_file(path), newest, path)


def parse_versioned_json(text: str | bytes, newest: int, path: object) -> dict[str, Any]:
    try:
        content = json.loads(text)
        version = int(content["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise ZooError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error
    if version > newest:
        raise NewerFormatError(
            f"{path} has format version {version}, and this release reads up to {newest}. Upgrade symbol-zoo."
        )
    return content
