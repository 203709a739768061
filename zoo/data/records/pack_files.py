"""The files that make up a pack, and how a path, a prefix or a wildcard names its ``.rec`` files."""

import glob
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.card import CLASSIFICATION, MULTI_LABEL
from zoo.card.class_names import listed, read_class_names
from zoo.card.pixels import as_window
from zoo.data.sources.class_numbers import ClassList
from zoo.errors import ZooError
from zoo.system.storage import PathLike, read_versioned_json, user_path, write_json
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

    def write_manifest(self, content: dict[str, Any], task: str) -> None:
        start: dict[str, Any] = {"format_version": 1}
        if task == MULTI_LABEL:
            start = {"format_version": FORMAT_VERSION, MULTI_LABEL: True}
        write_json(self.manifest, start | content)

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


def read_class_list(path: Path, encoding: str | None) -> ClassList:
    """Read the classes from a text file of names, or from a pack."""
    if path.is_file() and path.suffix not in (".rec", ".idx"):
        names: tuple[str, ...] | None = read_class_names(path, encoding)
    else:
        names = class_names_of(find_records(path), encoding)
    if not names:
        raise ZooError(
            f"There are no class names in {path} or {PackFiles.of(path).classes}. "
            "Give --classes a pack with names, or a text file with one name on each line."
        )
    return ClassList(names, str(path))


class Manifests:
    """What the manifests of some ``.rec`` files state. They must agree on the task and the window."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        # Records from another tool have none.
        files = filter(Path.is_file, (pack.manifest for pack in packs_of(paths)))
        stated = self._stated = {file: read_versioned_json(file, FORMAT_VERSION) for file in files}
        windows = {as_window(content.get("window")) for content in stated.values()} - {None}
        if len(windows) > 1:
            raise ZooError(f"{listed([*stated])} state different windows. Pack all with the same --window.")
        tasks = {MULTI_LABEL if content.get(MULTI_LABEL) else CLASSIFICATION for content in stated.values()}
        if len(tasks) > 1:
            raise ZooError(f"Only some of {listed([*stated])} are multi-label. Pack all with --multi-label.")
        self.window, self.task = next(iter(windows), None), next(iter(tasks), CLASSIFICATION)
        # The highest value of 16-bit images that were stored with 8 bits, and came out nearly black
        self.low_bit_depth = max((one.get("low_bit_depth") or 0 for one in stated.values()), default=0)

    def groups(self, records: int) -> NDArray[np.int64] | None:
        """Number the records so that those that a split kept together agree. It takes one whole pack."""
        manifest, *others = self._stated.values() or [{}]
        if others or "groups" not in manifest or manifest["records"] != records:
            return None
        numbers = np.arange(records)
        for members in manifest["groups"]:
            numbers[members] = members[0]
        return numbers

    def digest_of(self, path: Path) -> str:
        return self._stated.get(PackFiles.of(path).manifest, {}).get("digests", {}).get(path.name, "")

    def check_sizes(self) -> None:
        """Refuse a file that was cut exactly between two records, or replaced and has the wrong names."""
        for path in self._paths:
            pack, size = PackFiles.of(path), path.stat().st_size
            sizes = self._stated.get(pack.manifest, {}).get("bytes")
            if isinstance(sizes, dict) and sizes.get(path.name, size) != size:
                raise ZooError(
                    f"{path} has {size:,} bytes, but was packed with {sizes[path.name]}. Copy or pack it "
                    f"again. If you replaced it on purpose, remove {pack.manifest.name}, and check the class "
                    "names beside it."
                )


def source_names(records: Path) -> dict[int, str]:
    """Read the name of the file that each key was packed from, if the pack has kept those."""
    path = PackFiles.of(records).sources
    if not path.is_file():
        return {}
    rows = (line.partition("\t") for line in read_text(path).split("\n"))
    return {int(key): name for key, _, name in rows if key.isdecimal()}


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
