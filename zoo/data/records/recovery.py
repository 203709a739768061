"""Finds whatever records are left in ``.rec`` files, where ``Records`` would refuse them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from zoo.card import CLASSIFICATION
from zoo.card.pixels import Window
from zoo.data.records.index import KeyList, RecordIndex, images_among, read_key_list
from zoo.data.records.pack_files import Manifests, class_names_of, find_records
from zoo.data.records.recordio import RecordFile, open_files
from zoo.data.records.scan import HEADER, Damage, scan
from zoo.data.sources.label_arrays import DETECTION_LABELS, are_detection_labels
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


class RecoveredRecords:
    """The records that can be found in some files. With ``keys``, only those."""

    def __init__(
        self, paths: Sequence[PathLike], keys: Sequence[int] = (), encoding: str | None = None
    ) -> None:
        found = find_records(paths)
        self.files = open_files(found)
        self.bad: list[BadRecord] = []
        # What keeps a file from being used, apart from single records
        self.problems: list[str] = []
        self.notes: list[str] = []
        self._indexes = [self._index(file) for file in self.files]
        self.classes: tuple[str, ...] | None = None
        self.window: Window | None = None
        self.task = CLASSIFICATION
        if are_detection_labels(record.file.labels_at(record.offset) for record in self):
            self.problems.append(f"{found[0]} {DETECTION_LABELS}")
        try:
            manifests = Manifests(found)
            self.task, self.window = manifests.task, manifests.window
            self.classes = class_names_of(found, encoding)
            manifests.check_sizes()
        except ZooError as error:
            self.problems.append(str(error))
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
                return Record(file, *(column[number].item() for column in index))
            number -= len(index.keys)
        raise IndexError(number)

    def classes_of(self, record: Record) -> list[float]:
        """Give a record's class number, or those of all the classes that it says yes to."""
        if self.task == CLASSIFICATION:
            return [record.label]
        return [number for number, flag in enumerate(record.file.labels_at(record.offset)) if flag]

    def class_name(self, label: int) -> str:
        return self.classes[label] if self.classes else str(label)

    def _select(self, keys: Sequence[int]) -> None:
        self._indexes = [
            RecordIndex._make(one[np.isin(index.keys, keys)] for one in index) for index in self._indexes
        ]
        self.bad = [one for one in self.bad if one.key in keys]
        if missing := set(keys) - {one.key for one in self} - {one.key for one in self.bad}:
            raise ZooError(
                f"No record has the key {min(missing)}. The keys are the first column of the .idx."
            )

    def _index(self, file: RecordFile) -> RecordIndex:
        with reading(file.path):
            runs = list(scan(file))
        damage = [run for run in runs if isinstance(run, Damage)]
        headers = np.concatenate([np.empty(0, HEADER), *(run for run in runs if not isinstance(run, Damage))])
        self.problems += [
            f"{file.path} is damaged from byte {one.start:,} to {one.end:,}: {one.reason}." for one in damage
        ]
        if not len(headers):
            self.problems.append(f"{file.path} holds no records. Pass a .rec file.")
            return images_among(headers, None, file.path)[0]
        try:
            listed = read_key_list(file.path)
            if listed and damage:
                listed = self._surviving(file, listed, damage)
            index, unlisted = images_among(headers, listed, file.path)
        except ZooError as error:
            self.problems.append(str(error))
            return images_among(headers, None, file.path)[0]
        if listed is None:
            self.notes.append(f"{file.path} has no .idx. It can be read without.")
        if unlisted:
            self.notes.append(f"{unlisted:,} records of {file.path} are not in its .idx, and not used.")
        return index

    def _surviving(self, file: RecordFile, listed: KeyList, damage: list[Damage]) -> KeyList:
        """Keep the listed records that lie outside the damage, and report the others."""
        is_cut = damage[-1].end == file.size
        edges = [edge for one in damage for edge in (one.start, one.end)]
        is_lost = np.searchsorted(edges[:-1] if is_cut else edges, listed.offsets, side="right") % 2 == 1
        self.bad += [
            BadRecord(str(file.path), key, "its bytes are damaged or missing")
            for key in listed.keys[is_lost].tolist()
        ]
        return KeyList(listed.keys[~is_lost], listed.offsets[~is_lost])
