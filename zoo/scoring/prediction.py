"""Classifies images of any size and kind, a batch at a time."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from zoo.card import Card
from zoo.card.pixels import as_nhwc_pixels
from zoo.data.pictures import Picture, RawPicture, UndecodableError, from_pillow, open_picture
from zoo.data.transforms import central_crop
from zoo.errors import ZooError
from zoo.system.parallel import map_in_order
from zoo.system.storage import read_file

_BATCH_SIZE = 32


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str
    probability: float


def require_classifier(card: Card) -> None:
    if len(card.classes) == 1:
        raise ZooError(f"{card.name} has one output, whose softmax is always 1. Call it on a batch instead.")
    if not card.classes:
        raise ZooError(
            f"{card.name} does not end in logits. Import it without output=, or call it on a batch."
        )


def classify(
    forward: Callable[[Any], NDArray[np.float32]],
    card: Card,
    images: Any,
    top_k: int,
    skip: Callable[[str], None] | None = None,
) -> Iterator[tuple[Any, list[Prediction]]]:
    """Each image's path, if any, and its likeliest classes. A bad one goes to ``skip``, or else raises."""
    require_classifier(card)
    if not isinstance(top_k, int) or top_k < 1:
        raise ZooError(f"top_k must be a whole number above 0, not {top_k!r}.")
    crops = _crops(images, card, skip)
    while batch := list(islice(crops, _BATCH_SIZE)):
        rows = forward(card.preprocess.normalize(np.stack([crop for _, crop in batch]))).astype(np.float64)
        for (path, _), logits in zip(batch, rows, strict=True):
            weights = np.exp(logits - logits.max())
            weights /= weights.sum()
            best = np.argsort(-logits, kind="stable")[:top_k].tolist()
            yield path, [Prediction(index, card.classes[index], float(weights[index])) for index in best]


def _crops(
    images: Any, card: Card, skip: Callable[[str], None] | None
) -> Iterator[tuple[Any, NDArray[np.uint8]]]:
    """Files are decoded on threads. Anything else is cropped at once: its owner may reuse or close it."""

    def attempt(image: Any) -> tuple[Any, NDArray[np.uint8] | ZooError]:
        try:
            return image if _is_path(image) else None, _crop(image, card)
        except ZooError as error:
            return image, error

    started = (
        image if _is_path(image) else attempt(image) for image in _each_image(images, card.input_shape[0])
    )
    for path, crop in map_in_order(
        lambda one: attempt(one) if _is_path(one) else one, started, None, per_task=4
    ):
        if not isinstance(crop, ZooError):
            yield path, crop
        elif skip:
            skip(str(crop))
        else:
            raise crop


def _is_path(image: Any) -> bool:
    return isinstance(image, str | os.PathLike)


def _each_image(images: Any, channels: int) -> Iterable[Any]:
    """Three axes are one colour image if they can be. (3, H, W) is three images only to a grey model."""
    shape: tuple[int, ...] = images.shape if isinstance(images, np.ndarray) else ()
    is_one_array = len(shape) == 2 or (
        len(shape) == 3 and (shape[2] in (1, 3, 4) or shape[0] == channels == 3)
    )
    return [images] if is_one_array or isinstance(images, str | os.PathLike | Image.Image) else images


def _crop(image: Any, card: Card) -> NDArray[np.uint8]:
    try:
        return np.array(central_crop(_picture(image), card.input_shape, card.preprocess))
    except UndecodableError as error:
        raise ZooError(f"Cannot decode {image}: {error}. Pass a whole image file.") from error


def _picture(image: Any) -> Picture:
    if isinstance(image, str | os.PathLike):
        return open_picture(read_file(Path(image).expanduser()))
    if isinstance(image, Image.Image):
        return from_pillow(image)
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (4,):
        return from_pillow(Image.fromarray(image))
    return RawPicture(as_nhwc_pixels(np.asarray(image)[None])[0])
