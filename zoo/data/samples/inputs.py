"""The one way in for images: files, folders, bytes, open files, PIL images, and any library's arrays."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from zoo.card import ImageShape
from zoo.card.pixels import Window, as_array, as_bytes, is_array
from zoo.data.decode.pictures import Picture, RawPicture, from_pillow, open_picture
from zoo.data.sources.walk import Walker
from zoo.errors import ZooError
from zoo.system.storage import read_file, user_path

log = logging.getLogger(__name__)

_WHAT_TO_PASS = "Pass a path, bytes, an open file, a PIL image or an array of pixels, or a list of them."
# Grey or colour, each with or without alpha
_CHANNELS = (1, 2, 3, 4)
_LEAST_FILE_BYTES = 60


def is_path(image: Any) -> bool:
    return isinstance(image, str | os.PathLike)


def is_encoded(image: Any) -> bool:
    """Say whether it is a file's path or bytes, which any thread may decode at any time."""
    return is_path(image) or isinstance(image, bytes)


def numbers_in(given: Any) -> NDArray[Any] | None:
    """Give one array of numbers, if that is what an array or a nest of lists amounts to."""
    innermost = given
    while isinstance(innermost, list | tuple) and innermost:
        innermost = innermost[0]
    if is_array(innermost) or isinstance(innermost, Number):
        with suppress(ValueError):
            values = as_array(given)
            return values if values.dtype.kind in "biufc" else None
    return None


def each_image(images: Any, shape: ImageShape) -> Iterator[Any]:
    """Split what a user has passed into single images, for a model with that input."""
    is_list_of_arrays = isinstance(images, list | tuple) and images and is_array(images[0])
    values = None if is_list_of_arrays else numbers_in(images)
    if values is not None:
        yield from _images_in_array(values, shape)
        return
    is_several = isinstance(images, Iterable) and not isinstance(images, Mapping) and not _is_one(images)
    for image in images if is_several else [images]:
        if is_path(image) and image != "" and os.path.isdir(folder := user_path(image)):  # noqa: PTH112 - never raises
            yield from _files_in(folder)
        else:
            yield taken_over(image)


def taken_over(image: Any) -> Any:
    """Read an open file or a buffer now, since its owner may close or reuse it."""
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if not hasattr(image, "read"):
        return image
    with suppress(AttributeError, OSError, ValueError):  # From its start, as Pillow reads it, unless a pipe
        image.seek(0)
    try:
        content = image.read()
    except (OSError, ValueError):
        content = None
    if not isinstance(content, bytes):
        raise ZooError(f"Cannot read bytes from {image!r}. Pass a file that is open in the mode 'rb'.")
    return content


def picture_of(image: Any, window: Window | None) -> Picture:
    """Open one image. A damaged one raises an UndecodableError."""
    if is_path(image):
        return open_picture(read_file(user_path(image)), window)
    if isinstance(image, bytes):
        return open_picture(image, window)
    if isinstance(image, Image.Image):
        return from_pillow(image, window)
    values = numbers_in(image)
    if values is None or not values.ndim:
        kind = "None" if image is None else f"A {type(image).__name__}"
        raise ZooError(f"{kind} is no image. {_WHAT_TO_PASS}")
    pixels = _channels_last(as_bytes(values, window))
    return RawPicture(pixels) if pixels.shape[2] in (1, 3) else from_pillow(Image.fromarray(pixels))


def describe(image: Any) -> str:
    if is_path(image):
        return os.fspath(image)
    return f"the {len(image):,} bytes" if isinstance(image, bytes) else "the image"


def _is_one(image: Any) -> bool:
    return is_encoded(image) or isinstance(image, bytearray | memoryview) or hasattr(image, "read")


def _images_in_array(values: NDArray[Any], shape: ImageShape) -> Iterable[Any]:
    """Take three axes for one image if they can be, and else for a batch of grey ones."""
    if values.shape == (0,) or (values.ndim > 3 and values.shape[0] == 0):
        return []
    channels, height, width = shape
    if values.ndim == 2 and values.shape[1] == channels * height * width and height > 1:
        if channels > 1:
            raise ZooError(
                f"The rows of an array of {values.shape} look like whole images. Give it four axes."
            )
        return values.reshape(-1, height, width)  # As in a CSV of MNIST
    if values.ndim != 3:
        return values if values.ndim == 4 else [values]
    count, _, last = values.shape
    if last in _CHANNELS or count == channels == 3 or not all(values.shape[1:]):
        return [values]
    is_narrow = last < min(width, values.shape[1] / 2)
    if is_narrow and count not in _CHANNELS:
        raise ZooError(
            f"An array of shape {values.shape} could be {count} grey images, or one with several channels. "
            "Pass list(array) for the first, or [array] for the second."
        )
    if count == 3 or (count == 4 and channels == 3):
        log.warning(
            f"An array of shape {values.shape} is taken for {count} grey images. "
            "If it is one image, pass it in a list."
        )
    return values


def _channels_last(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    is_buffer = pixels.shape[1:] == (1,) and len(pixels) > _LEAST_FILE_BYTES  # As OpenCV's imencode gave
    if pixels.size and pixels.ndim == 2 and not is_buffer:
        return pixels[..., None]
    if pixels.size and pixels.ndim == 3:
        first, _, last = pixels.shape
        # The usual counts come first, since a tiny image may have a side of 2 or 4.
        for usual in ((1, 3), _CHANNELS):
            if last in usual or first in usual:
                return pixels if last in usual else pixels.transpose(1, 2, 0)
    raise ZooError(
        f"An array of shape {pixels.shape} is no image. Pass (H, W), or (H, W, C) or (C, H, W) with up to 4 "
        "channels. For an encoded file, pass its bytes."
    )


def _files_in(folder: Path) -> Iterator[str]:
    walker = Walker(lambda name, reason: log.warning(f"Skipped {name}: {reason}."), into_archives=False)
    files = (one.file for one in walker.walk(folder) if one.name and not one.name.lower().endswith(".tar"))
    first = next(files, None)
    if first is None:
        raise ZooError(f"There are no images in {folder}. Pass image files, or a folder with some.")
    yield first
    yield from files
