"""Chooses the training images that a probe learns from."""

import numpy as np
from numpy.typing import NDArray

from zoo.data.samples import Dataset

# For cross-validation, and for the probe that the head starts from
IMAGES_TO_TUNE, IMAGES_TO_FIT = 480, 4800
_MOST_CLASSES_TO_TUNE = 60


def images_to_probe(train: Dataset, seed: int) -> NDArray[np.int64]:
    """List images so that the classes take turns, since a rare class matters as much as a common one.

    The first ones, which are for cross-validation, come from so few classes that each has several.
    """
    generator = np.random.default_rng(seed)
    shuffled = generator.permutation(len(train))
    classes = _rarest_classes(train)[shuffled]
    in_turn = np.argsort(_turns(classes), kind="stable")
    shuffled, classes = shuffled[in_turn], classes[in_turn]
    tuned_classes = generator.permutation(np.unique(classes))[:_MOST_CLASSES_TO_TUNE]
    first = np.flatnonzero(np.isin(classes, tuned_classes))[:IMAGES_TO_TUNE]
    return np.concatenate([shuffled[first], np.delete(shuffled, first)])[:IMAGES_TO_FIT]


def _rarest_classes(train: Dataset) -> NDArray[np.int64]:
    """Give each image's class: of several, the rarest."""
    if train.labels.ndim == 1:
        return train.labels
    classes = np.full(len(train), -1)
    for label in np.argsort(-train.class_sizes(train.num_classes), kind="stable"):
        classes[train.labels[:, label] != 0] = label
    return classes


def _turns(classes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Count, for each image, the earlier images of its class."""
    order = np.argsort(classes, kind="stable")
    turns = np.empty(len(classes), np.int64)
    turns[order] = np.arange(len(classes)) - np.searchsorted(classes[order], classes[order])
    return turns
