"""Which random changes training images get."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

import numpy as np

from zoo.errors import ZooError, raise_together, suggest

MAX_MAGNITUDE = 30
_AT_MOST = {
    **dict.fromkeys(("color_jitter", "erase", "mix_probability", "min_area"), 1),
    **dict.fromkeys(("pad", "pca_noise", "rand_augment", "mixup", "cutmix", "crop_aspect"), math.inf),
    "rotate": 180,
    "blur": 100,
    "rand_magnitude": MAX_MAGNITUDE,
}
_CHOICES = {
    "train_interpolation": ("bilinear", "bicubic", "random"),
    "rand_variant": ("torchvision", "timm"),
    "erase_noise": ("uniform", "normal"),
}


@dataclass(frozen=True, kw_only=True)
class Augment:
    """The changes are made in the order of the fields, and 0 turns one off. docs/data.md explains each."""

    random_crop: bool = True
    min_area: float = 0.08
    crop_aspect: float = 1
    train_interpolation: str = "bilinear"
    pad: int = 0
    vertical_flip: bool = False
    rotate: float = 0
    blur: float = 0
    rand_augment: int = 0
    rand_magnitude: float = 9
    rand_variant: str = "torchvision"
    color_jitter: float = 0
    pca_noise: float = 0
    erase: float = 0
    erase_noise: str = "uniform"
    # From a uint8 image of (height, width, channels) and a NumPy generator to an image of the same size
    function: Callable[[Any, np.random.Generator], Any] | None = None
    mirror: bool = True
    mixup: float = 0
    cutmix: float = 0
    mix_probability: float = 1

    def __post_init__(self) -> None:
        raise_together([problem for key in SETTINGS if (problem := value_problem(key, getattr(self, key)))])
        if self.function is not None and not callable(self.function):
            raise ZooError(
                f"function must take (image, generator) and return an image, not {self.function!r}."
            )

    @property
    def has_effects(self) -> bool:
        moves = self.pad or self.vertical_flip or self.rotate
        recolours = self.blur or self.rand_augment or self.color_jitter or self.pca_noise
        return bool(moves or recolours or self.erase or self.function)

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    @property
    def is_random(self) -> bool:
        return self.random_crop or self.mirror or self.has_effects or self.mixes

    def interpolation_for(self, draw: float) -> str:
        """Choose a filter, from a number that is uniform in [0, 1)."""
        if self.train_interpolation != "random":
            return self.train_interpolation
        return "bilinear" if draw < 0.5 else "bicubic"


# The fields that a config can hold
SETTINGS = tuple(one.name for one in fields(Augment) if one.name != "function")


def value_problem(key: str, value: object) -> str | None:
    """Say what is wrong with a field's value, starting with its name."""
    if key in _CHOICES and value not in _CHOICES[key]:
        return f"{key} cannot be {value!r}. {suggest(str(value), _CHOICES[key])}"
    if key not in _AT_MOST:
        return None
    most, is_count = _AT_MOST[key], key in ("pad", "rand_augment")
    is_of_crop = key in ("min_area", "crop_aspect")
    if isinstance(value, Integral if is_count else Real):
        number = float(value)
        if math.isfinite(number) and 0 <= number <= most and (number or not is_of_crop):
            return None
    if is_count:
        return f"{key} must be a whole number of at least 0, not {value!r}."
    least = "above 0" if is_of_crop else "a number of at least 0"
    limit = f" and at most {most}" if most < math.inf else ""
    return f"{key} must be {least}{limit}, not {value!r}."


UNCHANGED = Augment(random_crop=False, mirror=False)
