"""Reads any object with ``__len__`` and ``__getitem__``, such as PyTorch's and Hugging Face's data sets."""

import hashlib
import logging
import random
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.card import ImageShape
from zoo.card.class_names import tidy
from zoo.card.pixels import Window
from zoo.data.decode.pictures import Picture, UndecodableError
from zoo.data.decode.pillow_images import pillows_errors
from zoo.data.samples import USUAL_FILE_BYTES, Dataset, inputs
from zoo.data.samples.arrays import ArrayDataset, require_finite_images
from zoo.data.samples.digest import ImagesDigest, image_hash
from zoo.data.samples.labels import Labels, read_labels
from zoo.data.sources.columns import choose_columns, image_in
from zoo.data.sources.groups import GroupColumn
from zoo.data.sources.labels import LabelColumn
from zoo.data.sources.options import SourceOptions
from zoo.errors import ZooError
from zoo.system.progress import progress
from zoo.system.storage import read_file

log = logging.getLogger(__name__)

_SAMPLES_TO_CHECK = 16
# PyTorch gives each of its workers a copy of a data set, so one need not be safe for threads.
_ONE_AT_A_TIME = threading.Lock()


def is_indexed(data: Any) -> bool:
    return hasattr(data, "__len__") and hasattr(data, "__getitem__")


