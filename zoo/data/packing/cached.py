"""Packs of image folders in the cache, made on first use and again when the folder changes."""

import hashlib
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from zoo.card.pixels import Window
from zoo.data.pack_files import FORMAT_VERSION
from zoo.data.packing.api import pack_with
from zoo.data.packing.options import Options
from zoo.data.records import Records
from zoo.data.walk import Walker
from zoo.system.progress import progress
from zoo.system.storage import cache_home, read_versioned_json, write_json, writing_to

log = logging.getLogger(__name__)

_DONE = "done.json"


def packed_folder(
    root: Path, short_side: int, val_fraction: float, workers: int | None, window: Window | None
) -> tuple[Records, Records | None]:
    """Give the training and validation set. ``val_fraction`` is split off unless the folder has its own."""
    settings = repr([FORMAT_VERSION, str(root.resolve()), short_side, val_fraction, *(window or ())])
    options = Options(resize=short_side, window=window, workers=workers, force=True)
    home = cache_home() / "datasets" / "folders" / hashlib.sha256(settings.encode()).hexdigest()[:16]
    with writing_to(home, "set ZOO_HOME to another folder"):
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / ".lock"):
            folder = home / _fingerprint(root)
            if not (folder / _DONE).exists():
                _pack(root, folder, options, val_fraction)
            done = read_versioned_json(folder / _DONE, FORMAT_VERSION)
            train, *val = (Records(folder / f"{name}.rec") for name in done["packs"])
    if done["skipped"]:
        log.warning(f"Skipping {done['skipped']:,} in {root}; see {folder / done['packs'][-1]}.pack.json.")
    return train, next(iter(val), None)


def _pack(root: Path, folder: Path, options: Options, val_fraction: float) -> None:
    log.info(f"Packing {root} into {folder}. Later runs reuse that until the folder changes.")
    report = pack_with(root, folder / "images", options, val_fraction)
    done = {"packs": [prefix.name for prefix in report.packs], "skipped": len(report.skipped)}
    write_json(folder / _DONE, {"format_version": FORMAT_VERSION, **done})
    for outdated in folder.parent.iterdir():  # A run that still reads one holds it open.
        if outdated.is_dir() and outdated != folder:
            shutil.rmtree(outdated, ignore_errors=True)


def _fingerprint(root: Path) -> str:
    digest = hashlib.sha256()
    with progress(f"Looking for changes in {root.name}", None, "files") as advance:
        for entry in Walker(lambda *_: None, into_archives=False).walk(root):
            digest.update(repr(entry[:2]).encode())
            with suppress(OSError):  # A folder has no file, and packing reports one that cannot be read.
                status = os.stat(entry.file)  # noqa: PTH116 - Paths are slow.
                digest.update(repr([status.st_size, status.st_mtime_ns, status.st_mode]).encode())
            advance(1)
    return digest.hexdigest()[:16]
