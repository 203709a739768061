"""Reads anything that can be packed where it lies, for a single pass."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from zoo.data.packing.api import read_source
from zoo.data.packing.layout import has_role
from zoo.data.packing.listing import Found, Item, Listing
from zoo.data.packing.options import Options, PackReport
from zoo.data.pictures import Picture, open_picture
from zoo.data.sources import USUAL_FILE_BYTES, Source
from zoo.data.walk import subfolders
from zoo.errors import ZooError

log = logging.getLogger(__name__)


class _ListedImages(Source):
    def __init__(self, name: str, listing: Listing, found: Found) -> None:
        self._listing, self._read, self._positions = listing, found.read, found.parts[-1]
        super().__init__(name, found.labels[self._positions], found.classes)
        self.encoded_size = len(self) * USUAL_FILE_BYTES

    def describe(self, index: int) -> str:
        return f"{self._item(index).name} in {self.name}"

    def encoded(self, index: int) -> bytes:
        return self._read(self._item(index))

    def picture(self, index: int) -> Picture:
        return open_picture(self.encoded(index), self.window)

    def _item(self, index: int) -> Item:
        return self._listing[int(self._positions[index])]


@contextmanager
def open_unpacked(path: Path) -> Iterator[tuple[Source, dict[str, str]]]:
    """Give the images, or the validation set if there is one, and what had to be skipped."""
    report, names = PackReport(), subfolders(path)
    train, val, test = ([name for name in names if has_role(name, role)] for role in ("train", "val", "test"))
    if train and test and not val and len(names) == 2:
        raise ZooError(f"{path} has no validation set. Pass {path / test[0]} or {path / train[0]}.")
    with closing(Listing(Path(tempfile.gettempdir()))) as listing:
        found = read_source(path, listing, Options(), report)
        if len(found.parts) > 1:
            log.info(f"Using the validation set of {path}.")
        if not len(found.parts[-1]):
            raise ZooError(f"{path} has no labelled images. Pass a folder with one subfolder for each class.")
        yield _ListedImages(str(path), listing, found), dict(report.skipped)
