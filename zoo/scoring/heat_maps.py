"""Lays a heat map over the image that it explains."""

import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from zoo.card import Card
from zoo.data.augment.transforms import central_crop, coarsely, seen_box
from zoo.data.decode.pictures import Picture
from zoo.data.samples.inputs import picture_of
from zoo.system.atomic import atomic_file
from zoo.system.outputs import HEAT_MAP_ENDING
from zoo.system.storage import writing_to
from zoo.tasks.metrics import Prediction

Heat = NDArray[np.float32]
# From a preprocessed batch and a class number for each image, to a coarse grid of heat for each
Explainer = Callable[[NDArray[np.float32], Sequence[int]], Heat]
_LONGEST_NAME = 200
# From no heat to the most, in RGBA: the rest of the image is dimmed, and the peak is yellow.
_COLOURS = np.array([(0, 0, 40, 110), (120, 0, 120, 110), (240, 40, 20, 130), (255, 240, 60, 150)])


def as_batch(pictures: Sequence[Picture], card: Card) -> NDArray[np.float32]:
    crops = [central_crop(picture, card.input_shape, card.preprocess) for picture in pictures]
    return card.preprocess.normalize(np.stack(crops))


def over_image(grid: Heat, image_size: tuple[int, int], card: Card, size: tuple[int, int]) -> Heat:
    """Enlarge a grid to a (width, height) that stands for the whole image. What was cropped off gets 0."""
    _, height, width = card.input_shape
    over_input = Image.fromarray(grid).resize((width, height), Image.Resampling.BICUBIC)
    left, top, right, bottom = seen_box(image_size, card.input_shape, card.preprocess)
    across, down = width / (right - left), height / (bottom - top)
    whole = (-left * across, -top * down, (image_size[0] - left) * across, (image_size[1] - top) * down)
    heat = np.array(over_input.transform(size, Image.Transform.EXTENT, whole, Image.Resampling.BILINEAR))
    np.maximum(heat, 0, out=heat)
    return heat / (heat.max() or 1)


def in_colour(heat: Heat) -> Image.Image:
    """Make the translucent layer that shows a heat map."""
    stops, levels = np.linspace(0, 255, len(_COLOURS)), np.arange(256)
    palette = np.column_stack([np.interp(levels, stops, channel) for channel in _COLOURS.T]).astype(np.uint8)
    return Image.fromarray(palette[(heat * 255).astype(np.uint8)])


def shrunk(picture: Picture, side: int) -> Image.Image:
    """Give a grey or RGB copy that is no larger than ``side``, and has none of the file's metadata."""
    image, _ = coarsely(picture, picture.channels, max(picture.size) / side)
    image = image.convert("L" if picture.channels == 1 else "RGB")
    image.thumbnail((side, side), Image.Resampling.BILINEAR)
    image.info.clear()
    return image


@dataclass(frozen=True)
class HeatMapFiles:
    """Writes each image with its heat map into ``folder``, at the path that the image has below ``root``."""

    folder: Path
    root: Path | None
    card: Card
    explain: Explainer

    def write(self, image: Path, predictions: Sequence[Prediction]) -> None:
        """Explain the first of the predictions. An image that was given no class has no heat."""
        picture = picture_of(image, self.card.preprocess.window)
        grid = np.zeros((1, 1), np.float32)
        if predictions:
            (grid,) = self.explain(as_batch([picture], self.card), [predictions[0].index])
        layer = in_colour(over_image(grid, picture.size, self.card, picture.size))
        drawn = picture.decode(3).convert("RGB")
        drawn.paste(layer, mask=layer)
        drawn.info.clear()
        target = self.folder / os.path.relpath(image.parent, self.root) / _name_for(image)
        with writing_to(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(target) as file:
                drawn.save(file, "JPEG", quality=90)


def _name_for(image: Path) -> str:
    """Add the ending to an image's name. One that leaves no room for it is shortened."""
    name = os.fsencode(image.name)
    if len(name) > _LONGEST_NAME:
        return f"{image.name[:40]}-{zlib.crc32(name):08x}{HEAT_MAP_ENDING}"
    return image.name + HEAT_MAP_ENDING
