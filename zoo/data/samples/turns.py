"""Orders a set's images so that any first few of them show as many classes as they can."""

import numpy as np
from numpy.typing import NDArray

from zoo.data.samples import Dataset

Indices = NDArray[np.int64]
# A probe's penalty is chosen on this many images, from so few classes that each has several.
IMAGES_TO_TUNE, _MOST_CLASSES_TO_TUNE = 480, 60


def in_turns(dataset: Dataset, seed: int) -> Indices:
    """List the images so that the classes take turns, since a rare class matters as much as a common one."""
    return _in_turns(rarest_classes(dataset), np.random.default_rng(seed))


def for_tuning_first(dataset: Dataset, seed: int) -> Indices:
    """List the images as ``in_turns`` does, but start with those to tune a probe on."""
    generator, classes = np.random.default_rng(seed), rarest_classes(dataset)
    images = _in_turns(classes, generator)
    tuned_classes = generator.permutation(np.unique(classes))[:_MOST_CLASSES_TO_TUNE]
    first = np.flatnonzero(np.isin(classes[images], tuned_classes))[:IMAGES_TO_TUNE]
    return np.concatenate([images[first], np.delete(images, first)])


def rarest_classes(dataset: Dataset) -> Indices:
    """Give each image's class: of several the rarest, and of none -1."""
    if not dataset.is_multi_label:
        return dataset.labels
    classes = np.full(len(dataset), -1)
    for label in np.argsort(-dataset.class_sizes(dataset.num_classes), kind="stable"):
        classes[dataset.labels[:, label] != 0] = label
    return classes


def _in_turns(classes: Indices, generator: np.random.Generator) -> Indices:
    shuffled = generator.permutation(len(classes))
    order = np.argsort(classes[shuffled], kind="stable")
    by_class = classes[shuffled][order]
    # For each image, the count of the earlier images of its class
    turns = np.empty(len(classes), np.int64)
    turns[order] = np.arange(len(classes)) - np.searchsorted(by_class, by_class)
    return shuffled[np.argsort(turns, kind="stable")]
