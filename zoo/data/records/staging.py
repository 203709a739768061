"""A pack is written into a hidden folder, and moves into place only when it is whole."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from zoo.data.records.pack_files import PackFiles
from zoo.errors import ZooError
from zoo.system.atomic import sync_folder
from zoo.system.storage import writing_to

log = logging.getLogger(__name__)


@contextmanager
def staging_for(prefix: Path) -> Iterator[Path]:
    """Hold an empty folder beside ``prefix``. It replaces what a killed process left there."""
    folder = prefix.with_name(f".{prefix.name}.partial")
    with writing_to(prefix):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(folder / "lock", timeout=0):
                try:
                    shutil.rmtree(folder / "files", ignore_errors=True)
                    (folder / "files").mkdir()
                    yield folder / "files"
                finally:
                    shutil.rmtree(folder, ignore_errors=True)
        except Timeout:
            raise ZooError(
                f"Another process is packing {prefix}. Wait for it, or choose another prefix."
            ) from None


def refuse_to_overwrite(
    prefixes: Sequence[Path], classes: tuple[str, ...] | None, encoding: str | None
) -> None:
    for files in map(PackFiles, prefixes):
        is_replaced = classes and files.classes.exists() and files.read_classes(encoding) != classes
        if existing := [path for path in files.existing() if path != files.classes or is_replaced]:
            raise ZooError(
                f"{existing[0]} exists. Choose another prefix, or pass --force to replace the pack."
            )


def publish(staging: Path, prefixes: Sequence[Path]) -> None:
    """Move the finished packs into place.

    Old records go first and new ones come last, so that a crash never pairs files of two packs.
    """
    for files in map(PackFiles, prefixes):
        for path in files.existing():
            if path != files.classes:  # It may be written by hand.
                path.unlink()
            elif not (staging / path.name).exists():
                log.warning(f"{path} stays, and names the labels. Remove it if it is another set's.")
    for prefix in reversed(prefixes):
        for path in reversed(PackFiles(staging / prefix.name).existing()):
            path.replace(prefix.with_name(path.name))
    sync_folder(prefixes[0].parent)
