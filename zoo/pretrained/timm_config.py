"""What a timm config says about a model's input and classes."""

from typing import Any

import numpy as np

from zoo.card import ImageShape, Preprocess, image_shape, imagenet, numbered

_DEFAULTS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "crop_pct": 0.875}
# A border is white or grey, which no model card can say, so the whole image is stretched instead.
_RESIZES = {"center": "cover", "squash": "stretch", "border": "stretch"}


def input_of(config: dict[str, Any], channels: int) -> tuple[ImageShape, Preprocess]:
    stated = {**_DEFAULTS, **config.get("pretrained_cfg", config)}
    shape = image_shape((channels, *stated.get("input_size", (224, 224))[-2:]))
    interpolation = stated.get("interpolation", "bilinear")
    return shape, Preprocess(
        mean=by_channel(stated["mean"], channels),
        std=by_channel(stated["std"], channels),
        crop_fraction=min(1, stated["crop_pct"]),
        resize=_RESIZES[stated.get("crop_mode", "center")],
        interpolation="bicubic" if interpolation == "lanczos" else interpolation,
    )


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
        names = [names[str(number)] for number in range(count)]
    return tuple(imagenet.readable(str(name)) for name in names)
