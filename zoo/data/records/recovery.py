"""Finds whatever records are left in ``.rec`` files, where ``Records`` would refuse them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from zoo.card.pixels import Window
from zoo.data.records import RecordFile, open_files
from zoo.data.records.index import KeyList, RecordIndex, images_among, read_key_list, walk
from zoo.data.records.pack_files import (
    are_multi_label,
    check_against_manifests,
    class_names_of,
    find_records,
    window_of,
)
from zoo.data.records.scan import HEADER, Damage
from zoo.errors import ZooError
from zoo.system.storage import PathLike, reading


class Record(NamedTuple):
    file: RecordFile
    key: int
    offset: int
    label: float


class BadRecord(NamedTuple):
    file: str
    key: int
    reason: str


@dataclass
class Findings:
    bad: list[BadRecord] = field(default_factory=list)
    # What keeps a file from being used, apart from single records
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Salvage:
    """With ``keys``, only those records."""

    def __init__(
        self, paths: Sequence[PathLike], keys: Sequence[int] = (), encoding: str | None = None
    ) -> None:
        self.files, self.findings = open_files(find_records(paths)), Findings()
        self._indexes = [self._index(file) for file in self.files]
        self.classes: tuple[str, ...] | None = None
        self.window: Window | None = None
        self.is_multi_label = False
        try:
            self.is_multi_label = are_multi_label([file.path for file in self.files])
            self.window = window_of([file.path for file in self.files])
            self.classes = class_names_of([file.path for file in self.files], encoding)
            check_against_manifests([file.path for file in self.files])
        except ZooError as error:
            self.findings.problems.append(str(error))
        if keys:
            self._select(keys)

    def __len__(self) -> int:
        return sum(len(index.keys) for index in self._indexes)

    def __iter__(self) -> Iterator[Record]:
        for file, index in zip(self.files, self._indexes, strict=True):
            for key, offset, label in zip(*index, strict=True):
                yield Record(file, int(key), int(offset), float(label))

    def __getitem__(self, number: int) -> Record:
        for file, index in zip(self.files, self._indexes, strict=True):
            if number < len(index.keys):
                return Record(
                    file, int(index.keys[number]), int(index.offsets[number]), float(index.labels[number])
                )
            number -= len(index.keys)
        raise IndexError(number)

    def class_name(self, label: int) -> str:
        return self.classes[label] if self.classes else str(label)

    def _select(self, keys: Sequence[int]) -> None:
        self._indexes = [
            RecordIndex._make(one[np.isin(index.keys, keys)] for one in index) for index in self._indexes
        ]
        self.findings.bad = [one for one in self.findings.bad if one.key in keys]
        if missing := set(keys) - {one.key for one in self} - {one.key for one in self.findings.bad}:
            raise ZooError(
                f"No record has the key {min(missing)}. The keys are the first column of the .idx."
            )

    def _index(self, file: RecordFile) -> RecordIndex:
        with reading(file.path):
            runs = list(walk(file.path, file.descriptor))
        damage = [run for run in runs if isinstance(run, Damage)]
        headers = np.concatenate([np.empty(0, HEADER), *(run for run in runs if not isinstance(run, Damage))])
        self.findings.problems += [
            f"{file.path} is damaged from byte {one.start:,} to {one.end:,}: {one.reason}." for one in damage
        ]
        if not len(headers):
            self.findings.problems.append(f"{file.path} holds no records. Pass a .rec file.")
            return images_among(headers, None, file.path)[0]
        try:
            listed = read_key_list(file.path)
            index, unlisted = images_among(
                headers, listed and self._surviving(file, listed, damage), file.path
            )
        except ZooError as error:
            self.findings.problems.append(str(error))
            return images_among(headers, None, file.path)[0]
        if listed is None:
            self.findings.notes.append(f"{file.path} has no .idx. It can be read without.")
        if unlisted:
            self.findings.notes.append(
                f"{unlisted:,} records of {file.path} are not in its .idx, and not used."
            )
        return index

    def _surviving(self, file: RecordFile, listed: KeyList, damage: list[Damage]) -> KeyList:
        """Keep the listed records that lie outside the damage, and report the others."""
        if not damage:
            return listed
        is_cut = damage[-1].end == file.size
        edges = [edge for one in damage for edge in (one.start, one.end)]
        is_lost = np.searchsorted(edges[:-1] if is_cut else edges, listed.offsets, side="right") % 2 == 1
        self.findings.bad += [
            BadRecord(str(file.path), key, "its bytes are damaged or missing")
            for key in listed.keys[is_lost].tolist()
        ]
        return KeyList(listed.keys[~is_lost], listed.offsets[~is_lost])
