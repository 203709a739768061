"""The arithmetic of scores: precision and recall, average precision, intervals and calibration."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.card import USUAL_THRESHOLD

_Z_FOR_95_PERCENT = 1.959964
_BINS = 10
# How often each (true class, guess) occurred
Pairs = Counter[tuple[int, int]]


class ClassScore(NamedTuple):
    """A share with nothing to divide by is 0, as in scikit-learn."""

    label: int
    name: str
    # The images that have the class, those that were given it, and those in both
    images: int
    guessed: int
    right: int
    # For a multi-label model
    average_precision: float | None = None
    threshold: float | None = None

    @property
    def precision(self) -> float:
        return self.right / max(self.guessed, 1)

    @property
    def recall(self) -> float:
        return self.right / max(self.images, 1)

    @property
    def f1(self) -> float:
        return 2 * self.right / max(self.images + self.guessed, 1)

    @property
    def occurs(self) -> bool:
        return bool(self.images or self.guessed)


class Bin(NamedTuple):
    """The answers whose probability lies in one tenth of the scale."""

    lowest: float
    highest: float
    answers: int
    mean_probability: float
    share_right: float


def softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    weights = np.exp(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def sigmoid(logits: NDArray[Any]) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def hits(
    logits: NDArray[np.float32], labels: NDArray[np.integer[Any]]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Say which samples are hits, in top-1 and in top-5.

    A tie goes to the first class for top-1, and against the label for top-5.
    """
    own, top1 = logits[np.arange(len(labels)), labels][:, None], logits.argmax(axis=1) == labels
    return top1, top1 | ((logits >= own).sum(axis=1) <= 5)


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """Give the range that holds a true share with 95 % confidence. It is sound for few samples too."""
    square = _Z_FOR_95_PERCENT**2
    centre = (right + square / 2) / (total + square)
    reach = math.sqrt(square * (right * (total - right) / total + square / 4)) / (total + square)
    return max(0, centre - reach), min(1, centre + reach)


def average_precisions(logits: NDArray[Any], flags: NDArray[Any]) -> list[float | None]:
    """Give the area under each class's steps of precision over recall. A class without images has none."""
    areas: list[float | None] = []
    for column in range(logits.shape[1]):
        _, guessed, right = _cuts(logits[:, column], flags[:, column])
        gains = np.diff(right, prepend=0)
        areas.append(float(gains @ (right / guessed) / right[-1]) if right[-1] else None)
    return areas


def mean_of_known(values: list[float | None]) -> float:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else 0.0


def best_thresholds(logits: NDArray[Any], flags: NDArray[Any]) -> tuple[float, ...]:
    """Choose the probability that gives each class its highest F1, halfway between two images' logits."""
    thresholds = []
    for column in range(logits.shape[1]):
        levels, guessed, right = _cuts(logits[:, column], flags[:, column])
        if not 0 < right[-1] < guessed[-1]:  # With only one answer, there is nothing to tell apart.
            thresholds.append(USUAL_THRESHOLD)
            continue
        best = int(np.argmax(right / (guessed + right[-1])))
        next_level = levels[best + 1] if best + 1 < len(levels) else levels[best] - 1
        thresholds.append(float(sigmoid((levels[best] + next_level) / 2)))
    return tuple(thresholds)


def scores_of_flags(
    names: Sequence[str],
    has: NDArray[np.bool_],
    is_given: NDArray[np.bool_],
    areas: Sequence[float | None],
    thresholds: Sequence[float],
) -> list[ClassScore]:
    """Score each class of a multi-label model."""
    counts = (one.sum(axis=0).tolist() for one in (has, is_given, has & is_given))
    return list(map(ClassScore, range(len(names)), names, *counts, areas, thresholds))


def scores_of_pairs(names: Sequence[str], labels: Sequence[int], pairs: Pairs) -> list[ClassScore]:
    """Score each class from the cells of a confusion matrix, whose rows have these names and labels."""
    images, guessed = Counter[int](), Counter[int]()
    for (row, column), count in pairs.items():
        images[row] += count
        guessed[column] += count
    return [
        ClassScore(label, name, images[row], guessed[row], pairs[row, row])
        for row, (label, name) in enumerate(zip(labels, names, strict=True))
    ]


def calibration(probabilities: NDArray[Any], are_right: NDArray[Any]) -> list[Bin]:
    """Sort answers by their probability. Empty bins are left out."""
    places = np.minimum(probabilities * _BINS, _BINS - 1).astype(np.intp)
    counts = np.bincount(places, minlength=_BINS)
    stated, right = (np.bincount(places, weights, _BINS) for weights in (probabilities, are_right))
    return [
        Bin(n / _BINS, (n + 1) / _BINS, int(counts[n]), stated[n] / counts[n], right[n] / counts[n])
        for n in np.flatnonzero(counts).tolist()
    ]


def calibration_error(bins: list[Bin]) -> float:
    """Give the mean distance between a stated probability and the share that came true."""
    distances = [abs(one.mean_probability - one.share_right) for one in bins]
    return float(np.average(distances, weights=[one.answers for one in bins]))


def _cuts(scores: NDArray[Any], flags: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """For each score that occurs, from the highest: it, the images that reach it, and the positive ones."""
    order = np.argsort(-scores)
    falling = scores[order].astype(np.float64)
    ends = np.flatnonzero(np.append(falling[1:] != falling[:-1], True))
    return falling[ends], ends + 1, np.cumsum(flags[order], dtype=np.int64)[ends]
