"""RecordIO files of labelled images, read at random."""

import bisect
import os
import resource
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import numpy as np

from zoo.data import recordio
from zoo.data.pack_files import check_against_manifests, class_names_of, find_records, window_of
from zoo.data.pictures import Picture, UndecodableError, open_picture
from zoo.data.record_index import RecordIndex, index_records
from zoo.data.sources import Source
from zoo.errors import ZooError
from zoo.system.storage import PathLike, reading

_FILES_WITHIN_USUAL_LIMIT = 256


class RecordFile:
    """One open ``.rec``. Safe to read from several threads."""

    def __init__(self, path: Path) -> None:
        if path.is_dir():
            raise ZooError(
                f"{path} is a folder. Pass a .rec file; `python -m zoo pack` makes one from a folder."
            )
        with reading(path, "Pass a .rec file."):
            self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        self._absolute_path = path.absolute()
        weakref.finalize(self, os.close, self.descriptor)
        self.size = os.fstat(self.descriptor).st_size

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return RecordFile, (self._absolute_path,)  # A descriptor means nothing in another process.

    def image_at(self, offset: int) -> bytes:
        try:
            return recordio.split_payload(recordio.read_record(self.descriptor, offset)[0])[1]
        except (recordio.DamagedRecordError, OSError) as error:
            raise UndecodableError(str(error)) from error


class Records(Source):
    """One set of images from a ``.rec`` file, a list of them, a wildcard, or the prefix of shards.

    Opening it checks the framing and label of every record. The ``.idx`` is optional. ``labels`` holds
    each image's class number, and ``classes`` their names, if ``PREFIX.classes.txt`` is there.
    """

    def __init__(self, path: PathLike | Sequence[PathLike]) -> None:
        self.paths = find_records(path)
        self._files = open_files(self.paths)
        self._keys, self._offsets, labels = zip(*map(_index_of, self._files), strict=True)
        self._starts = list(accumulate(map(len, labels), initial=0))
        check_against_manifests(self.paths)
        others = f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else ""
        super().__init__(f"{self.paths[0]}{others}", np.concatenate(labels), class_names_of(self.paths))
        self.encoded_size = sum(file.size for file in self._files)
        self.window = window_of(self.paths)

    def describe(self, index: int) -> str:
        file, position = self._place(index)
        return f"record {self._keys[file][position]} of {self.paths[file]}"

    def encoded(self, index: int) -> bytes:
        """Read the image file's bytes."""
        file, position = self._place(index)
        return self._files[file].image_at(int(self._offsets[file][position]))

    def labels_in_a_record(self) -> int:
        """Count the labels of the first record. ``labels`` has only the first of each."""
        payload, _ = recordio.read_record(self._files[0].descriptor, int(self._offsets[0][0]))
        return max(1, recordio.IMAGE_HEADER.unpack_from(payload)[0])

    def picture(self, index: int) -> Picture:
        return open_picture(self.encoded(index), self.window)

    def _place(self, index: int) -> tuple[int, int]:
        file = bisect.bisect_right(self._starts, index) - 1
        return file, index - self._starts[file]


def _index_of(file: RecordFile) -> RecordIndex:
    with reading(file.path, "Pass a .rec file."):
        return index_records(file.path, file.descriptor)


def open_files(paths: Sequence[Path]) -> list[RecordFile]:
    # The usual soft limit, 1,024, is also a usual number of shards.
    if len(paths) > _FILES_WITHIN_USUAL_LIMIT:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return [RecordFile(path) for path in paths]
