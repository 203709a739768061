"""The files that make up a pack, and how a path, a prefix or a wildcard names its ``.rec`` files."""

import glob
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.card.class_names import listed, read_class_names
from zoo.card.pixels import Window, as_window
from zoo.errors import ZooError
from zoo.system.storage import PathLike, read_versioned_json, user_path
from zoo.system.text import read_text

# Version 2 adds multi-label packs. Any other is written as version 1, which earlier releases read too.
FORMAT_VERSION = 2
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.(?:rec|idx)", re.DOTALL)
MAX_SHARDS = 99_999


@dataclass(frozen=True)
class PackFiles:
    prefix: Path

    @classmethod
    def of(cls, records: Path) -> "PackFiles":
        shard = _SHARD.fullmatch(records.name)
        return cls(records.with_name(shard[1] if shard and shard[1] else records.stem))

    @property
    def classes(self) -> Path:
        return self._named(".classes.txt")

    @property
    def sources(self) -> Path:
        return self._named(".sources.txt")

    @property
    def manifest(self) -> Path:
        return self._named(".pack.json")

    def records(self, shards: int = 1) -> list[Path]:
        if shards == 1:
            return [self._named(".rec")]
        return [self._named(f"-{shard:05}-of-{shards:05}.rec") for shard in range(shards)]

    def existing_shards(self, suffix: str = ".rec") -> list[Path]:
        pattern = f"{glob.escape(self.prefix.name)}-{'[0-9]' * 5}-of-{'[0-9]' * 5}{suffix}"
        return sorted(self.prefix.parent.glob(pattern))

    def existing(self) -> list[Path]:
        """List all of its files that are there, the records first."""
        files = [
            self._named(".rec"),
            *self.existing_shards(),
            self._named(".idx"),
            *self.existing_shards(".idx"),
        ]
        return [path for path in (*files, self.classes, self.sources, self.manifest) if path.exists()]

    def read_classes(self, encoding: str | None) -> tuple[str, ...]:
        """Read the class names. ``encoding`` is for a file written by hand, since ``pack`` writes UTF-8."""
        if self.manifest.is_file():
            with suppress(ZooError):
                return read_class_names(self.classes)
        return read_class_names(self.classes, encoding)

    def read_manifest(self) -> dict[str, Any]:
        """Read the manifest. Records from another tool have none, and give an empty one."""
        if not self.manifest.is_file():
            return {}
        return read_versioned_json(self.manifest, FORMAT_VERSION)

    def _named(self, ending: str) -> Path:
        return Path(f"{self.prefix}{ending}")


def find_records(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    """List the ``.rec`` files.

    Each of ``paths`` is a ``.rec``, its ``.idx``, a pack's prefix or a wildcard.
    """
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    found = [path for one in given for path in _expand(user_path(one))]
    if not found:
        raise ZooError("The list of .rec files is empty. Name at least one.")
    return list({path.resolve(): path for path in found}.values())


def packs_of(paths: Sequence[Path]) -> list[PackFiles]:
    """List the packs that the ``.rec`` files belong to, each once."""
    return list(dict.fromkeys(map(PackFiles.of, paths)))


def class_names_of(paths: Sequence[Path], encoding: str | None) -> tuple[str, ...] | None:
    """Read the names beside the files, which must agree."""
    packs = [pack for pack in packs_of(paths) if pack.classes.is_file()]
    names = [pack.read_classes(encoding) for pack in packs]
    for pack, own in zip(packs, names, strict=True):
        if own != names[0]:
            raise ZooError(
                f"{packs[0].classes} and {pack.classes} list different classes, so they cannot be mixed. "
                "Pack both sets with one list, using --classes."
            )
    return names[0] if names and names[0] else None


def window_of(paths: Sequence[Path]) -> Window | None:
    """Read the window that the files were packed with, on which they must agree."""
    manifests = [pack.manifest for pack in dict.fromkeys(map(PackFiles.of, paths)) if pack.manifest.is_file()]
    windows = {as_window(read_versioned_json(one, FORMAT_VERSION).get("window")) for one in manifests} - {
        None
    }
    if len(windows) > 1:
        raise ZooError(f"{listed(manifests)} state different windows. Pack all sets with the same --window.")
    return next(iter(windows), None)


def are_multi_label(paths: Sequence[Path]) -> bool:
    """Say whether the files were packed with --multi-label, on which they must agree."""
    manifests = [pack.manifest for pack in dict.fromkeys(map(PackFiles.of, paths)) if pack.manifest.is_file()]
    answers = {bool(read_versioned_json(one, FORMAT_VERSION).get("multi_label")) for one in manifests}
    if len(answers) > 1:
        raise ZooError(f"Only some of {listed(manifests)} are multi-label. Pack all with --multi-label.")
    return True in answers


def source_names(records: Path) -> dict[int, str]:
    """Read the name of the file that each key was packed from, if the pack has kept those."""
    path = PackFiles.of(records).sources
    if not path.is_file():
        return {}
    rows = (line.partition("\t") for line in read_text(path).split("\n"))
    return {int(key): name for key, _, name in rows if key.isdecimal()}


def check_against_manifests(paths: Sequence[Path]) -> None:
    """Refuse a file that was cut exactly between two records, or replaced and now has the wrong names."""
    manifests = {path: PackFiles.of(path).manifest for path in paths}
    stated = {
        manifest: read_versioned_json(manifest, FORMAT_VERSION).get("bytes")
        for manifest in set(manifests.values())
        if manifest.is_file()
    }
    for path, manifest in manifests.items():
        sizes, size = stated.get(manifest), path.stat().st_size
        if isinstance(sizes, dict) and sizes.get(path.name, size) != size:
            raise ZooError(
                f"{path} has {size:,} bytes, but was packed with {sizes[path.name]}. Copy or pack it again. "
                f"If you replaced it on purpose, remove {manifest.name}, and check the class names beside it."
            )


def _expand(path: Path) -> list[Path]:
    if path.is_file():
        beside = path.with_suffix(".rec")
        return [beside if path.suffix == ".idx" and beside.is_file() else path]
    if Path(f"{path}.rec").is_file():
        return [Path(f"{path}.rec")]
    matches = PackFiles(Path(str(path).removesuffix(".rec"))).existing_shards() or sorted(
        Path(match)
        for match in glob.glob(str(path))  # noqa: PTH207 - Path.glob takes no absolute pattern.
        if match.endswith(".rec")
    )
    _require_all_shards(matches)
    return matches or [path]


def _require_all_shards(paths: list[Path]) -> None:
    shards = ((path, _SHARD.fullmatch(path.name)) for path in paths)
    for pack, count in {(PackFiles.of(path), int(shard[3])) for path, shard in shards if shard}:
        if missing := [path.name for path in pack.records(count) if not path.exists()]:
            raise ZooError(
                f"{pack.prefix} lacks {len(missing)} of its {count} shards: {listed(missing, 3)}. "
                "Copy or pack it again, or list the files to use one by one."
            )
