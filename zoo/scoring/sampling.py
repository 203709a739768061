"""Draws some images, with or without labels, from whatever a user passes."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from zoo.card import Card
from zoo.card.pixels import is_array
from zoo.data.datasets import open_dataset
from zoo.data.samples import inputs
from zoo.data.sources.walk import IMAGE_ENDINGS
from zoo.errors import ZooError
from zoo.scoring.batches import Floats, batches_of, image_batches
from zoo.scoring.evaluate import loader_for
from zoo.system.storage import user_path

log = logging.getLogger(__name__)

_BATCH_SIZE = 32


def sampled(data: Any, card: Card, count: int) -> Floats:
    """Give up to ``count`` preprocessed images, in a random order that is always the same."""
    return np.concatenate([np.empty((0, *card.input_shape), np.float32), *sampled_batches(data, card, count)])


def sampled_batches(data: Any, card: Card, count: int) -> Iterator[Floats]:
    """Give the same images, a batch at a time."""
    if inputs.is_path(data) and not _may_exist(user_path(data)):
        raise ZooError(f"There is no {data}. Pass a folder of images, or labelled data such as a .rec file.")
    for batch in _unlabelled(data, card, count) if _are_images(data) else _labelled(data, card):
        yield batch[:count]
        count -= len(batch)
        if count <= 0:
            return


def _may_exist(path: Path) -> bool:
    """Say whether it names a file, a folder, a pack by its prefix, or shards by a pattern."""
    return (
        path.exists() or any(mark in str(path) for mark in "*?[{") or any(path.parent.glob(f"{path.name}*"))
    )


def _are_images(data: Any) -> bool:
    if inputs.is_path(data):
        path = user_path(data)
        return any(
            one.name.lower().endswith(IMAGE_ENDINGS) for one in (path.rglob("*") if path.is_dir() else [path])
        )
    if isinstance(data, list | tuple) and len(data) > 2:
        if _is_labelled(data[0]):
            return False
        return not inputs.is_path(data[0]) or _are_images(data[0])
    return is_array(data) and not hasattr(data, "columns")


def _is_labelled(item: Any) -> bool:
    """Say whether a list's item is a data set's, such as (image, label), and not an image's rows."""
    if isinstance(item, Mapping):
        return True
    return isinstance(item, list | tuple) and len(item) == 2 and inputs.numbers_in(item) is None


def _unlabelled(data: Any, card: Card, count: int) -> Iterator[Floats]:
    generator = np.random.default_rng(0)
    values = inputs.numbers_in(data)
    if values is not None:
        return batches_of(values[generator.permutation(len(values))[:count]], card)
    images = list(inputs.each_image(data, card.input_shape))
    shuffled = [images[place] for place in generator.permutation(len(images))]
    return (batch for _, batch in image_batches(shuffled, card, skip=log.warning))


def _labelled(data: Any, card: Card) -> Iterator[Floats]:
    source = open_dataset(data, card.preprocess.window, task=card.task)
    with closing(loader_for(card, source, _BATCH_SIZE, shuffle=True)) as loader:
        for images, _ in loader:
            yield np.array(images) if source.preprocessed else card.preprocess.normalize(images)
