"""What the loader reads: labelled images that can be fetched by position."""

import copy
import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.card import ImageShape
from zoo.card.class_names import listed, positions
from zoo.card.pixels import Window
from zoo.data.darkness import Darkness
from zoo.data.pictures import Picture, UndecodableError
from zoo.errors import ZooError

log = logging.getLogger(__name__)

# float32, which carries labels in records and to the device, is exact up to here.
LABEL_LIMIT = 1 << 24
USUAL_FILE_BYTES = 100_000
ONLY_THE_FIRST_LABEL = "Training and evaluation use only the first, as the image's class number."


def are_class_numbers(labels: NDArray[Any]) -> NDArray[np.bool_]:
    with np.errstate(invalid="ignore"):
        return (labels >= 0) & (labels < LABEL_LIMIT) & (labels == np.floor(labels))


class Source(ABC):
    # Bytes of encoded images; 0 where there is nothing to decode.
    encoded_size = 0
    # Whether the images are floats that go to the network as they are.
    preprocessed = False
    # How images of more than 8 bits are read, or were when they were packed
    window: Window | None = None

    def __init__(self, name: str, labels: NDArray[Any], classes: tuple[str, ...] | None = None) -> None:
        self.name, self.classes = name, classes
        valid = are_class_numbers(labels)
        if not valid.all():
            index = int(np.argmin(valid))
            raise ZooError(
                f"The label of {self.describe(index)} is {labels[index]:g}. "
                "Label the images with class numbers, counting from 0."
            )
        self.labels: NDArray[np.int32] = labels.astype(np.int32)
        if classes:
            self.check_labels(len(classes), "Number the labels from 0, or complete the list of class names.")

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def num_classes(self) -> int:
        return len(self.classes) if self.classes else int(self.labels.max()) + 1

    def check_labels(
        self, num_classes: int, remedy: str = "Number the labels from 0, or raise the class count."
    ) -> None:
        index = int(self.labels.argmax())
        if self.labels[index] >= num_classes:
            raise ZooError(
                f"There are {num_classes} classes, 0 to {num_classes - 1}, but {self.describe(index)} has "
                f"label {self.labels[index]}. {remedy}"
            )

    def relabelled(self, classes: Sequence[str], owner: str, remedy: str) -> "Source":
        """Give the same images, labelled by where their class names stand in ``classes``."""
        own = self.classes or ()
        places = positions(own, classes)
        if unknown := [own[label] for label in np.unique(self.labels) if places[label] is None]:
            raise ZooError(
                f"{self.name} has classes that {owner} lacks: {listed(unknown)}. "
                f"The classes of {owner} are {listed(classes)}. {remedy}"
            )
        other = copy.copy(self)
        other.labels = np.array([place or 0 for place in places], np.int32)[self.labels]
        other.classes = tuple(classes)
        return other

    def seen_through(self, window: Window | None) -> "Source":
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

    def labels_in_a_record(self) -> int:
        return 1

    def warn_of_doubts(self) -> None:
        """Warn of labels that go unused, and of images that are nearly black."""
        if self.labels_in_a_record() > 1:
            log.warning(
                f"The records of {self.name} have {self.labels_in_a_record()} labels. {ONLY_THE_FIRST_LABEL}"
            )
        darkness = Darkness()
        for picture in () if self.preprocessed else self.some_pictures(8):
            with suppress(UndecodableError):
                brightest = picture.verify()
                darkness.add(picture.peak, brightest)
        warning = darkness.warning()
        if warning:
            log.warning(f"In a sample of {self.name}, {warning}")

    def fingerprint(self) -> str:
        """Tell data sets apart by all their labels and some of their images."""
        digest = hashlib.sha256(self.labels.tobytes())
        for index in np.linspace(0, len(self) - 1, 32, dtype=int):
            digest.update(self.encoded(index))
        return f"{len(self)} samples, {digest.hexdigest()[:12]}"

    def stacked(self, shape: ImageShape) -> NDArray[Any] | None:
        """Give all images as one array, if the source already holds them in this shape."""
        return None

    @abstractmethod
    def encoded(self, index: int) -> bytes:
        """Give an image as the source stores it."""

    @abstractmethod
    def describe(self, index: int) -> str:
        """Name a sample for a message."""

    @abstractmethod
    def picture(self, index: int) -> Picture: ...
