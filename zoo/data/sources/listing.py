"""The images of a source, with their labels. They wait in temporary files, since there may be millions."""

import logging
import marshal
import os
import struct
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.data.decode.pictures import UndecodableError
from zoo.data.sources.corrections import member_name
from zoo.data.sources.groups import GroupColumn
from zoo.data.sources.labels import UNUSED, LabelColumn, NumberedLabels
from zoo.errors import ZooError
from zoo.system.outputs import SHEET_MARK
from zoo.system.progress import progress

log = logging.getLogger(__name__)

Positions = NDArray[np.int32]
# What a record can hold, beside its header and labels
_MAX_IMAGE_BYTES = (1 << 29) - (1 << 20)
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
    # The line of a table that names it
    line: str = ""

    def path_in(self, source: Path, part: int) -> str:
        """Give the path of its own file, or else one that is made up for a file of corrections."""
        return self.file if self.size is None else member_name(source, part, self.name)


Labelled = tuple[Item, Any]


def read_item(item: Item) -> bytes:
    try:
        descriptor = os.open(item.file, os.O_RDONLY | os.O_NONBLOCK)  # A named pipe must not block.
        try:
            size = os.fstat(descriptor).st_size if item.size is None else item.size
            if size > _MAX_IMAGE_BYTES:
                raise UndecodableError(f"it has {size:,} bytes, more than a record can hold")
            content = os.pread(descriptor, size, item.offset)
        finally:
            os.close(descriptor)
    except (OSError, ValueError) as error:
        raise UndecodableError(str(getattr(error, "strerror", error)).lower()) from error
    if SHEET_MARK.encode() in content[:_WITHIN_HEADER]:
        raise UndecodableError("it is a contact sheet")
    return content


class Found(NamedTuple):
    """What a reader made of a source. ``labels`` has one entry for each item of the listing."""

    labels: NumberedLabels
    # The items for training and, if the source has one, for validation
    parts: list[Positions]
    is_sorted: bool = False
    has_own_keys: bool = False


class Listing:
    """What every reader fills. Items are added until ``finish``. After that, any thread may read them.

    ``labels`` starts empty, and says how the source is to be read.
    """

    def __init__(self, scratch: Path, labels: LabelColumn) -> None:
        with ExitStack() as stack:
            self._items, self._places, self._images = (
                stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in range(3)
            )
            self.close = weakref.finalize(self, stack.pop_all().close)
        self.labels, self.options = labels, labels.options
        self.groups = GroupColumn(labels.origin, self.options.group)
        self._parts = array("b")
        self._size = 0
        # As a ``PackReport`` has them
        self.skipped: list[tuple[str, str]] = []
        self.passed_over = Counter[str]()

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, position: int) -> Item:
        start, size = _PLACE.unpack(os.pread(self._places.fileno(), _PLACE.size, position * _PLACE.size))
        return Item._make(marshal.loads(os.pread(self._items.fileno(), size, start)))

    def add(self, item: Item, part: int = 0) -> None:
        """Add an image to a set: 0 for training, 1 for validation."""
        size = self._items.write(marshal.dumps(tuple(item)))
        self._places.write(_PLACE.pack(self._size, size))
        self._parts.append(part)
        self._size += size

    def add_labelled(self, item: Item, label: Any, part: int = 0) -> None:
        is_own_file = item.size is None
        self.labels.add(label, (part, item.file) if is_own_file else None)
        self.add(item, part)

    def of_shards(self, sets: Sequence[Sequence[Path]], read: Callable[[Path], Iterable[Labelled]]) -> Found:
        """List the shards of each set, from which ``read`` gives the images with their labels."""
        with progress(f"Reading {self.labels.origin}", None, "images") as advance:
            for part, shards in enumerate(sets):
                for item, label in chain.from_iterable(map(read, shards)):
                    self.add_labelled(item, label, part)
                    advance(1)
        return self.numbered()

    def skip(self, name: str, reason: str) -> None:
        self.skipped.append((name, reason))
        log.warning(f"Skipped {name}: {reason}.")

    def keep(self, name: str, content: bytes) -> Item:
        """Store an image from a source that can only be read in order."""
        offset = self._images.tell()
        return Item(name, "", offset, self._images.write(content))

    def read(self, item: Item) -> bytes:
        return read_item(item) if item.file else os.pread(self._images.fileno(), item.size or 0, item.offset)

    def finish(self) -> None:
        for file in (self._items, self._places, self._images):
            file.flush()

    def numbered(self) -> Found:
        """Finish a listing in which every item was added with its label."""
        labels = self.labels.read()
        self.finish()
        for row, problem in self.labels.problems.items():
            self.skip(self[row].line or self[row].name, problem)
        part_of = np.where(labels.numbers == UNUSED, UNUSED, self._parts)
        parts = [np.flatnonzero(part_of == part).astype(np.int32) for part in range(max(self._parts) + 1)]
        if not all(map(len, parts)):
            raise ZooError(f"One of the two sets in {self.labels.origin} has no labels. Pass only the other.")
        return Found(labels, parts)
