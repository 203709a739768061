"""What a timm config says about a model's input and classes."""

from typing import Any

import numpy as np

from zoo.card import ImageShape, Preprocess, image_shape, imagenet, numbered
from zoo.card.class_names import in_numbered_order

# What timm takes for a setting that is missing or null
_DEFAULTS = {
    "input_size": (3, 224, 224),
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "crop_pct": 0.875,
    "crop_mode": "center",
    "interpolation": "bicubic",
}
_RESIZES = {"squash": "stretch", "border": "border"}


def input_of(
    config: dict[str, Any], channels: int, wanted: ImageShape | None = None
) -> tuple[ImageShape, Preprocess]:
    """Give the model's own input shape, and its preprocessing at that or at the ``wanted`` one."""
    stated = _settings_in(config)
    crop_pct = stated["crop_pct"]
    if is_test_size(config, wanted):
        crop_pct = stated.get("test_crop_pct", crop_pct)
    shape = image_shape((channels, *stated["input_size"][-2:]))
    return shape, Preprocess(
        mean=by_channel(stated["mean"], channels),
        std=by_channel(stated["std"], channels),
        crop_fraction=crop_pct,
        resize=_RESIZES.get(stated["crop_mode"], "cover"),
        interpolation=stated["interpolation"],
        # timm leaves only a square input to torchvision.
        resize_rounding="down" if shape[1] == shape[2] else "nearest",
    )


def is_test_size(config: dict[str, Any], shape: ImageShape | None) -> bool:
    """Say whether it is the larger size at which timm validates the model, with a crop of its own."""
    stated = _settings_in(config)
    size = tuple(stated.get("test_input_size", ())[-2:])
    return shape is not None and shape[1:] == size != tuple(stated["input_size"][-2:])


def by_channel(values: Any, channels: int) -> tuple[float, ...]:
    """Scale a mean or std from 0 to 1 to pixels. For other channels than it has, take its average."""
    scaled = 255 * np.array(values, float, ndmin=1)
    if len(scaled) != channels:
        return (scaled.mean(),)
    return tuple(scaled)


def class_names_of(config: dict[str, Any], count: int) -> tuple[str, ...]:
    """Read the class names. Like timm, take 1,000 unnamed classes for ImageNet's."""
    stated = (
        config.get("label_names")
        or config.get("labels")
        or config.get("pretrained_cfg", {}).get("label_names")
    )
    if not stated and count != 1000:
        return numbered(count)
    names = stated or list(imagenet.names_by_synset())
    if len(names) != count:
        raise ValueError(f"it names {len(names)} classes, and the weights have {count}")
    if isinstance(names, dict):
        names = in_numbered_order(names)
    return tuple(imagenet.readable(str(name)) for name in names)


def _settings_in(config: dict[str, Any]) -> dict[str, Any]:
    return _DEFAULTS | {key: value for key, value in config.get("pretrained_cfg", config).items() if value}