class IndexedSet(Dataset):
    """Each item is (image, label), or a dict with both. An image is read only when a batch needs it."""

    may_be_cached = False  # Its transform may be random.

    def __init__(self, items: Any, window: Window | None, column: LabelColumn, groups: GroupColumn) -> None:
        if isinstance(items, Mapping):
            raise ZooError(f"Pass one of the sets {', '.join(map(repr, items))}, not the dict of them.")
        if not len(items):
            raise ZooError(f"The {type(items).__name__} is empty. Pass at least one image.")
        self._items, self.window = items, window
        self.name = f"the {type(items).__name__}"
        self._image_key, self._label_key = self._keys_of(items[0], column.options)
        column.titles = self._class_names()
        super().__init__(self.name, *read_labels(self._given_labels(), column))
        groups.titles = list(items[0]) if isinstance(items[0], Mapping) else ()
        if groups.title is not None:
            groups.cells = dict(enumerate(self._column(groups.title, "groups")))
        values = inputs.numbers_in(self._image(0))
        self.preprocessed = values is not None and values.dtype.kind == "f" and not window
        self.encoded_size = len(self) * USUAL_FILE_BYTES

    def file_name(self, index: int) -> str:
        return str(self._path(index) or self.describe(index))

    def source_path(self, index: int) -> str | None:
        path = self._path(index)
        return str(path) if path else None

    def _path(self, index: int) -> Path | None:
        """Find an image's file in a list of (path, label), such as the ``samples`` of an ImageFolder."""
        samples = getattr(self._items, "samples", self._items)
        if not isinstance(samples, list) or len(samples) != len(self):
            return None
        entry = samples[index]
        if isinstance(entry, tuple | list) and inputs.is_path(entry[0]):
            return Path(entry[0])
        return None

    def picture(self, index: int) -> Picture:
        with pillows_errors():
            image = self._image(index)
        return inputs.picture_of(image, self.window)

    def encoded(self, index: int) -> bytes:
        if self.preprocessed:
            return self.as_arrays([index]).encoded(0)
        try:
            picture = self.picture(index)
            return picture.pixels(picture.channels).tobytes()
        except UndecodableError:
            return b""

    def fingerprint(self) -> str:
        """Go by the labels alone if a transform changes the images each time that they are read."""
        if self.is_random:
            return f"{len(self)} samples, labels {hashlib.sha256(self.labels.tobytes()).hexdigest()[:12]}"
        return super().fingerprint()

    @cached_property
    def images_digest(self) -> ImagesDigest:
        """Hash the images with the usual random generators seeded, so that most transforms repeat."""
        if self.is_random and self._seeded_fingerprint() != self._seeded_fingerprint():
            files = (self._path(index) for index in range(len(self)))
            return ImagesDigest.of(image_hash(read_file(file)) for file in files if file and file.is_file())
        with _seeded_generators():
            return super().images_digest

    @cached_property
    def is_random(self) -> bool:
        if super().fingerprint() == super().fingerprint():
            return False
        log.warning(
            f"The images of {self.name} change at random, so a run cannot be repeated or resumed exactly. "
            "For that, leave its transform out, and pass augment=zoo.data.Augment(...)."
        )
        return True

    def _seeded_fingerprint(self) -> str:
        with _seeded_generators():
            return super().fingerprint()

    def common_shape(self) -> ImageShape | None:
        return self.as_arrays([0]).common_shape() if self.preprocessed else None

    def floats_to_check(self) -> NDArray[Any]:
        return self.as_arrays(range(min(len(self), _SAMPLES_TO_CHECK))).images

    def stacked(self, shape: ImageShape) -> Any:
        return _FloatsOnDemand(self, shape) if self.preprocessed else None

    def as_arrays(self, indices: Sequence[int]) -> ArrayDataset:
        values = inputs.numbers_in([self._image(index) for index in indices])
        if values is None:
            raise ZooError(
                f"The images of {self.name} are floats that differ in size. Leave its transform out."
            )
        require_finite_images(values)
        return ArrayDataset(values, Labels(np.zeros(len(values))))

    def _image(self, index: int) -> Any:
        with _ONE_AT_A_TIME:
            return inputs.taken_over(image_in(self._items[int(index)][self._image_key]))

    def _keys_of(self, item: Any, options: SourceOptions) -> tuple[Any, Any]:
        if isinstance(item, Mapping):
            titles = dict.fromkeys(item, "?")  # One item cannot show that a column holds only yes and no.
            options = SourceOptions(group=options.group)
            columns = choose_columns([titles], self.name, options, 'Call them "image" and "label".')
            return columns.image, columns.labels[0]
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise ZooError(
                f"An item of {self.name} is a {type(item).__name__}. Pass the pair (images, labels), "
                "or a data set whose items are (image, label)."
            )
        return 0, 1

    def _given_labels(self) -> list[Any]:
        """Read every label, without decoding the images if the set lists its labels."""
        if _lists_its_targets(self._items):
            return list(self._items.targets)
        return self._column(self._label_key, "labels")

    def _column(self, key: Any, content: str) -> list[Any]:
        items = self._items
        if hasattr(items, "column_names") and key in items.column_names:
            return list(items.with_format(None)[key])
        cells = []
        with progress(f"Reading the {content} of {self.name}", len(items), "images") as advance:
            for index in range(len(items)):
                cells.append(items[index][key])
                advance(1)
        return cells

    def _class_names(self) -> tuple[str, ...] | None:
        """Read the names as Hugging Face or torchvision keeps them."""
        items = self._items
        while hasattr(items, "dataset") and hasattr(items, "indices"):  # A Subset
            items = items.dataset
        features = getattr(items, "features", None)
        if isinstance(features, Mapping):
            feature = features.get(self._label_key)
            names = getattr(getattr(feature, "feature", feature), "names", None)
        else:
            names = None if getattr(items, "target_transform", None) else getattr(items, "classes", None)
        is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
        return tuple(map(tidy, names)) if names and is_list else None


@contextmanager
def _seeded_generators() -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch, and restore them afterwards."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(0)
        stack.callback(np.random.set_state, np.random.get_state())
        np.random.seed(0)
        torch = sys.modules.get("torch")
        if torch:
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(0)
        yield


def _lists_its_targets(items: Any) -> bool:
    """Say whether it is one of torchvision's sets, whose items have just the labels in ``targets``.

    A subclass may give others.
    """
    is_torchvisions = type(items).__module__.startswith("torchvision.") and hasattr(items, "targets")
    is_usual = type(items).__name__ != "QMNIST"  # Its targets are a table.
    return is_torchvisions and is_usual and not getattr(items, "target_transform", None)


class _FloatsOnDemand:
    """Stands in for the array of all preprocessed images."""

    def __init__(self, source: IndexedSet, shape: ImageShape) -> None:
        self._source, self._shape = source, shape
        self.take(np.zeros(1, np.int64), axis=0)  # It refuses another shape.

    def take(self, indices: NDArray[np.int64], axis: int) -> Any:
        return self._source.as_arrays(indices.tolist()).stacked(self._shape)
