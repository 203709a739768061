"""What the loader reads: labelled images that can be fetched by position."""

import copy
import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from zoo.card import CLASSIFICATION, MULTI_LABEL, ImageShape
from zoo.card.class_names import listed, positions
from zoo.card.pixels import Window
from zoo.data.decode.bit_depth import BrightnessStats
from zoo.data.decode.pictures import Picture, UndecodableError, open_picture
from zoo.data.samples.digest import ImagesDigest, image_hash
from zoo.data.sources.class_numbers import LABEL_LIMIT as LABEL_LIMIT
from zoo.data.sources.labels import flag_count
from zoo.errors import ZooError
from zoo.system.progress import progress

log = logging.getLogger(__name__)

USUAL_FILE_BYTES = 100_000


class Dataset(ABC):
    """``labels`` holds a class number for each image; in a multi-label set, a row of 0 and 1."""

    # Bytes of encoded images; 0 where there is nothing to decode.
    encoded_size = 0
    # Whether the images are floats that go to the network as they are.
    preprocessed = False
    # How images of more than 8 bits are read, or were when they were packed
    window: Window | None = None
    # Whether an image is the same each time that it is read
    may_be_cached = True
    # What ``reopen`` needs to open the set again, if it lies in files
    address: dict[str, Any] | None = None
    # If a split made the set: for each image, a number that it shares with its group and its near-duplicates
    groups: NDArray[Any] | None = None

    def __init__(self, name: str, labels: NDArray[Any], classes: tuple[str, ...] | None = None) -> None:
        self.name, self.classes = name, classes
        # What a reader calls it, who may not know that it was packed into the cache
        self.title = name
        # What had to be left out of the set, with the reason
        self.left_out: dict[str, str] = {}
        if labels.ndim == 1 and not _are_class_numbers(labels).all():
            index = int(np.argmin(_are_class_numbers(labels)))
            raise ZooError(
                f"The label of {self.describe(index)} is {labels[index]:g}. "
                "Label the images with class numbers, counting from 0."
            )
        self.labels: NDArray[Any] = labels.astype(np.int32 if labels.ndim == 1 else np.uint8)
        if classes:
            self.check_labels(len(classes), "Number the labels from 0, or complete the list of class names.")

    @property
    def is_random(self) -> bool:
        """Whether its images have been seen to change from one reading to the next."""
        return False

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_multi_label(self) -> bool:
        return self.labels.ndim == 2

    @property
    def task(self) -> str:
        return MULTI_LABEL if self.is_multi_label else CLASSIFICATION

    @property
    def num_classes(self) -> int:
        if self.classes:
            return len(self.classes)
        return self.labels.shape[1] if self.is_multi_label else int(self.labels.max()) + 1

    def class_sizes(self, num_classes: int) -> NDArray[np.int64]:
        """Count the images of each class."""
        labels = np.nonzero(self.labels)[1] if self.is_multi_label else self.labels
        return np.bincount(labels, minlength=num_classes)

    def check_labels(
        self, num_classes: int, remedy: str = "Number the labels from 0, or raise the class count."
    ) -> None:
        if self.is_multi_label:
            beyond = np.argwhere(self.labels[:, num_classes:]) + np.array([0, num_classes])
            index, label = beyond[0] if len(beyond) else (0, 0)
        else:
            index, label = self.labels.argmax(), self.labels.max()
        if label >= num_classes:
            raise ZooError(
                f"There are {num_classes} classes, 0 to {num_classes - 1}, but {self.describe(int(index))} "
                f"has label {label}. {remedy}"
            )

    def relabelled(self, classes: Sequence[str], owner: str, remedy: str) -> "Dataset":
        """Give the same images, labelled by where their class names stand in ``classes``."""
        own = self.classes or ()
        places = positions(own, classes)
        occurring = np.flatnonzero(self.class_sizes(len(own)))
        if unknown := [own[label] for label in occurring if places[label] is None]:
            raise ZooError(
                f"{self.name} has classes that {owner} lacks: {listed(unknown)}. "
                f"The classes of {owner} are {listed(classes)}. {remedy}"
            )
        return self.renumbered([place or 0 for place in places], tuple(classes))

    def renumbered(self, numbers: Sequence[int], classes: tuple[str, ...] | None) -> "Dataset":
        """Give the same images, with ``numbers[label]`` in the place of each label."""
        other, table = copy.copy(self), np.array(numbers, np.int32)
        other.classes = classes
        if self.is_multi_label:
            rows, labels = np.nonzero(self.labels)
            other.labels = np.zeros((len(self), len(classes or ()) or flag_count(numbers)), np.uint8)
            other.labels[rows, table[labels]] = 1
        else:
            other.labels = table[self.labels]
        return other

    def as_flags(self, num_classes: int) -> "Dataset":
        """Give the same images with a row of that many 0 and 1 for each."""
        self.check_labels(num_classes)
        other = copy.copy(self)
        other.labels = np.zeros((len(self), num_classes), np.uint8)
        if self.is_multi_label:
            other.labels[:, : self.labels.shape[1]] = self.labels[:, :num_classes]
        else:
            other.labels[np.arange(len(self)), self.labels] = 1
        return other

    def with_window(self, window: Window | None) -> "Dataset":
        """Give the same images with that window, unless they have one of their own."""
        if self.window or not window:
            return self
        other = copy.copy(self)
        other.window = window
        return other

    def some_pictures(self, count: int) -> Iterator[Picture]:
        """Open that many images from all over the set. A bad one is dealt with when a batch needs it."""
        for index in np.unique(np.linspace(0, len(self) - 1, count, dtype=int)):
            with suppress(UndecodableError):
                yield self.picture(index)

    def with_all_flags(self, num_classes: int | None) -> "Dataset":
        """Give the set with a 0 or 1 for each class, if it turns out to store those."""
        return self

    def run_sanity_checks(self) -> None:
        """Warn of images that are nearly black."""
        warning = self._brightness(8).warning()
        if warning:
            log.warning(f"In a sample of {self.name}, {warning}")

    def low_bit_depth(self) -> int | None:
        """Give the highest value of 16-bit images that come out nearly black for lack of a window."""
        return self._brightness(32).low_bit_depth()

    def _brightness(self, count: int) -> BrightnessStats:
        brightness = BrightnessStats()
        if self.preprocessed:
            return brightness
        for picture in self.some_pictures(count):
            with suppress(UndecodableError):
                brightest = picture.verify()
                brightness.add(picture.peak, brightest)
        return brightness

    def digest(self) -> str:
        """Identify the set by all its labels and the content of all its images."""
        digest = xxhash.xxh3_64(f"{self.images_digest} {self.labels.shape}".encode())
        digest.update(self.labels.tobytes())
        return f"{len(self)} samples, {digest.hexdigest()}"

    @cached_property
    def images_digest(self) -> ImagesDigest:
        return ImagesDigest.of(self.image_hashes(range(len(self))))

    def image_hashes(self, indices: Sequence[int]) -> Iterator[int]:
        """Hash each image as it is stored. One that cannot be read counts as empty."""
        with progress(f"Hashing {self.title}", len(indices), "images") as advance:
            for index in indices:
                try:
                    yield image_hash(self.encoded(index))
                except UndecodableError:
                    yield image_hash(b"")
                advance(1)

    def fingerprint(self) -> str:
        """Identify the set by its labels and 32 images, as the checkpoints of earlier releases do."""
        digest = hashlib.sha256(self.labels.tobytes())
        for index in np.linspace(0, len(self) - 1, 32, dtype=int):
            digest.update(self.encoded(index))
        return f"{len(self)} samples, {digest.hexdigest()[:12]}"

    def stacked(self, shape: ImageShape) -> Any:
        """Give all images as one array, if the source already holds them in this shape."""
        return None

    def common_shape(self) -> ImageShape | None:
        """Give the shape of the images, if the source holds them as arrays of one shape."""
        return None

    def floats_to_check(self) -> NDArray[Any]:
        """Give all or some of the images of a preprocessed source."""
        return np.zeros(1)

    def describe(self, index: int) -> str:
        """Name a sample for a message."""
        return f"sample {index} of {self.name}"

    def file_name(self, index: int) -> str:
        """Name the file that a sample came from, or else the sample."""
        return self.describe(index)

    def unique_name(self, index: int) -> str:
        """Name a sample so that no sample of another set has that name, for a file of corrections."""
        return self.file_name(index)

    def labels_of(self, index: int) -> list[int]:
        """Give the numbers of a sample's classes."""
        if self.is_multi_label:
            return np.flatnonzero(self.labels[index]).tolist()
        return [int(self.labels[index])]

    def source_path(self, index: int) -> str | None:
        """Give the path of a sample's file as its source spells it, if it has one."""
        return None

    @abstractmethod
    def encoded(self, index: int) -> bytes:
        """Give an image as the source stores it."""

    def picture(self, index: int) -> Picture:
        return open_picture(self.encoded(index), self.window)


def _are_class_numbers(labels: NDArray[Any]) -> NDArray[np.bool_]:
    with np.errstate(invalid="ignore"):
        return (labels >= 0) & (labels < LABEL_LIMIT) & (labels == np.floor(labels))
