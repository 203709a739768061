"""RandAugment (Cubuk et al., 2020) in two variants, which differ much in their effect at one magnitude."""

import math
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from PIL import Image, ImageEnhance, ImageOps

from zoo.data.augment import MAX_MAGNITUDE, Augment

_TORCHVISION_SHIFT, _TIMM_SHIFT = 150 / 331, 0.45
# timm applies only this share of the operations that it draws.
_TIMM_PROBABILITY = 0.5
# The standard deviation of timm's noise on the strength: its mstd0.5, on a scale that ends at 10
_TIMM_NOISE = 0.05


class Warp(NamedTuple):
    """How an operation that moves the pixels reads them, and the colour of what it uncovers."""

    resample: Image.Resampling
    fill: str | tuple[int, ...]

    def affine(self, image: Image.Image, *matrix: float) -> Image.Image:
        return image.transform(image.size, Image.Transform.AFFINE, matrix, self.resample, fillcolor=self.fill)

    def shift(self, image: Image.Image, left: float, up: float) -> Image.Image:
        return self.affine(image, 1, 0, left, 0, 1, up)


# From an image and a strength between -1 and 1
Operation = Callable[[Image.Image, float, Warp], Image.Image]


def rand_augmented(
    image: Image.Image, augment: Augment, mean_colour: tuple[int, ...], random: Random
) -> Image.Image:
    strength = augment.rand_magnitude / MAX_MAGNITUDE
    if augment.rand_variant == "torchvision":
        warp = Warp(Image.Resampling.NEAREST, "gray")
        for operation in random.choices(list(OF_TORCHVISION.values()), k=augment.rand_augment):
            image = operation(image, random.choice((-1, 1)) * strength, warp)
        return image
    for operation in random.choices(list(OF_TIMM.values()), k=augment.rand_augment):
        if random.random() < _TIMM_PROBABILITY:
            noisy = min(1, max(0, random.gauss(strength, _TIMM_NOISE)))
            warp = Warp(Image.Resampling[augment.interpolation_for(random.random()).upper()], mean_colour)
            image = operation(image, random.choice((-1, 1)) * noisy, warp)
    return image


def _top_bits(image: Image.Image, bits: int) -> Image.Image:
    """Pillow's ``posterize`` refuses to keep no bit, which timm's strongest does."""
    return image.point(lambda level: level & -(256 >> bits))


def _shadows_raised(image: Image.Image, amount: int) -> Image.Image:
    return image.point(lambda level: level + amount * (level < 128))


# A seed's draws depend on the order of these tables.
OF_TORCHVISION: dict[str, Operation] = {
    "identity": lambda image, *_: image,
    "shear_x": lambda image, x, warp: warp.affine(image, 1, 0.3 * x, 0, 0, 1, 0),
    "shear_y": lambda image, x, warp: warp.affine(image, 1, 0, 0, 0.3 * x, 1, 0),
    "translate_x": lambda image, x, warp: warp.shift(image, int(_TORCHVISION_SHIFT * image.width * x), 0),
    "translate_y": lambda image, x, warp: warp.shift(image, 0, int(_TORCHVISION_SHIFT * image.height * x)),
    "rotate": lambda image, x, warp: image.rotate(30 * x, warp.resample, fillcolor=warp.fill),
    "brightness": lambda image, x, _: ImageEnhance.Brightness(image).enhance(1 + 0.9 * x),
    "color": lambda image, x, _: ImageEnhance.Color(image).enhance(1 + 0.9 * x),
    "contrast": lambda image, x, _: ImageEnhance.Contrast(image).enhance(1 + 0.9 * x),
    "sharpness": lambda image, x, _: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * x),
    "posterize": lambda image, x, _: _top_bits(image, 8 - round(4 * abs(x))),
    "solarize": lambda image, x, _: ImageOps.solarize(image, math.ceil(255 * (1 - abs(x)))),
    "autocontrast": lambda image, *_: ImageOps.autocontrast(image),
    "equalize": lambda image, *_: ImageOps.equalize(image),
}
# Those that grow with the magnitude, which timm calls inc1
OF_TIMM: dict[str, Operation] = {
    **{name: operation for name, operation in OF_TORCHVISION.items() if name != "identity"},
    "translate_x": lambda image, x, warp: warp.shift(image, _TIMM_SHIFT * x * image.width, 0),
    "translate_y": lambda image, x, warp: warp.shift(image, 0, _TIMM_SHIFT * x * image.height),
    "posterize": lambda image, x, _: _top_bits(image, 4 - int(4 * abs(x))),
    "solarize": lambda image, x, _: ImageOps.solarize(image, 256 - int(256 * abs(x))),
    "solarize_add": lambda image, x, _: _shadows_raised(image, int(110 * abs(x))),
    "invert": lambda image, *_: ImageOps.invert(image),
}
