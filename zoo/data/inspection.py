"""Decodes every record of a set, and sums up what it holds."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from zoo.card.pixels import Window
from zoo.data.darkness import Darkness
from zoo.data.pictures import Picture, UndecodableError, open_picture
from zoo.data.salvage import BadRecord, Record, Salvage
from zoo.data.sources import LABEL_LIMIT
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

    @property
    def ending(self) -> str:
        return "bad" if self.fault else _SIGNATURES.get(self.content[:2], "ppm")


class Inspection:
    def __init__(self, records: Salvage) -> None:
        self._records = records
        self._labels, self._sizes, self._formats = Counter[int](), Counter[tuple[int, int]](), Counter[str]()
        self._darkness = Darkness()

    def check_all(self, workers: int | None) -> Iterator[Checked]:
        check = partial(
            _check, classes=len(self._records.classes or ()) or LABEL_LIMIT, window=self._records.window
        )
        with (
            progress("Decoding", len(self._records), "records") as advance,
            closing(map_in_order(check, self._records, workers, per_task=8, weigh=_bytes_in)) as results,
        ):
            for checked in results:
                self._count(checked)
                advance(1)
                yield checked

    def summary(self) -> dict[str, Any]:
        records, findings = self._records, self._records.findings
        labels = range(len(records.classes)) if records.classes else sorted(self._labels)
        dark = self._darkness.warning()
        return {
            "files": [str(file.path) for file in records.files],
            "bytes": sum(file.size for file in records.files),
            "records": self._labels.total() + len(findings.bad),
            "good": self._labels.total(),
            "classes": [
                {"label": n, "name": records.class_name(n), "records": self._labels[n]} for n in labels
            ],
            "formats": dict(self._formats.most_common()),
            **{side: self._spread(axis) for axis, side in enumerate(("width", "height"))},
            "bad": [one._asdict() for one in findings.bad],
            "problems": findings.problems,
            "warnings": [dark] if dark else [],
            "notes": findings.notes,
        }

    def _count(self, checked: Checked) -> None:
        record, picture = checked.record, checked.picture
        if picture is None:
            self._records.findings.bad.append(BadRecord(str(record.file.path), record.key, checked.fault))
            return
        self._labels[int(record.label)] += 1
        self._sizes[picture.size] += 1
        self._darkness.add(picture.peak, checked.brightest)
        self._formats[f"{'grey' if picture.channels == 1 else 'colour'} {checked.ending}"] += 1

    def _spread(self, axis: int) -> dict[str, int] | None:
        if not self._sizes:
            return None
        sides = np.repeat([size[axis] for size in self._sizes], list(self._sizes.values()))
        return {"min": int(sides.min()), "median": int(np.median(sides)), "max": int(sides.max())}


def _check(record: Record, classes: int, window: Window | None) -> Checked:
    content = b""
    try:
        content = record.file.image_at(record.offset)
        picture = open_picture(content, window)
        brightest = picture.verify()
    except UndecodableError as error:
        return Checked(record, content, fault=str(error))
    if not (record.label.is_integer() and 0 <= record.label < classes):
        return Checked(
            record, content, fault=f"its label, {record.label:g}, is no class from 0 to {classes - 1}"
        )
    return Checked(record, content, picture, brightest=brightest)


def _bytes_in(checked: Checked) -> int:
    """Estimate what a result holds. Only a JPEG is not kept decoded."""
    width, height = checked.picture.size if checked.picture and checked.ending != "jpg" else (0, 0)
    return len(checked.content) + 4 * width * height
