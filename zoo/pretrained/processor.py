"""Finds the preprocessing that equals one of transformers' image processors, by trying it on probe images.

Each processor reads its settings in its own way, so the settings only give the first guess.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from zoo.card import ImageShape, Preprocess, image_shape
from zoo.data.decode.pictures import Pixels
from zoo.errors import ZooError
from zoo.pretrained.probing import first_equal
from zoo.pretrained.timm_config import by_channel

# From this size on, the processors that have a crop_pct stretch the whole image instead.
_STRETCHED_FROM = 384
_RESIZES: tuple[dict[str, Any], ...] = (
    {"resize": "cover"},
    {"resize": "stretch"},
    {"resize": "cover", "resize_rounding": "nearest"},
    {"resize": "letterbox"},
)


def matching_input(processor: Any, channels: int) -> tuple[ImageShape, Preprocess] | None:
    """Give the input shape and the preprocessing with which images become what the processor makes."""
    with suppress(LookupError, TypeError, ValueError, ZooError):
        shape = image_shape(_processed(processor, np.zeros((64, 64, channels), np.uint8)).shape)
        preprocess = first_equal(_candidates(processor, shape), shape, partial(processed, processor))
        if preprocess:
            return shape, preprocess
    return None


def processed(processor: Any, image: Image.Image) -> NDArray[np.float32]:
    return processor(images=image, return_tensors="pt")["pixel_values"][0].numpy()


def _processed(processor: Any, pixels: Pixels) -> NDArray[np.float32]:
    return processed(processor, Image.fromarray(pixels.squeeze()))


def _candidates(processor: Any, shape: ImageShape) -> Iterator[Preprocess]:
    with suppress(LookupError):
        yield _as_stated(processor.to_dict(), shape[0])
    scaling = _measured_scaling(processor, shape[0])
    frame = round(shape[2] / _measured_crop_fraction(processor, shape, scaling))
    frames = [one for one in (frame, frame - 1, frame + 1, frame - 2, frame + 2) if one >= shape[2]]
    scaling = replace(scaling, interpolation=_interpolation_in(processor.to_dict()))
    for side, resize, rounding in product(frames, _RESIZES, ("down", "even")):
        yield replace(scaling, crop_fraction=shape[2] / side, crop_rounding=rounding, **resize)


def _measured_scaling(processor: Any, channels: int) -> Preprocess:
    """Work out the mean, the std and the order of the channels from images of one colour."""

    def middle_of(colour: Any) -> NDArray[np.float64]:
        planes = _processed(processor, np.full((64, 64, channels), colour, np.uint8))
        return planes[:, planes.shape[1] // 2, planes.shape[2] // 2].astype(np.float64)

    black, white, red = middle_of(0), middle_of(255), middle_of([255, 0, 0][:channels])
    std = 255 / (white - black)
    return Preprocess(
        mean=tuple((-black * std).round(3)),
        std=tuple(std.round(3)),
        channel_order="rgb" if red[0] != black[0] else "bgr",
    )


def _measured_crop_fraction(processor: Any, shape: ImageShape, scaling: Preprocess) -> float:
    """See how much is kept of a ramp from black to white."""
    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8).repeat(4)[None, :, None], (1024, 1024, shape[0]))
    row = _processed(processor, ramp)[0, shape[1] // 2] * scaling.std[0]
    return float(np.polyfit(np.arange(len(row)), row, 1)[0] * len(row) / 256)


def _as_stated(processor: dict[str, Any], channels: int) -> Preprocess:
    """Read the settings that most processors have."""
    size, crop = (_sizes_in(processor.get(key)) for key in ("size", "crop_size"))
    short = size.get("shortest_edge")
    fraction, is_stretched = 1.0, not short
    if short and processor.get("crop_pct"):
        is_stretched = short >= _STRETCHED_FROM
        fraction = 1 if is_stretched else processor["crop_pct"]
    elif processor.get("do_center_crop") and crop:
        fraction = crop["height"] / (short or size["height"])
    # Pixels times the rescale factor are what the mean and the std apply to.
    rescale_factor, mean, std = 1, 0, 1
    if processor.get("do_rescale", True):
        rescale_factor = processor.get("rescale_factor", 1 / 255)
    if processor.get("do_normalize") and processor.get("image_mean") is not None:
        mean, std = processor["image_mean"], processor["image_std"]
    unit = 1 / (255 * rescale_factor)
    return Preprocess(
        mean=tuple(unit * value for value in by_channel(mean, channels)),
        std=tuple(unit * value for value in by_channel(std, channels)),
        channel_order="bgr" if processor.get("do_flip_channel_order") else "rgb",
        crop_fraction=fraction,
        resize="stretch" if is_stretched else "cover",
        interpolation=_interpolation_in(processor),
        crop_rounding="down",
    )


def _interpolation_in(processor: dict[str, Any]) -> str:
    if "data_config" in processor:  # It wraps timm's transform.
        return processor["data_config"]["interpolation"]
    return Image.Resampling(processor.get("resample", Image.Resampling.BILINEAR)).name.lower()


def _sizes_in(given: Any) -> dict[str, Any]:
    return {key: value for key, value in dict(given or {}).items() if value}
