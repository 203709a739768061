"""Mixup and CutMix: each image of a batch takes in a share of the one at the opposite end."""

import math
from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.data.augment import Augment
from zoo.data.decode.pictures import Pixels


def mix(images: Pixels, augment: Augment, randoms: Sequence[Random]) -> tuple[Pixels, list[float]]:
    """Mix the images, and say for each what share of it now comes from its opposite."""
    mixed = images.copy()
    taken = [_take_in(mixed[row], images[-1 - row], augment, random) for row, random in enumerate(randoms)]
    return mixed, taken


def mixed_labels(labels: NDArray[Any], taken: NDArray[np.float64], classes: int) -> NDArray[np.float32]:
    """Give each mixed image's share of every class."""
    if labels.ndim == 2:
        return ((1 - taken[:, None]) * labels + taken[:, None] * labels[::-1]).astype(np.float32)
    shares, rows = np.zeros((len(labels), classes), np.float32), np.arange(len(labels))
    shares[rows, labels] = 1 - taken
    shares[rows, labels[::-1]] += taken
    return shares


def _take_in(image: Pixels, other: Pixels, augment: Augment, random: Random) -> float:
    if random.random() >= augment.mix_probability:
        return 0
    if augment.cutmix and (not augment.mixup or random.random() < 0.5):
        return _paste(image, other, random.betavariate(augment.cutmix, augment.cutmix), random)
    parts = round(256 * random.betavariate(augment.mixup, augment.mixup))  # In 256ths, to stay in 16 bits
    image[:] = (image.astype(np.uint16) * (256 - parts) + other.astype(np.uint16) * parts + 128) >> 8
    return parts / 256


def _paste(image: Pixels, other: Pixels, share: float, random: Random) -> float:
    """Paste a box of the other image, and give the share that it has once the image's edges have cut it."""
    box = tuple(_span(size, round(size * math.sqrt(share)), random) for size in image.shape[:2])
    image[box] = other[box]
    return image[box].size / image.size


def _span(size: int, length: int, random: Random) -> slice:
    start = random.randrange(size) - length // 2
    return slice(max(0, start), start + length)
