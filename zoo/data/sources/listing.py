"""The images to pack. Only their labels are in memory; the rest waits in temporary files."""

import marshal
import os
import struct
import tempfile
import weakref
from array import array
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.data.decode.pictures import UndecodableError
from zoo.data.records.recordio import MAX_IMAGE_BYTES
from zoo.data.samples import flag_count
from zoo.system.outputs import SHEET_MARK

Positions = NDArray[np.int32]
_PLACE = struct.Struct("<qi")
_WITHIN_HEADER = 256


class Item(NamedTuple):
    """An image file, or with a ``size`` a range of bytes in an archive. ``name`` is for people.

    Without a ``file``, the listing keeps the bytes itself.
    """

    name: str
    file: str
    offset: int = 0
    size: int | None = None
    key: int | None = None
    more_labels: tuple[float, ...] = ()


def read_item(item: Item) -> bytes:
    try:
        descriptor = os.open(item.file, os.O_RDONLY | os.O_NONBLOCK)  # A named pipe must not block.
        try:
            size = os.fstat(descriptor).st_size if item.size is None else item.size
            if size > MAX_IMAGE_BYTES:
                raise UndecodableError(f"it has {size:,} bytes, more than a record can hold")
            content = os.pread(descriptor, size, item.offset)
        finally:
            os.close(descriptor)
    except (OSError, ValueError) as error:
        raise UndecodableError(str(getattr(error, "strerror", error)).lower()) from error
    if SHEET_MARK.encode() in content[:_WITHIN_HEADER]:
        raise UndecodableError("it is a contact sheet")
    return content


class Listing:
    """Items are added, then ``finish`` gives their labels. After that, any thread may read them."""

    def __init__(self, scratch: Path) -> None:
        with ExitStack() as stack:
            self._items, self._places, self._images = (
                stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in range(3)
            )
            self.close = weakref.finalize(self, stack.pop_all().close)
        self._labels, self._size = array("i"), 0

    def __len__(self) -> int:
        return len(self._labels)

    def add(self, item: Item, label: int) -> None:
        size = self._items.write(marshal.dumps(tuple(item)))
        self._places.write(_PLACE.pack(self._size, size))
        self._labels.append(label)
        self._size += size

    def keep(self, name: str, content: bytes) -> Item:
        """Store an image from a source that can only be read in order."""
        offset = self._images.tell()
        return Item(name, "", offset, self._images.write(content))

    def read(self, item: Item) -> bytes:
        return read_item(item) if item.file else os.pread(self._images.fileno(), item.size or 0, item.offset)

    def finish(self) -> NDArray[np.int32]:
        for file in (self._items, self._places, self._images):
            file.flush()
        return np.frombuffer(self._labels, np.int32)

    def __getitem__(self, position: int) -> Item:
        start, size = _PLACE.unpack(os.pread(self._places.fileno(), _PLACE.size, position * _PLACE.size))
        return Item._make(marshal.loads(os.pread(self._items.fileno(), size, start)))


class Found(NamedTuple):
    """What a reader made of a source. ``labels`` has one entry for each item of the listing."""

    labels: NDArray[np.int32]
    classes: tuple[str, ...] | None
    # The items for training and, if the source has one, for validation
    parts: list[Positions]
    is_sorted: bool = False
    has_own_keys: bool = False
    read: Callable[[Item], bytes] = read_item
    # In a multi-label set, each of ``labels`` is a place in this list of sets of classes.
    label_sets: Sequence[Sequence[int]] | None = None

    def classes_of(self, label: int) -> Sequence[int]:
        return [label] if self.label_sets is None else self.label_sets[label]

    def flag_count(self) -> int:
        """Count the classes of a multi-label set."""
        highest = [len(self.classes) - 1] if self.classes else chain.from_iterable(self.label_sets or ())
        return flag_count(highest)

    def as_multi_label(self) -> "Found":
        if self.label_sets is not None:
            return self
        return self._replace(label_sets=[[label] for label in range(int(self.labels.max()) + 1)])


def all_of(listing: Listing) -> list[Positions]:
    return [np.arange(len(listing), dtype=np.int32)]
