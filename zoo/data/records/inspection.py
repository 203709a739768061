"""Decodes every record of a set, and sums up what it holds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from zoo.data.decode.bit_depth import BrightnessStats
from zoo.data.decode.pictures import Picture, UndecodableError, open_picture
from zoo.data.decode.pillow_images import heif_kind
from zoo.data.records.pack_files import PackFiles, source_names
from zoo.data.records.recovery import BadRecord, Record, RecoveredRecords
from zoo.data.samples import LABEL_LIMIT
from zoo.data.samples.digest import image_hash
from zoo.data.samples.duplicates import Duplicates, warnings_about
from zoo.data.sources.layout import has_role
from zoo.system.parallel import map_in_order
from zoo.system.progress import progress

_SIGNATURES = {
    b"\xff\xd8": "jpg",
    b"\x89P": "png",
    b"RI": "webp",
    b"BM": "bmp",
    b"GI": "gif",
    b"II": "tif",
    b"MM": "tif",
}


class Checked(NamedTuple):
    """A bad record has a ``fault`` and no ``picture``."""

    record: Record
    content: bytes
    picture: Picture | None = None
    fault: str = ""
    brightest: int = 255
    # Its classes
    labels: Sequence[int] = ()

    @property
    def ending(self) -> str:
        if self.fault:
            return "bad"
        return heif_kind(self.content) or _SIGNATURES.get(self.content[:2], "ppm")


class Inspection:
    def __init__(self, records: RecoveredRecords) -> None:
        self._records = records
        self._labels, self._sizes, self._formats = Counter[int](), Counter[tuple[int, int]](), Counter[str]()
        self._brightness, self._duplicates = BrightnessStats(), Duplicates()
        self._source_names = cache(source_names)
        self._is_for_validation = {
            file: has_role(PackFiles.of(file.path).prefix.name, "val", "test") for file in records.files
        }

    def check_all(self, workers: int | None) -> Iterator[Checked]:
        check = partial(_check, records=self._records)
        with (
            progress("Decoding", len(self._records), "records") as advance,
            closing(map_in_order(check, self._records, workers, per_task=8, weigh=_bytes_in)) as results,
        ):
            for number, checked in enumerate(results):
                self._count(checked, number)
                advance(1)
                yield checked

    def summary(self) -> dict[str, Any]:
        records = self._records
        labels = range(len(records.classes)) if records.classes else sorted(self._labels)
        dark, duplicates = self._brightness.warning(), self._duplicates.found(self._name_of)
        return {
            "files": [str(file.path) for file in records.files],
            "bytes": sum(file.size for file in records.files),
            "records": self._sizes.total() + len(records.bad),
            "good": self._sizes.total(),
            "classes": [
                {"label": n, "name": records.class_name(n), "records": self._labels[n]} for n in labels
            ],
            "formats": dict(self._formats.most_common()),
            **{side: self._spread(axis) for axis, side in enumerate(("width", "height"))},
            "bad": [one._asdict() for one in records.bad],
            "problems": records.problems,
            "duplicates": [one._asdict() for one in duplicates],
            "warnings": ([dark] if dark else []) + warnings_about(duplicates, "--json has the others."),
            "notes": records.notes,
        }

    def _name_of(self, number: int) -> str:
        """Name a record by its place, with the file that it was packed from."""
        record = self._records[number]
        source = self._source_names(record.file.path).get(record.key)
        return f"record {record.key} of {record.file.path}" + (f" ({source})" if source else "")

    def _count(self, checked: Checked, number: int) -> None:
        record, picture = checked.record, checked.picture
        if picture is None:
            self._records.bad.append(BadRecord(str(record.file.path), record.key, checked.fault))
            return
        self._labels.update(checked.labels)
        self._duplicates.add(
            image_hash(checked.content), self._is_for_validation[record.file], checked.labels, number
        )
        self._sizes[picture.size] += 1
        self._brightness.add(picture.peak, checked.brightest)
        self._formats[f"{'grey' if picture.channels == 1 else 'colour'} {checked.ending}"] += 1

    def _spread(self, axis: int) -> dict[str, int] | None:
        if not self._sizes:
            return None
        sides = np.repeat([size[axis] for size in self._sizes], list(self._sizes.values()))
        return {"min": int(sides.min()), "median": int(np.median(sides)), "max": int(sides.max())}


def _check(record: Record, records: RecoveredRecords) -> Checked:
    content, classes = b"", len(records.classes or ()) or LABEL_LIMIT
    try:
        content = record.file.image_at(record.offset)
        picture = open_picture(content, records.window)
        brightest = picture.verify()
    except UndecodableError as error:
        return Checked(record, content, fault=str(error))
    labels = records.classes_of(record)
    for label in labels:
        if not (0 <= label < classes and label == int(label)):
            fault = f"its label, {label:g}, is no class from 0 to {classes - 1}"
            return Checked(record, content, fault=fault)
    return Checked(record, content, picture, brightest=brightest, labels=[*map(int, labels)])


def _bytes_in(checked: Checked) -> int:
    """Estimate what a result holds. Only a JPEG is not kept decoded."""
    width, height = checked.picture.size if checked.picture and checked.ending != "jpg" else (0, 0)
    return len(checked.content) + 4 * width * height
