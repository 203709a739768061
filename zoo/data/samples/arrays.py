"""Sources made from an ``(images, labels)`` pair."""

import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from zoo.card import ImageShape, Preprocess, image_shape
from zoo.card.pixels import Window, as_nhwc_pixels
from zoo.data.decode.pictures import Picture, RawPicture, UndecodableError
from zoo.data.samples import USUAL_FILE_BYTES, Dataset, inputs
from zoo.data.samples.labels import Labels
from zoo.errors import ZooError
from zoo.system.once import warn_once
from zoo.system.storage import read_file, user_path

log = logging.getLogger(__name__)


class ArrayDataset(Dataset):
    """Integer pixels from 0 to 255 in any usual layout, or floats that are already preprocessed."""

    def __init__(self, images: NDArray[Any], labels: Labels, window: Window | None = None) -> None:
        super().__init__("the arrays", *labels)
        self.preprocessed, self.window = images.dtype.kind == "f" and not window, window
        self.images = images if self.preprocessed else as_nhwc_pixels(images, window)

    def floats_to_check(self) -> NDArray[Any]:
        return self.images

    def common_shape(self) -> ImageShape:
        sizes = self.images.shape[1:]
        is_nhwc = len(sizes) == 3 and sizes[2] in (1, 3) and sizes[0] not in (1, 3)
        if self.preprocessed and not is_nhwc:
            return image_shape((1, 1, *sizes)[-3:])
        return sizes[2], sizes[0], sizes[1]

    def encoded(self, index: int) -> bytes:
        return self.images[index].tobytes()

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


class ImageList(Dataset):
    """Images that make no array together: files, bytes, PIL images, or arrays of different sizes."""

    def __init__(self, images: Sequence[Any], labels: Labels, window: Window | None) -> None:
        self.window = window
        self._images = [self._kept(inputs.taken_over(image)) for image in images]
        super().__init__("the images", *labels)
        self.encoded_size = len(self) * USUAL_FILE_BYTES

    def describe(self, index: int) -> str:
        return self.source_path(index) or super().describe(index)

    def source_path(self, index: int) -> str | None:
        image = self._images[index]
        return os.fspath(image) if inputs.is_path(image) else None

    def encoded(self, index: int) -> bytes:
        image = self._images[index]
        if isinstance(image, Picture):
            return image.pixels(image.channels).tobytes()
        return read_file(user_path(image)) if inputs.is_path(image) else image

    def picture(self, index: int) -> Picture:
        image = self._images[index]
        return image if isinstance(image, Picture) else inputs.picture_of(image, self.window)

    def _kept(self, image: Any) -> Any:
        if inputs.is_path(image) and not user_path(image).is_file():
            raise ZooError(f"There is no image file {image}. Check the path.")
        values = inputs.numbers_in(image)
        if values is not None and values.dtype.kind == "f" and not self.window:
            raise ZooError("The images are floats that differ in size. Resize them, or pass uint8 pixels.")
        try:
            return image if inputs.is_encoded(image) else inputs.picture_of(image, self.window)
        except UndecodableError as error:
            raise ZooError(f"Cannot decode one of the images: {error}. Leave it out.") from error


def dataset_of_pair(images: Any, labels: Labels, window: Window | None) -> Dataset:
    images = images.to_list() if hasattr(images, "to_list") else images  # A data frame's column
    values = inputs.numbers_in(images)
    if values is not None:
        _check_count(values.shape, labels)
        return ArrayDataset(values, labels, window)
    if inputs.is_encoded(images) or not isinstance(images, Iterable):
        raise ZooError(f"The images must be an array or a list, not a {type(images).__name__}.")
    images = list(images)
    _check_count((len(images),), labels)
    kinds = {(one.mode, one.size) if isinstance(one, Image.Image) else ("", None) for one in images}
    if len(kinds) == 1 and kinds.pop()[0] in ("L", "RGB"):
        pictures = [inputs.picture_of(image, window) for image in images]
        if len({picture.size for picture in pictures}) == 1:  # Some may have been turned upright.
            return ArrayDataset(np.stack([one.pixels(one.channels) for one in pictures]), labels)
    return ImageList(images, labels, window)


def require_finite_images(images: NDArray[Any]) -> tuple[float, float]:
    """Refuse NaN, which oneDNN's ReLU would turn into 0 and hide. Gives the lowest and highest value."""
    low, high = images.min(), images.max()
    if not np.isfinite([low, high]).all():
        raise ZooError("The images hold NaN or infinity. Replace those values.")
    return low, high


def check_floats(images: NDArray[Any], preprocess: Preprocess) -> None:
    """Refuse floats that are not finite, and question those that look like unprepared pixels."""
    low, high = require_finite_images(images)
    if low >= 0 and high > 100 and max(preprocess.std) > 1:
        doubt = "these look like raw pixels. Pass them as uint8."
    elif 0 <= low < high <= 1 and np.any(preprocess.mean):
        doubt = (
            "these run from 0 to 1, unlike the model's own input. "
            "Pass them as uint8, or assign model.preprocess = zoo.Preprocess(), which only divides by 255."
        )
    else:
        return
    warn_once(log, preprocess, f"Float images are not normalised, and {doubt}")


def _check_count(images: tuple[int, ...], labels: Labels) -> None:
    if images[:1] != labels.values.shape[:1] or not all(images):
        raise ZooError(
            f"Got images of shape {images} and labels of shape {labels.values.shape}. "
            "Pass at least one image, and one class number for each."
        )
