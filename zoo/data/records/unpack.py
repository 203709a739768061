"""Writes records out as image files, in one folder for each class."""

import re
from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path

from zoo.card import CLASSIFICATION
from zoo.data.records.inspection import Checked
from zoo.data.records.recovery import RecoveredRecords
from zoo.errors import ZooError
from zoo.system.spreadsheets import CSV_START, csv_line
from zoo.system.storage import writing_to

_UNSAFE = re.compile(r'^\.|[/\\:*?"<>|\x00-\x1f]')
_MAX_NAME_BYTES = 200


class Unpacker:
    """Writes ``CLASS/KEY.jpg``, and the bytes of a bad record as ``KEY.bad``.

    Images that may have several classes go into the folder itself, and their classes into ``labels.csv``.
    """

    def __init__(self, folder: Path, records: RecoveredRecords) -> None:
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if any(folder.iterdir()):
                raise ZooError(f"{folder} is not empty. Unpack into a new folder.")
        self._folder, self._names = folder, _folder_names(records.classes or ())
        self._records, self._by_class = records, records.task == CLASSIFICATION

    def write(self, checked: Checked) -> None:
        key, label = checked.record.key, checked.record.label
        folder = self._folder
        if not checked.fault and self._by_class:
            folder /= self._names[int(label)] if self._names else str(int(label))
        with writing_to(folder):
            folder.mkdir(exist_ok=True)
            # Files that were packed apart share keys.
            stems = chain([str(key)], (f"{key}-{number}" for number in count(2)))
            paths = (folder / f"{stem}.{checked.ending}" for stem in stems)
            path = next(path for path in paths if not path.exists())
            path.write_bytes(checked.content)
            if not checked.fault and not self._by_class:
                self._note_classes(path.name, checked.labels)

    def _note_classes(self, name: str, labels: Sequence[int]) -> None:
        """Add a row with a 0 or 1 for each class, or without names, with the class numbers."""
        classes = self._records.classes
        cells: list[object] = [",".join(map(str, labels))]
        if classes:
            cells = [int(label in labels) for label in range(len(classes))]
        with (self._folder / "labels.csv").open("ab") as file:
            if not file.tell():
                file.write(CSV_START + csv_line(["file", *(classes or ["labels"])]))
            file.write(csv_line([name, *cells]))


def _folder_names(classes: tuple[str, ...]) -> list[str]:
    """Choose folder names that stay inside the folder, and differ."""
    names: dict[str, None] = {}
    for label, name in enumerate(classes):
        safe = _UNSAFE.sub("_", name).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
        while safe in names:
            safe = f"{safe}_{label}"
        names[safe] = None
    return list(names)
