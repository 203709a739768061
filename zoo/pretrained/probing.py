"""Compares a model card's preprocessing with a library's own transform, on probe images."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from zoo.card import ImageShape, Preprocess
from zoo.data.augment.transforms import central_crop
from zoo.data.decode.pictures import RawPicture, to_pixels
from zoo.errors import ZooError

# From an image to a network's input, as (channels, height, width)
Transform = Callable[[Image.Image], Any]

# In levels of 255, on average. Libraries round a resized pixel differently.
TOLERANCE = 1
# In multiples of the input's height and width. Several aspects show how a side's length is rounded,
# and the nearly square ones how a border is shared out.
_PROBE_SIZES = ((1.2, 1.7), (1.9, 1.3), (1.25, 1.45), (1.6, 1.35), (0.7, 0.9), (1, 1.05), (1.08, 1))


def first_equal(
    candidates: Iterable[Preprocess], shape: ImageShape, transform: Transform
) -> Preprocess | None:
    """Find the preprocessing that makes of every probe image what the transform does."""
    probes = [_probe(shape, down, across) for down, across in _PROBE_SIZES]
    results = [(RawPicture(to_pixels(probe)), np.asarray(transform(probe))) for probe in probes]
    if any(theirs.shape != shape for _, theirs in results):
        return None
    for preprocess in candidates:
        errors = (
            error_in_levels(central_crop(picture, shape, preprocess), preprocess, theirs)
            for picture, theirs in results
        )
        if all(error <= TOLERANCE for error in errors):
            return preprocess
    return None


def require_equal(preprocess: Preprocess, shape: ImageShape, transform: Transform, name: str) -> None:
    if not first_equal([preprocess], shape, transform):
        raise unequal_error(f"The transform of {name}")


def unequal_error(what: str) -> ZooError:
    return ZooError(
        f"{what} prepares images in a way that a model card cannot state. "
        "To resize and crop them in the usual way instead, pass mean=, std= and input_shape=."
    )


def error_in_levels(pixels: NDArray[np.uint8], preprocess: Preprocess, theirs: NDArray[Any]) -> float:
    """Give the mean difference between our crop of an image and a library's input for it."""
    difference = np.abs(preprocess.normalize(pixels[None]) - theirs)
    return float((difference * preprocess.mean_and_std()[1]).mean())


def _probe(shape: ImageShape, down: float, across: float) -> Image.Image:
    """Make blotches, which are fine enough to tell the methods of resizing apart."""
    height, width = max(3, round(shape[1] * down)), max(3, round(shape[2] * across))
    noise = np.random.default_rng(0).integers(0, 256, (height // 3, width // 3, shape[0]), np.uint8)
    return RawPicture(noise).decode(shape[0]).resize((width, height), Image.Resampling.BICUBIC)
