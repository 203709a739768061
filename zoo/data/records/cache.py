"""Packs in the cache, made on first use and again when their source changes."""

import hashlib
import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from zoo.card.pixels import Window
from zoo.data.records import Records
from zoo.data.records.index import file_state
from zoo.data.records.options import PackOptions
from zoo.data.records.pack import IMAGENET_SHORT_SIDE, pack_with
from zoo.data.records.published import cache_folder
from zoo.data.sources.detect import files_behind, name_of
from zoo.data.sources.groups import Group
from zoo.system.progress import progress, quietly
from zoo.system.storage import read_versioned_json, write_json

log = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_DONE = "done.json"
_USUAL_INPUT = 224


class Packing(NamedTuple):
    """All that decides a pack, besides its source."""

    short_side: int = IMAGENET_SHORT_SIDE
    # The share that is split off, unless the source has a validation set of its own
    val_fraction: float = 0
    window: Window | None = None
    # None goes by the data. With False, a text is one class, and only the first of a record's labels counts.
    multi_label: bool | None = None
    encoding: str | None = None
    # A model's classes, by which a label such as "1" or "a, b" is recognised as a name
    known: tuple[str, ...] = ()
    # What names the images that stay on one side of the split
    group: Group = None
    # Earlier releases split copies and near-duplicates apart, and their stopped runs need the same split.
    keeps_copies_together: bool = True


def short_side_for(input_side: int) -> int:
    """Choose a size that leaves room for the small crops of a model with that input."""
    return IMAGENET_SHORT_SIDE * max(input_side, _USUAL_INPUT) // _USUAL_INPUT


def packed_in_cache(
    sources: Sequence[Path], packing: Packing, workers: int | None = None, logs_split: bool = False
) -> list[Records]:
    """Give the training set and, if there is one, the validation set."""
    options = PackOptions(
        resize=packing.short_side,
        window=packing.window,
        multi_label=packing.multi_label,
        encoding=packing.encoding,
        group=packing.group,  # type: ignore[arg-type]
        workers=workers,
        force=True,
    )
    with cache_folder(f"folders/{_key(sources, packing)}") as home:
        folder = home / _fingerprint(sources, options, home)
        if not (folder / _DONE).exists():
            _pack(sources, folder, options, packing)
        done = read_versioned_json(folder / _DONE, _FORMAT_VERSION)
        sets = [Records(folder / f"{name}.rec") for name in done["packs"]]
    if done["skipped"]:
        manifest = f"{folder / done['packs'][-1]}.pack.json"
        log.warning(f"Skipping {done['skipped']:,} in {name_of(sources)}; see {manifest}.")
    if logs_split and packing.val_fraction:
        log.info(done["split"] or f"{name_of(sources)} has a validation set of its own, so it is not split.")
    address = {"sources": [str(source.absolute()) for source in sources], "packing": packing._asdict()}
    for part, records in enumerate(sets):
        records.address = address | {"part": part}
        records.title = f"the {('training', 'validation')[part]} set of {name_of(sources)}"
        records.root = sources[0] if sources[0].is_dir() else None
    return sets


def _key(sources: Sequence[Path], packing: Packing) -> str:
    paths = [str(source.resolve()) for source in sources]
    settings = [_FORMAT_VERSION, *paths, packing.short_side, packing.val_fraction, *(packing.window or ())]
    # Only what is unusual counts, so that a new field leaves no pack behind.
    for name in ("multi_label", "encoding", "known", "group"):
        if getattr(packing, name) != Packing._field_defaults[name]:
            settings.append((name, getattr(packing, name)))
    if packing.val_fraction:  # A pack that an earlier release has split is not used again.
        settings.append(("keeps_near_duplicates_together", packing.keeps_copies_together))
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:16]


def _pack(sources: Sequence[Path], folder: Path, options: PackOptions, packing: Packing) -> None:
    log.info(f"Packing {name_of(sources)} into {folder}. Later runs reuse that until the source changes.")
    splitting = packing.val_fraction, packing.keeps_copies_together
    for_cache = {"may_be_dark": True, "keeps_paths": True}
    report = pack_with(sources, folder / "images", options, *splitting, known=packing.known, **for_cache)
    done = {"packs": [prefix.name for prefix in report.packs], "skipped": len(report.skipped)}
    write_json(folder / _DONE, {"format_version": _FORMAT_VERSION, **done, "split": report.split})
    for outdated in folder.parent.iterdir():  # A run that still reads one holds it open.
        if outdated.is_dir() and outdated != folder:
            shutil.rmtree(outdated, ignore_errors=True)


def _fingerprint(sources: Sequence[Path], options: PackOptions, scratch: Path) -> str:
    digest = hashlib.sha256()
    # Packing says all that there is to say.
    with progress(f"Looking for changes in {sources[0].name}", None, "files") as advance, quietly():
        for source in map(Path.absolute, sources):
            # The names count from here, since a link or another working folder spells the rest differently.
            top = str(source if source.is_dir() else source.parent)
            for file in files_behind(source, options, scratch):
                digest.update(repr(file.removeprefix(top)).encode())
                with suppress(OSError, ValueError):  # Packing reports a file that is missing.
                    digest.update(repr(file_state(file)).encode())
                advance(1)
    return digest.hexdigest()[:16]
