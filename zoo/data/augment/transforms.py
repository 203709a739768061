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
# For a part of an image, these would pick other pixels on a tie than for the whole.
_STEPPED_METHODS = (Image.Resampling.NEAREST, Image.Resampling.BOX)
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
    sizes = _resized_size(picture.size, shape, preprocess)
    kept = min(width, sizes[0]), min(height, sizes[1])
    left, top = (_central_start(*pair, preprocess.crop_rounding) for pair in zip(sizes, kept, strict=True))
    crop, method = (
        (left, top, left + kept[0], top + kept[1]),
        Image.Resampling[preprocess.interpolation.upper()],
    )
    if method in _STEPPED_METHODS and not is_huge(sizes):
        image = image.resize(sizes, method).crop(crop)
    else:
        edges = zip(crop, picture.size * 2, sizes * 2, strict=True)
        box: Any = tuple(edge * original / scaled / reduction for edge, original, scaled in edges)
        image = image.resize(kept, method, box)
    if kept == (width, height):
        return to_pixels(image)
    return between_bars(to_pixels(image), shape, _border_colour(preprocess))


def seen_box(size: tuple[int, int], shape: ImageShape, preprocess: Preprocess) -> tuple[float, ...]:
    """Give the left, top, right and bottom of what ``central_crop`` shows. Bars lie outside the image."""
    _, height, width = shape
    resized_width, resized_height = _resized_size(size, shape, preprocess)
    if preprocess.resize == "letterbox":
        inner = fitted_shape(size, shape)
        resized_width, resized_height = _resized_size(size, inner, replace(preprocess, resize="stretch"))
    spare_width, spare_height = size[0] * (1 - width / resized_width), size[1] * (1 - height / resized_height)
    return spare_width / 2, spare_height / 2, size[0] - spare_width / 2, size[1] - spare_height / 2


def fitted_shape(size: tuple[int, int], shape: ImageShape) -> ImageShape:
    """Find the largest shape within ``shape`` that has the aspect of an image of (width, height)."""
    scale = min(shape[2] / size[0], shape[1] / size[1])
    return shape[0], max(1, round(size[1] * scale)), max(1, round(size[0] * scale))


def between_bars(pixels: Pixels, shape: ImageShape, colour: Any = 0) -> Pixels:
    """Put an image in the middle of a plain one. An odd row or column goes below or to the right."""
    height, width, channels = pixels.shape
    top, left = (shape[1] - height) // 2, (shape[2] - width) // 2
    framed = np.full((shape[1], shape[2], channels), colour, np.uint8)
    framed[top : top + height, left : left + width] = pixels
    return framed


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


def _resized_size(size: tuple[int, int], shape: ImageShape, preprocess: Preprocess) -> tuple[int, int]:
    """Give the width and height of the whole image, before it is cropped or padded."""
    across, down = (max(1, int(side / preprocess.crop_fraction + 1e-6)) for side in (shape[2], shape[1]))
    if preprocess.resize == "stretch":
        return across, down
    if preprocess.resize == "border":
        ratio = max(size[0] / across, size[1] / down)
    elif preprocess.resize_rounding == "nearest":
        ratio = min(size[0] / across, size[1] / down)
    else:
        cover, side = max((across, size[0]), (down, size[1]), key=lambda pair: pair[0] / pair[1])
        return size[0] * cover // side, size[1] * cover // side
    return max(1, round(size[0] / ratio)), max(1, round(size[1] / ratio))


def _central_start(scaled: int, kept: int, rounding: str) -> int:
    margins = scaled - kept
    return margins // 2 if rounding == "down" else round(margins / 2)


def _border_colour(preprocess: Preprocess) -> Any:
    """Give black, or for ``resize="border"`` the mean in RGB, as timm does."""
    if preprocess.resize != "border":
        return 0
    colour = preprocess.mean_and_std()[0].mean(axis=(0, 2, 3)).round().clip(0, 255)
    return colour[::-1] if preprocess.channel_order == "bgr" else colour
