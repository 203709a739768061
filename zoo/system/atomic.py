"""Replaces a file, a set of files or a folder in one step: a kill leaves the old or the new one whole."""

import ctypes
import errno
import os
import shutil
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from zoo.system.partials import partial_file, partial_folder

# Holds the files of a set from the moment that they count until each has been moved into its place.
_PENDING = ".zoo-pending"
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextmanager
def synced_file(path: Path) -> Iterator[BinaryIO]:
    """Write a file that nobody reads yet, and see that its bytes reach the disk."""
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Write beside ``path``, and take its place only once the bytes are on disk."""
    if path.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    with partial_file(path) as partial:
        with synced_file(partial) as file:
            yield file
        keep_permissions(path, partial)
        partial.replace(path)


def keep_permissions(old: Path, new: Path) -> None:
    """Give a file the permissions of the one that it replaces, so that a private file stays private."""
    with suppress(OSError):
        shutil.copymode(old, new)


@contextmanager
def atomic_files(folder: Path) -> Iterator[Path]:
    """Give a folder to fill, whose files then replace those in ``folder`` together. Its other files stay.

    One rename makes them count. Whoever writes next finishes moving them, if this process does not get to it.
    """
    with partial_folder(folder / "files") as new:
        yield new
        for file in new.iterdir():
            keep_permissions(folder / file.name, file)
        sync_folder(new)
        while not _became_pending(new, folder):
            _move_pending(folder)
        sync_folder(folder)
        _move_pending(folder)


def is_in_set(folder: Path, name: str) -> bool:
    """Say whether ``read_files`` would find a file of that name."""
    return any(map(os.path.isfile, (folder / _PENDING / name, folder / name)))


def read_files(folder: Path, names: Sequence[str]) -> list[bytes]:
    """Read files that one call of ``atomic_files`` wrote, even while others replace them."""
    while True:
        with ExitStack() as stack:
            files = [stack.enter_context(_open_newest(folder, name)) for name in names]
            again = [stack.enter_context(_open_newest(folder, name)) for name in names]
            if all(os.path.sameopenfile(a.fileno(), b.fileno()) for a, b in zip(files, again, strict=True)):
                return [file.read() for file in files]


def _open_newest(folder: Path, name: str) -> BinaryIO:
    try:
        return (folder / _PENDING / name).open("rb")
    except FileNotFoundError:
        return (folder / name).open("rb")


def _became_pending(new: Path, folder: Path) -> bool:
    try:
        new.rename(folder / _PENDING)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _move_pending(folder: Path) -> None:
    """Move the pending files into place. Several processes may do so at once."""
    with ExitStack() as stack, suppress(FileNotFoundError):
        pending = os.open(folder / _PENDING, os.O_RDONLY)  # By then, the name may mean a later set.
        stack.callback(os.close, pending)
        names = sorted(os.listdir(pending))  # noqa: PTH208
        # Freeing an old file would take far longer than the renames, between which other tools see a mix.
        for name in names:
            with suppress(OSError):
                stack.callback(os.close, os.open(folder / name, os.O_PATH))
        for name in names:
            with suppress(FileNotFoundError):
                os.rename(name, folder / name, src_dir_fd=pending)
    with suppress(OSError):
        (folder / _PENDING).rmdir()


@contextmanager
def atomic_folder(path: Path, own: Container[str], keep_old_as: Path | None = None) -> Iterator[Path]:
    """Fill a new folder, then put it in the place of ``path``. Allows one writer at a time.

    ``own`` names the files that are replaced. Whatever else is in the old folder moves to the new one.
    """
    recover_folder(path, own)
    partial = _being_filled(path)
    partial.mkdir(parents=True)
    try:
        yield partial
        sync_folder(partial)
        _replace_folder(path, partial)
        if keep_old_as and partial.exists() and not keep_old_as.exists():
            _move_other_files(partial, path, own)
            partial.rename(keep_old_as)
        sync_folder(path.parent)
    finally:
        recover_folder(path, own)


def recover_folder(path: Path, own: Container[str]) -> None:
    """Clear up after ``atomic_folder``, wherever it was killed."""
    if not path.exists() and _set_aside(path).exists():
        _set_aside(path).rename(path)
    for leftover in filter(Path.exists, (_being_filled(path), _set_aside(path))):
        if leftover.is_symlink():
            leftover.unlink()
        elif path.exists():
            _move_other_files(leftover, path, own)
        shutil.rmtree(leftover, ignore_errors=True)


def _being_filled(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _set_aside(path: Path) -> Path:
    return path.with_name(f".{path.name}.previous")


def _move_other_files(old: Path, new: Path, own: Container[str]) -> None:
    """Move the files that are not ours from the old folder to the new one."""
    if old.is_symlink():
        return
    for entry in list(old.iterdir()):
        if entry.name not in own and not (new / entry.name).exists():
            entry.rename(new / entry.name)


def _replace_folder(path: Path, new: Path) -> None:
    """Swap a new folder in. The old folder, if any, ends in the new one's place."""
    if not path.exists():
        new.rename(path)
    elif not _exchange(path, new):
        previous = path.rename(_set_aside(path))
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
