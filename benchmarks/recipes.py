"""``python -m benchmarks.recipes PHOTOS``: how much a recipe's augmentation changes images, beside timm's."""

import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from timm.data import constants
from timm.data.transforms_factory import create_transform

from train.config.recipes import with_recipe
from zoo import Preprocess
from zoo.data import Augment, Loader
from zoo.data.augment import SETTINGS

# The arguments of the authors' scripts
AUTHORS: dict[str, dict[str, Any]] = {
    "a1": {"input_size": 224, "auto_augment": "rand-m7-mstd0.5-inc1", "interpolation": "random"},
    "a3": {"input_size": 160, "auto_augment": "rand-m6-mstd0.5-inc1", "interpolation": "random"},
    "deit": {
        "input_size": 224,
        "auto_augment": "rand-m9-mstd0.5-inc1",
        "interpolation": "bicubic",
        "re_prob": 0.25,
        "re_mode": "pixel",
    },
}
TOLERANCE = 0.1
_MEAN, _STD = (
    255 * np.array(one) for one in (constants.IMAGENET_DEFAULT_MEAN, constants.IMAGENET_DEFAULT_STD)
)
Images = NDArray[Any]


class Change(NamedTuple):
    """Figures over the augmented images, each of which counts with its pixels' mean absolute change."""

    mean: float
    percentile_90: float


@click.command()
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--draws", default=25, show_default=True, type=click.IntRange(1), help="For each photograph.")
def main(photos: Path, draws: int) -> None:
    """Exits with 1 unless every figure is within 10 % of timm's."""
    paths, is_close = sorted(photos.iterdir()), True
    print(
        f"The change to the pixels, in levels of 255, over {draws} draws for each of {len(paths)} photographs"
    )
    print(f"{'recipe':8}{'figure':15}{'ours':>8}{'timm':>8}{'ratio':>8}")
    for recipe, arguments in AUTHORS.items():
        size = arguments["input_size"]
        images = np.stack([np.array(Image.open(path).convert("RGB").resize((size, size))) for path in paths])
        for figure, ours, timms in zip(Change._fields, *changes(recipe, images, draws), strict=True):
            print(f"{recipe:8}{figure:15}{ours:8.1f}{timms:8.1f}{ours / timms:8.3f}", flush=True)
            is_close &= abs(ours / timms - 1) <= TOLERANCE
    sys.exit(0 if is_close else "Error: a figure differs from timm's by more than 10 %.")


def changes(recipe: str, images: Images, draws: int) -> tuple[Change, Change]:
    """Measure ours and timm's without crops, flips and mixing, whose changes would drown the others."""
    return _change(_ours, recipe, images, draws), _change(_timms, recipe, images, draws)


def augmentation_of(recipe: str) -> Augment:
    _, data = with_recipe(recipe, {})
    return Augment(**{key: data[key] for key in SETTINGS if key in data})


def _change(side: Callable[..., Iterator[Images]], recipe: str, images: Images, draws: int) -> Change:
    of_each = [
        np.abs(one.astype(np.float32) - images).mean(axis=(1, 2, 3)) for one in side(recipe, images, draws)
    ]
    return Change(float(np.mean(of_each)), float(np.percentile(of_each, 90)))


def _ours(recipe: str, images: Images, draws: int) -> Iterator[Images]:
    augment = replace(augmentation_of(recipe), random_crop=False, mirror=False, mixup=0, cutmix=0)
    shape = 3, images.shape[1], images.shape[2]
    data, preprocess = (images, np.zeros(len(images), int)), Preprocess.usual(shape)
    loader = Loader(data, len(images), shape=shape, augment=augment, preprocess=preprocess, workers=1)
    for epoch in range(draws):
        yield from (batch.images for batch in loader.epoch(epoch))


def _timms(recipe: str, images: Images, draws: int) -> Iterator[Images]:
    _, operations, to_input = create_transform(**AUTHORS[recipe], is_training=True, separate=True)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    for _ in range(draws):
        inputs = torch.stack([to_input(operations(Image.fromarray(image))) for image in images])
        yield inputs.permute(0, 2, 3, 1).numpy() * _STD.astype(np.float32) + _MEAN.astype(np.float32)


if __name__ == "__main__":
    main()
