"""Writes records out as image files, in one folder for each class."""

import re
from itertools import chain, count
from pathlib import Path

from zoo.data.inspection import Checked
from zoo.data.salvage import Salvage
from zoo.errors import ZooError
from zoo.system.storage import writing_to

_UNSAFE = re.compile(r'^\.|[/\\:*?"<>|\x00-\x1f]')
_MAX_NAME_BYTES = 200


class Unpacker:
    """Writes ``CLASS/KEY.jpg``, and the bytes of a bad record as ``KEY.bad``."""

    def __init__(self, folder: Path, records: Salvage) -> None:
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if any(folder.iterdir()):
                raise ZooError(f"{folder} is not empty. Unpack into a new folder.")
        self._folder, self._names = folder, _folder_names(records.classes or ())

    def write(self, checked: Checked) -> None:
        key, label = checked.record.key, checked.record.label
        folder = self._folder
        if not checked.fault:
            folder /= self._names[int(label)] if self._names else str(int(label))
        with writing_to(folder):
            folder.mkdir(exist_ok=True)
            # Files that were packed apart share keys.
            stems = chain([str(key)], (f"{key}-{number}" for number in count(2)))
            paths = (folder / f"{stem}.{checked.ending}" for stem in stems)
            next(path for path in paths if not path.exists()).write_bytes(checked.content)


def _folder_names(classes: tuple[str, ...]) -> list[str]:
    """Choose folder names that stay inside the folder, and differ."""
    names: dict[str, None] = {}
    for label, name in enumerate(classes):
        safe = _UNSAFE.sub("_", name).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
        while safe in names:
            safe = f"{safe}_{label}"
        names[safe] = None
    return list(names)
