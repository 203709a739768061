"""``class_weights=``: from the setting to a number for each class, and into a loss."""

from collections.abc import Sequence

import numpy as np

from zoo import ZooError
from zoo.card.class_names import listed, positions
from zoo.data.samples import Dataset
from zoo.graph import Arrays
from zoo.runtime import Symbol, mx

# The slash keeps it apart from a model's own names.
_VARIABLE = "batch/class_weights"
Weights = tuple[float, ...]


def class_weights(given: object, classes: Sequence[str], data: Dataset) -> Weights:
    if given is None:
        return ()
    if isinstance(given, list):
        if len(given) != len(classes):
            raise ZooError(
                f"class_weights has {len(given)} numbers for {len(classes)} classes. Give one for each."
            )
        return tuple(map(float, given))
    if isinstance(given, dict):
        return _by_name(given, classes)
    sizes = data.class_sizes(len(classes))
    if data.is_multi_label:  # The images with a class then count as much as those without.
        return tuple(float((len(data) - size) / size) if 0 < size < len(data) else 1.0 for size in sizes)
    mean_size = len(data) / np.count_nonzero(sizes)
    return tuple(float(mean_size / size) if size else 0.0 for size in sizes)


def weighted(by_class: Symbol, weights: Weights) -> Symbol:
    if not weights:
        return by_class
    return mx.sym.broadcast_mul(by_class, mx.sym.var(_VARIABLE, shape=(1, len(weights)), lr_mult=0))


def as_constants(weights: Weights) -> Arrays:
    """Give the array that ``weighted`` reads."""
    return {_VARIABLE: np.array([weights])} if weights else {}


def _by_name(given: dict[object, float], classes: Sequence[str]) -> Weights:
    weights = [1.0] * len(classes)
    places = positions([str(name) for name in given], classes)
    for (name, weight), place in zip(given.items(), places, strict=True):
        if place is None:
            raise ZooError(f"class_weights names {name!r}, but the classes are {listed(classes, 10)}.")
        weights[place] = float(weight)
    return tuple(weights)
