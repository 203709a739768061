"""What the loader reads: labelled images that can be fetched by position."""

import copy
import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.card import ImageShape, image_shape
from zoo.card.class_names import listed, positions
from zoo.card.pixels import as_nhwc_pixels
from zoo.data.pictures import Picture, RawPicture
from zoo.errors import ZooError

log = logging.getLogger(__name__)

# float32, which carries labels in records and to the device, is exact up to here.
LABEL_LIMIT = 1 << 24


def are_class_numbers(labels: NDArray[Any]) -> NDArray[np.bool_]:
    with np.errstate(invalid="ignore"):
        return (labels >= 0) & (labels < LABEL_LIMIT) & (labels == np.floor(labels))


class Source(ABC):
    # Bytes of encoded images; 0 where there is nothing to decode.
    encoded_size = 0
    # Whether the images are floats that go to the network as they are.
    preprocessed = False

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


class ArraySource(Source):
    """Integer pixels from 0 to 255 in any usual layout, or floats that are already preprocessed."""

    def __init__(self, images: Any, labels: Any) -> None:
        images, labels = (_as_array(one) for one in (images, labels))
        if labels.ndim == 2 and labels.shape[1] == 1:
            labels = labels[:, 0]
        if (
            labels.ndim != 1
            or labels.dtype.kind not in "biuf"
            or images.shape[:1] != labels.shape
            or not images.size
        ):
            raise ZooError(
                f"Got images of shape {images.shape} and {labels.dtype} labels of shape {labels.shape}. "
                "Pass at least one image, and one class number for each."
            )
        super().__init__("the arrays", labels)
        self.preprocessed = images.dtype.kind == "f"
        self.images = _checked_floats(images) if self.preprocessed else as_nhwc_pixels(images)

    @property
    def shape(self) -> ImageShape:
        sizes = self.images.shape[1:]
        is_nhwc = len(sizes) == 3 and sizes[2] in (1, 3) and sizes[0] not in (1, 3)
        if self.preprocessed and not is_nhwc:
            return image_shape((1, 1, *sizes)[-3:])
        return sizes[2], sizes[0], sizes[1]

    def encoded(self, index: int) -> bytes:
        return self.images[index].tobytes()

    def describe(self, index: int) -> str:
        return f"sample {index} of {self.name}"

    def stacked(self, shape: ImageShape) -> NDArray[Any] | None:
        channels, height, width = shape
        given = self.images.shape[1:]
        if not self.preprocessed:
            return self.images if given == (height, width, channels) else None
        if given == shape or (channels == 1 and given in ((height, width), (height * width,))):
            return self.images.reshape(-1, *shape)
        if given == (height, width, channels):
            return self.images.transpose(0, 3, 1, 2)
        raise ZooError(
            f"Float images count as preprocessed and must have the model's shape {shape}, not {given}. "
            "Pass uint8 pixels to have them resized and normalised."
        )

    def picture(self, index: int) -> Picture:
        return RawPicture(self.images[index])


def _as_array(values: Any) -> NDArray[Any]:
    try:
        return np.asarray(values.asnumpy() if hasattr(values, "asnumpy") else values)
    except ValueError as error:
        raise ZooError("The images differ in size. Resize them, or pack them into a .rec file.") from error


def _checked_floats(images: NDArray[Any]) -> NDArray[Any]:
    low, high = images.min(), images.max()
    if not np.isfinite([low, high]).all():  # oneDNN's ReLU would turn NaN into 0 and hide it.
        raise ZooError("The images hold NaN or infinity. Replace those values.")
    if low >= 0 and 100 < high <= 255:
        log.warning("Float images are not normalised, and these look like raw pixels. Pass them as uint8.")
    return images
