"""Reads anything that can be packed where it lies."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from zoo.data.samples import USUAL_FILE_BYTES, Dataset
from zoo.data.sources.detect import name_of, read_sources
from zoo.data.sources.labels import LabelColumn
from zoo.data.sources.layout import has_role
from zoo.data.sources.listing import Item, Listing
from zoo.data.sources.options import SourceOptions
from zoo.data.sources.walk import subfolders
from zoo.errors import ZooError
from zoo.system.storage import writing_to

log = logging.getLogger(__name__)


class _ListedSource(Listing):
    """A listing in the temporary folder. Another process lists the source again."""

    def __init__(self, sources: Sequence[Path], options: SourceOptions, known: Sequence[str]) -> None:
        self._arguments, scratch = (sources, options, known), Path(tempfile.gettempdir())
        self.source = sources[0]
        with writing_to(scratch, "set TMPDIR to another folder"):
            super().__init__(scratch, LabelColumn(name_of(sources), options, known=known))
            self.found = read_sources(sources, self)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return _ListedSource, self._arguments


class ListedImages(Dataset):
    """One set of a source."""

    def __init__(self, listing: _ListedSource, part: int) -> None:
        self._listing, found, name = listing, listing.found, listing.labels.origin
        self._part, self._positions = part, found.parts[part]
        if not len(self._positions):
            raise ZooError(f"{name} has no labelled images. Pass a folder with one subfolder for each class.")
        super().__init__(name, found.labels.of_rows(self._positions), found.labels.classes)
        self.encoded_size, self.left_out = len(self) * USUAL_FILE_BYTES, dict(self._listing.skipped)

    def describe(self, index: int) -> str:
        return f"{self._item(index).name} in {self.name}"

    def file_name(self, index: int) -> str:
        item = self._item(index)
        return item.file if item.size is None else item.name

    def unique_name(self, index: int) -> str:
        return self._item(index).path_in(self._listing.source, self._part)

    def encoded(self, index: int) -> bytes:
        return self._listing.read(self._item(index))

    def _item(self, index: int) -> Item:
        return self._listing[int(self._positions[index])]


def listed_sets(sources: Sequence[Path], options: SourceOptions, known: Sequence[str] = ()) -> list[Dataset]:
    """Give a source's training set, and its validation set if it has one."""
    listing = _ListedSource(sources, options, known)
    return [ListedImages(listing, part) for part in range(len(listing.found.parts))]


def listed_set(
    sources: Sequence[Path], options: SourceOptions, known: Sequence[str], validating: bool
) -> Dataset:
    """Of a source with two sets, give the one for training, or with ``validating`` the other."""
    if validating:
        _require_validation_set(sources[0])
    sets = listed_sets(sources, options, known)
    if len(sets) > 1:
        log.info(f"Using the {'validation' if validating else 'training'} set of {name_of(sources)}.")
    return sets[-1 if validating else 0]


def _require_validation_set(path: Path) -> None:
    names = subfolders(path)
    train, val, test = ([name for name in names if has_role(name, role)] for role in ("train", "val", "test"))
    if train and test and not val and len(names) == 2:
        raise ZooError(f"{path} has no validation set. Pass {path / test[0]} or {path / train[0]}.")
