"""The geometry from a picture to a network's input: random for training, central for evaluation."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from zoo.card import ImageShape, Preprocess
from zoo.data.decode.pictures import Picture, Pixels, RawPicture, is_huge, to_pixels
from zoo.data.decode.resample import Box, resized

_CROP_ATTEMPTS = 10
_MAX_ASPECT = 4 / 3
_FILTER_RADII = {"bilinear": 1, "bicubic": 2}
# A sample's random numbers: the horizontal flip, the crop's place, an area and an aspect for each attempt,
# and the seed of all other augmentation
FLIP_DRAW = 0
SEED_DRAW = 3 + 2 * _CROP_ATTEMPTS
DRAWS = SEED_DRAW + 1


def random_box(
    size: tuple[int, int], min_area: float, draws: Sequence[float], usual_aspect: float = 1
) -> Box:
    """Choose the Inception crop, from numbers that are uniform in [0, 1).

    Its width over its height varies around ``usual_aspect``.
    """
    width, height = size
    across, down = draws[1:3]
    for area_draw, aspect_draw in zip(draws[3:SEED_DRAW:2], draws[4:SEED_DRAW:2], strict=True):
        area = width * height * (min_area + (1 - min_area) * area_draw)
        aspect = usual_aspect * _MAX_ASPECT ** (2 * aspect_draw - 1)
        box_width, box_height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < box_width <= width and 0 < box_height <= height:
            break
    else:  # A very long image: take the largest box of an allowed aspect.
        box_width = min(width, max(1, round(height * _MAX_ASPECT * usual_aspect)))
        box_height = min(height, max(1, round(width * _MAX_ASPECT / usual_aspect)))
    left, top = int(across * (width - box_width + 1)), int(down * (height - box_height + 1))
    return left, top, left + box_width, top + box_height


def reduction_for(box: Box, shape: ImageShape) -> int:
    """Find the largest factor to decode smaller by, that leaves the box no smaller than the output."""
    spare = min((box[2] - box[0]) / shape[2], (box[3] - box[1]) / shape[1])
    return next((factor for factor in (8, 4, 2) if spare >= factor), 1)


def rows_needed(box: Box, shape: ImageShape, interpolation: str = "bilinear") -> int:
    """Count the rows to decode for a crop.

    The resizing filter reads past the box, and libjpeg blends in the colour of the rows below those.
    """
    beyond = (box[3] - box[1]) / shape[1] + 6 * reduction_for(box, shape)
    return math.ceil(box[3] + _FILTER_RADII[interpolation] * beyond)


def resized_crop(
    picture: Picture, box: Box, shape: ImageShape, flip: bool = False, interpolation: str = "bilinear"
) -> Pixels:
    pixels, reduction = picture.padded_pixels(shape[0], reduction_for(box, shape))
    left, top, right, bottom = (edge / reduction for edge in box)
    image = resized(pixels, (shape[2], shape[1]), (left, top, right, bottom), interpolation)
    return to_pixels(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else image)


def central_crop(picture: Picture, shape: ImageShape, preprocess: Preprocess) -> Pixels:
    """Resize to whole pixels and crop, as torchvision and timm do, but computing only the crop."""
    channels, height, width = shape
    if picture.size == (width, height) and preprocess.crop_fraction == 1:
        return picture.pixels(channels)
    if preprocess.resize == "letterbox":
        inner = fitted_shape(picture.size, shape)
        return between_bars(central_crop(picture, inner, replace(preprocess, resize="stretch")), shape)
    spare = min(picture.size[0] / width, picture.size[1] / height) * preprocess.crop_fraction
    image, reduction = coarsely(picture, channels, spare)
    if preprocess.interpolation == "darknet":
        return _darknet_crop(to_pixels(image), height, width, preprocess.crop_fraction)
    covers = [int(side / preprocess.crop_fraction + 1e-6) for side in (width, height)]
    cover, side = max(zip(covers, picture.size, strict=True), key=lambda pair: pair[0] / pair[1])
    sizes = covers if preprocess.resize == "stretch" else [one * cover // side for one in picture.size]
    left, right = _central_span(picture.size[0], sizes[0], width, preprocess.crop_rounding)
    top, bottom = _central_span(picture.size[1], sizes[1], height, preprocess.crop_rounding)
    method = Image.Resampling[preprocess.interpolation.upper()]
    box = left / reduction, top / reduction, right / reduction, bottom / reduction
    return to_pixels(image.resize((width, height), method, box))


def fitted_shape(size: tuple[int, int], shape: ImageShape) -> ImageShape:
    """Find the largest shape within ``shape`` that has the aspect of an image of (width, height)."""
    scale = min(shape[2] / size[0], shape[1] / size[1])
    return shape[0], max(1, round(size[1] * scale)), max(1, round(size[0] * scale))


def between_bars(pixels: Pixels, shape: ImageShape) -> Pixels:
    """Put an image in the middle of a black one. An odd row or column goes below or to the right."""
    rows, columns = shape[1] - pixels.shape[0], shape[2] - pixels.shape[1]
    return np.pad(pixels, ((rows // 2, rows - rows // 2), (columns // 2, columns - columns // 2), (0, 0)))


def coarsely(picture: Picture, channels: int, spare: float) -> tuple[Image.Image, int]:
    """Decode a picture that is ``spare`` times as large as needed, and give the factor it was reduced by.

    Only a huge one is reduced, and so little that the resizing afterwards gives nearly the same pixels.
    """
    wanted = next((factor for factor in (8, 4, 2) if spare >= 4 * factor), 1)
    if wanted == 1 or not is_huge(picture.size):
        return picture.decode(channels), 1
    pixels, reduction = picture.padded_pixels(channels, wanted)
    return RawPicture(pixels[..., :3]).decode(channels), reduction


def _darknet_crop(pixels: Pixels, height: int, width: int, fraction: float) -> Pixels:
    """Crop as Darknet does: first cut, then interpolate with the corners aligned and without antialiasing."""
    scale = fraction * min(pixels.shape[0] / height, pixels.shape[1] / width)
    values: NDArray[Any] = pixels
    for size in (height, width):  # Each pass resizes the first axis and swaps it with the second.
        kept = max(1, round(size * scale))
        places = (len(values) - kept) // 2 + np.linspace(0, kept - 1, size)
        below = places.astype(int)
        share = (places - below)[:, None, None]
        values = (
            values[below] * (1 - share) + values[np.minimum(below + 1, len(values) - 1)] * share
        ).swapaxes(0, 1)
    return values.round().astype(np.uint8)


def _central_span(original: int, scaled: int, kept: int, rounding: str) -> tuple[float, float]:
    margins = scaled - kept
    start = margins // 2 if rounding == "down" else round(margins / 2)
    return start * original / scaled, (start + kept) * original / scaled
