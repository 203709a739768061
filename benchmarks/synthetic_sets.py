"""``python -m benchmarks.synthetic_sets FOLDER``: small seeded sets on which the usual recipe goes wrong.

Each function writes ``folder/train/CLASS`` and ``folder/test/CLASS``, with ``count`` images in each half.
``side`` is an image's height.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from zoo.data.records import mnist
from zoo.data.sources.idx import parse_idx, unzipped

# Where Debian's dataset-fashion-mnist puts the IDX files
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_SPLITS = ("train", "test")
# The corners of an arrow that points to the right, within a square from -1 to 1
_ARROW = np.array([(-1, -0.25), (0.1, -0.25), (0.1, -0.7), (1, 0), (0.1, 0.7), (0.1, 0.25), (-1, 0.25)])


def edge_marks(folder: Path, count: int = 200, side: int = 160, seed: int = 0) -> Path:
    """Write metal strips of about 3:1. Some have a hole or a crack at one end, outside a central crop."""

    def draw(label: str, generator: Generator) -> Image.Image:
        width = round(side * generator.uniform(2.8, 3.2))
        shading = 12 * _clouds(generator, (side, width), (3, 8))
        brushing = 9 * _clouds(generator, (side, width), (side // 2, 6))
        colour = generator.uniform(130, 190) + generator.uniform(-12, 12, 3)
        image = _as_image((shading + brushing)[..., None] + colour, generator)
        from_end = width * generator.uniform(0.06, 0.14)
        centre = np.array(
            [generator.choice([from_end, width - from_end]), side * generator.uniform(0.2, 0.8)]
        )
        ink = (int(generator.integers(15, 60)),) * 3
        if label == "hole":
            radius = side * generator.uniform(0.06, 0.09)
            ImageDraw.Draw(image).ellipse([*(centre - radius), *(centre + radius)], fill=ink)
        if label == "crack":
            zigzag = np.stack([generator.uniform(-0.03, 0.03, 5), np.linspace(-0.16, 0.16, 5)], axis=1)
            points = centre + side * _turned(zigzag, generator.uniform(-60, 60))
            ImageDraw.Draw(image).line(points.ravel().tolist(), fill=ink, width=max(1, side // 32))
        return image

    return _write(folder, ("crack", "hole", "sound"), draw, count, seed)


def handedness(folder: Path, count: int = 200, side: int = 160, seed: int = 0) -> Path:
    """Write arrows that point left or right, so that a horizontal flip changes the class."""

    def draw(label: str, generator: Generator) -> Image.Image:
        clouds = np.stack([_clouds(generator, (side, side), (5, 5)) for _ in "rgb"], axis=-1)
        background, ink = generator.permutation(
            [generator.uniform(0, 100, 3), generator.uniform(155, 255, 3)]
        )
        image = _as_image(background + 18 * clouds, generator)
        radius = side * generator.uniform(0.18, 0.34)
        centre = generator.uniform(radius + 0.08 * side, 0.92 * side - radius, 2)
        corners = centre + radius * _turned(_ARROW, generator.uniform(-20, 20))
        ImageDraw.Draw(image).polygon(corners.ravel().tolist(), fill=tuple(map(int, ink)))
        if label == "left":
            return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return image

    return _write(folder, ("left", "right"), draw, count, seed)


def scans(folder: Path, count: int = 200, side: int = 160, seed: int = 0) -> Path:
    """Write 16-bit scans that use 12 bits. Some have a bright nodule or a dark cyst in their tissue."""

    def draw(label: str, generator: Generator) -> Image.Image:
        y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
        body = np.hypot(x / generator.uniform(0.75, 0.95), y / generator.uniform(0.75, 0.95)) < 1
        tissue = generator.uniform(1700, 2300) + 220 * _clouds(generator, (side, side), (12, 12))
        across, down = generator.uniform(-0.4, 0.4, 2)
        spot = np.exp(-((np.hypot(x - across, y - down) / generator.uniform(0.1, 0.18)) ** 4))
        contrast = {"clear": 0, "cyst": -1, "nodule": 1}[label] * generator.uniform(700, 1200)
        values = np.where(body, tissue + contrast * spot, 150) + generator.normal(0, 60, body.shape)
        return Image.fromarray(values.clip(0, 4095).astype(np.uint16))

    return _write(folder, ("clear", "cyst", "nodule"), draw, count, seed)


def fashion(folder: Path, count: int = 200, seed: int = 0, source: Path = FASHION_MNIST) -> Path:
    """Write a sample of Fashion-MNIST's training and test images, as many of each class."""
    names = [name.partition("/")[0] for name in mnist.SETS["fashion_mnist"].classes]
    files, generator = mnist.find_files(source), np.random.default_rng(seed)
    for split, image_file, label_file in zip(_SPLITS, files[::2], files[1::2], strict=True):
        images = parse_idx(unzipped(image_file.read_bytes()), 3, image_file)
        labels = parse_idx(unzipped(label_file.read_bytes()), 1, label_file)
        for label, name in enumerate(names):
            for number in generator.choice(
                np.flatnonzero(labels == label), count // len(names), replace=False
            ):
                _save(Image.fromarray(images[number]), folder / split / name, number)
    return folder


SETS: dict[str, Callable[[Path], Path]] = {
    one.__name__: one for one in (edge_marks, handedness, scans, fashion)
}


def _write(
    folder: Path, labels: Sequence[str], draw: Callable[[str, Generator], Image.Image], count: int, seed: int
) -> Path:
    for half, split in enumerate(_SPLITS):
        for number in range(count):
            label = labels[number % len(labels)]
            _save(draw(label, np.random.default_rng([seed, half, number])), folder / split / label, number)
    return folder


def _save(image: Image.Image, folder: Path, number: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    image.save(folder / f"{number:05}.png", compress_level=1)


def _clouds(generator: Generator, shape: tuple[int, int], cells: tuple[int, int]) -> NDArray[Any]:
    """Draw smooth noise with a deviation of about 1, by enlarging a grid of ``cells``."""
    coarse = Image.fromarray(generator.standard_normal(cells, np.float32))
    return np.asarray(coarse.resize(shape[::-1], Image.Resampling.BICUBIC))


def _as_image(values: NDArray[Any], generator: Generator) -> Image.Image:
    """Add a sensor's noise, and round to 8 bits."""
    noise = generator.normal(0, 4, (*values.shape[:2], 1))
    return Image.fromarray((values + noise).clip(0, 255).astype(np.uint8))


def _turned(points: NDArray[Any], degrees: float) -> NDArray[Any]:
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return points @ np.array([[cos, sin], [-sin, cos]])


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    for name, write in SETS.items():
        print(write(folder / name))


if __name__ == "__main__":
    main()
