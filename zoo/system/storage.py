"""Where files live, and how to write them so that a crash leaves the old version whole."""

import ctypes
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from zoo.errors import NewerFormatError, ZooError

PathLike = str | os.PathLike[str]

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def cache_home() -> Path:
    return Path(os.environ.get("ZOO_HOME") or "~/.cache/symbol-zoo").expanduser()


def shipped_folder(package: Path, name: str) -> Path:
    """Find a folder that is inside ``package`` in the wheel, and beside it in a checkout."""
    inside = package / name
    return inside if inside.is_dir() else package.parent / name


@contextmanager
def writing_to(path: Path, remedy: str = "Free some space or choose another place.") -> Iterator[None]:
    """Turn a full disk or a missing permission into a ZooError."""
    try:
        yield
    except OSError as error:
        raise ZooError(f"Cannot write {path}: {error.strerror or error}. {remedy}") from error


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Write beside ``path``, and take its place only once the bytes are on disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path, keep_old_as: Path | None = None) -> Iterator[Path]:
    """Fill a new folder, then put it in the place of ``path``. Allows one writer at a time."""
    recover_folder(path)
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        sync_folder(partial)
        _replace_folder(path, partial)
        if keep_old_as and partial.exists() and not keep_old_as.exists():
            partial.rename(keep_old_as)
        sync_folder(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def recover_folder(path: Path) -> None:
    """Undo a replacement that was killed between its two renames."""
    if not path.exists() and _set_aside(path).exists():
        _set_aside(path).rename(path)


def _set_aside(path: Path) -> Path:
    return path.with_name(f".{path.name}.previous")


def _replace_folder(path: Path, new: Path) -> None:
    """Swap a new folder in. The old folder, if any, ends in the new one's place."""
    if not path.exists():
        new.rename(path)
    elif not _exchange(path, new):
        previous = _set_aside(path)
        shutil.rmtree(previous, ignore_errors=True)
        path.rename(previous)
        new.rename(path)
        previous.rename(new)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one system call. NFS and some other file systems cannot."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        pass  # Some network file systems refuse this for folders; each file is already synced.
    finally:
        os.close(descriptor)


def json_bytes(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_file(path) as file:
        file.write(json_bytes(content))


@contextmanager
def reading(path: Path, remedy: str = "Check the path.") -> Iterator[None]:
    try:
        yield
    except OSError as error:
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
