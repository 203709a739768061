"""Random changes to one crop: shifting, turning, blur, RandAugment, colour, erasing, and the user's."""

import math
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from zoo.card import Preprocess
from zoo.card.pixels import as_array
from zoo.data.augment import Augment
from zoo.data.augment.rand_augment import rand_augmented
from zoo.data.decode.pictures import Pixels, RawPicture, to_pixels
from zoo.errors import ZooError

_LUMA = np.array([0.299, 0.587, 0.114])
# The principal components of ImageNet's colours, one in each column, times their published weights
_COMPONENTS = np.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
) * [55.46, 4.794, 1.148]
_ERASED_AREA, _ERASED_ASPECT, _ERASE_ATTEMPTS = (0.02, 1 / 3), 0.3, 10


class Colours(NamedTuple):
    """The mean and the std with which a model normalises each channel, in RGB order."""

    mean: NDArray[np.float32]
    std: NDArray[np.float32]

    @classmethod
    def of(cls, preprocess: Preprocess, channels: int) -> "Colours":
        step = -1 if preprocess.channel_order == "bgr" else 1
        mean, std = (one.mean(axis=(0, 2, 3))[::step] for one in preprocess.mean_and_std())
        return cls(np.resize(mean, channels), np.resize(std, channels))

    @property
    def mean_pixel(self) -> tuple[int, ...]:
        return tuple(_as_pixels(self.mean).tolist())


def apply_effects(pixels: Pixels, augment: Augment, colours: Colours, random: Random) -> Pixels:
    if augment.pad:
        pixels = _shifted(pixels, augment.pad, random)
    if augment.vertical_flip and random.random() < 0.5:
        pixels = pixels[::-1]
    if augment.rotate or augment.blur or augment.rand_augment or augment.color_jitter or augment.pca_noise:
        image = RawPicture(pixels).decode(pixels.shape[2])
        if augment.rotate:
            image = image.rotate(random.uniform(-augment.rotate, augment.rotate), Image.Resampling.BILINEAR)
        if augment.blur and random.random() < 0.5:
            image = image.filter(ImageFilter.GaussianBlur(random.uniform(0, augment.blur)))
        if augment.rand_augment:
            image = rand_augmented(image, augment, colours.mean_pixel, random)
        if augment.color_jitter or augment.pca_noise:
            image = _recoloured(image, augment, random)
        pixels = to_pixels(image)
    if random.random() < augment.erase:
        pixels = _erased(pixels, augment.erase_noise, colours, random)
    if augment.function:
        pixels = changed_by(augment.function, pixels, seed=random.getrandbits(64))
    return pixels


def changed_by(function: Callable[[Any, np.random.Generator], Any], pixels: Pixels, seed: int) -> Pixels:
    """Call the user's function on a copy of an image, and check what it gives."""
    try:
        result = function(pixels.copy(), np.random.default_rng(seed))
    except Exception as error:
        raise ZooError(
            f"Augment's function raised {error!r}. "
            f"It gets a uint8 array of {pixels.shape} and a NumPy generator."
        ) from error
    changed = as_array(result)
    changed = changed[..., None] if changed.ndim == 2 else changed
    if changed.dtype != np.uint8 or changed.shape != pixels.shape:
        given = "None" if result is None else f"{changed.dtype} of {changed.shape}"
        raise ZooError(f"Augment's function must return uint8 pixels of {pixels.shape}, not {given}.")
    return changed


def _shifted(pixels: Pixels, pad: int, random: Random) -> Pixels:
    """Shift an image, as a black border of ``pad`` pixels and a random crop of the old size would."""
    (rows_to, rows_from), (columns_to, columns_from) = (
        _overlap(size, random.randint(-pad, pad)) for size in pixels.shape[:2]
    )
    shifted = np.zeros_like(pixels)
    shifted[rows_to, columns_to] = pixels[rows_from, columns_from]
    return shifted


def _overlap(size: int, shift: int) -> tuple[slice, slice]:
    kept, target, source = max(0, size - abs(shift)), max(0, shift), max(0, -shift)
    return slice(target, target + kept), slice(source, source + kept)


def _recoloured(image: Image.Image, augment: Augment, random: Random) -> Image.Image:
    """Brightness, contrast, saturation and PCA noise are all linear, so one pass makes them."""
    jitter = augment.color_jitter
    brightness, contrast, saturation = (random.uniform(1 - jitter, 1 + jitter) for _ in range(3))
    counts = np.array(image.convert("L").histogram())
    noise = _COMPONENTS @ [random.gauss(0, augment.pca_noise) for _ in range(3)]
    offsets = brightness * (1 - contrast) * (counts @ np.arange(256)) / counts.sum() + noise
    if image.mode == "L":
        levels = brightness * contrast * np.arange(256) + _LUMA @ offsets
        return image.point(levels.round().clip(0, 255).astype(int).tolist())
    matrix = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
    return image.convert("RGB", tuple(np.column_stack([matrix, offsets]).ravel()))


def _erased(pixels: Pixels, noise: str, colours: Colours, random: Random) -> Pixels:
    """Fill a rectangle with noise."""
    height, width, _ = pixels.shape
    pixels = pixels.copy()
    for _ in range(_ERASE_ATTEMPTS):
        area, aspect = height * width * random.uniform(*_ERASED_AREA), _ERASED_ASPECT ** random.uniform(-1, 1)
        rows, columns = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if rows < height and columns < width:
            top, left = random.randint(0, height - rows), random.randint(0, width - columns)
            patch = pixels[top : top + rows, left : left + columns]
            patch[:] = _noise(patch.shape, noise, colours, random)
            break
    return pixels


def _noise(shape: tuple[int, ...], kind: str, colours: Colours, random: Random) -> Pixels:
    if kind == "uniform":
        return np.frombuffer(random.randbytes(math.prod(shape)), np.uint8).reshape(shape)
    normal = np.random.default_rng(random.getrandbits(64)).standard_normal(shape, np.float32)
    return _as_pixels(colours.mean + colours.std * normal)


def _as_pixels(levels: NDArray[np.float32]) -> Pixels:
    return levels.round().clip(0, 255).astype(np.uint8)
