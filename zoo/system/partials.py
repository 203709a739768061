"""Hidden files for work that is under way, which the next write removes if their process was killed.

A process holds a lock on each of its own. The kernel releases that however the process ends.
"""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_ANY_PARTIAL = ".*." + "[0-9a-f]" * 8 + ".partial"
# Leaves room for the ending within the 255 bytes of a name
_LONGEST_STEM = 50


@contextmanager
def partial_file(path: Path) -> Iterator[Path]:
    """Give an empty file beside ``path``, which is removed afterwards unless it has been renamed."""
    _remove_abandoned(path.parent)
    with _held(_partial_name(path, uuid.uuid4().hex[:8])) as partial:
        yield partial


@contextmanager
def partial_folder(path: Path) -> Iterator[Path]:
    """Give an empty folder beside ``path``, which is removed afterwards unless it has been renamed."""
    with partial_file(path) as lock:  # NFS cannot lock a folder.
        folder = _folder_of(lock)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Wait until no other process has claimed ``path``, so that it is still free after it was found free."""
    with _held(_partial_name(path, "0" * 8)):
        yield


def _partial_name(path: Path, digits: str) -> Path:
    return path.parent / f".{path.name[:_LONGEST_STEM]}.{digits}.partial"


def _folder_of(lock: Path) -> Path:
    return lock.with_name(f"{lock.name}.d")


@contextmanager
def _held(path: Path) -> Iterator[Path]:
    while True:
        with path.open("ab") as file:
            with suppress(OSError):  # Some cluster file systems have no locks, and so keep their litter.
                fcntl.flock(file, fcntl.LOCK_EX)
            if not _is_at(file.fileno(), path):  # It was removed before we had the lock.
                continue
            try:
                yield path
            finally:
                path.unlink(missing_ok=True)
            return


def _remove_abandoned(folder: Path) -> None:
    for path in folder.glob(_ANY_PARTIAL):
        with suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_at(file.fileno(), path):
                shutil.rmtree(_folder_of(path), ignore_errors=True)
                path.unlink()


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
