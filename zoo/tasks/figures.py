"""The arithmetic of scores: precision and recall, intervals and calibration."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Z_FOR_95_PERCENT = 1.959964
_BINS = 10
# How often each (true class, guess) occurred
Pairs = Counter[tuple[int, int]]
# The lowest and highest value of a range that holds the true one with 95 % confidence
Interval = tuple[float, float]
# Some probabilities, and which of them came true
Answers = tuple[NDArray[Any], NDArray[Any]]
# A mean probability within this of the share that is right counts as calibrated, even in a large set.
_WELL_CALIBRATED = 0.01


class Estimate(NamedTuple):
    value: float
    interval: Interval


class ClassScore(NamedTuple):
    """A share with nothing to divide by is 0, as in scikit-learn."""

    label: int
    name: str
    # The images that have the class, those that were given it, and those in both
    images: int
    guessed: int
    right: int
    # For a task in which each class has a threshold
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
    def strength(self) -> float:
        """How well the model finds the class: its average precision if it has one, or else its recall."""
        return self.recall if self.average_precision is None else self.average_precision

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


class Confidence(NamedTuple):
    """What becomes of a model's answers if only those that reach a threshold are kept."""

    # For each threshold from 0 to 99 %: the answers that are kept, and the right ones among them
    kept: list[int]
    right: list[int]
    # The mean probability of all answers
    stated: float

    @property
    def answers(self) -> int:
        return self.kept[0]

    @property
    def verdict(self) -> str:
        """Compare the mean probability with the interval of the share that is right."""
        low, high = wilson_interval(self.right[0], self.answers)
        share_right = self.right[0] / self.answers
        if self.stated > max(high, share_right + _WELL_CALIBRATED):
            return "over-confident"
        if self.stated < min(low, share_right - _WELL_CALIBRATED):
            return "under-confident"
        return "neither clearly over- nor under-confident"


def softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    weights = np.exp(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def sigmoid(logits: NDArray[Any]) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def wilson_interval(right: float, total: float) -> Interval:
    """Give the range that holds a true share with 95 % confidence. It is sound for few samples too."""
    square = Z_FOR_95_PERCENT**2
    centre = (right + square / 2) / (total + square)
    reach = math.sqrt(square * (right * (total - right) / total + square / 4)) / (total + square)
    return max(0, centre - reach), min(1, centre + reach)


def share(value: float, samples: float) -> Estimate:
    return Estimate(value, wilson_interval(value * samples, samples))


def mean_over_classes(shares: list[float], samples: list[float]) -> Estimate:
    """Average a share over classes, each of which was measured on its own number of samples.

    The interval is Wilson's, for the size of set on which a single share would vary as much.
    """
    if not shares:
        return Estimate(0.0, (0.0, 1.0))
    sizes = np.array(samples, np.float64)
    smoothed = (np.array(shares) * sizes + 0.5) / (sizes + 1)  # A class without mistakes varies too.
    variance = (smoothed * (1 - smoothed) / sizes).sum() / len(sizes) ** 2
    effective_size = smoothed.mean() * (1 - smoothed.mean()) / variance
    return share(sum(shares) / len(shares), float(effective_size))


def interval_of_mean(values: NDArray[Any]) -> Interval:
    """Give the normal interval for the mean of a value that each sample has."""
    mean = values.mean(dtype=np.float64)
    reach = Z_FOR_95_PERCENT * values.std(dtype=np.float64) / math.sqrt(max(len(values) - 1, 1))
    return float(mean - reach), float(mean + reach)


def describe_interval(interval: Interval, style: str = ".1%") -> str:
    return f"95% interval {interval[0]:{style}} to {interval[1]:{style}}"


def mean_of_known(values: list[float | None]) -> float:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else 0.0


def _in_bins(blocks: Iterable[Answers], bins: int) -> NDArray[np.float64]:
    """Sort answers by their probability. For each bin: their count, their sum, and the right ones."""
    totals = np.zeros((3, bins))
    for probabilities, are_right in blocks:
        places = np.minimum(probabilities * bins, bins - 1).astype(np.intp)
        totals += [np.bincount(places, weights, bins) for weights in (None, probabilities, are_right)]
    return totals


def confidence(blocks: Iterable[Answers]) -> Confidence:
    counts, stated, right = _in_bins(blocks, 100)
    kept, kept_right = (one[::-1].cumsum()[::-1].astype(int).tolist() for one in (counts, right))
    return Confidence(kept, kept_right, stated.sum() / max(kept[0], 1))


def calibration(blocks: Iterable[Answers]) -> list[Bin]:
    counts, stated, right = _in_bins(blocks, _BINS)
    return [
        Bin(n / _BINS, (n + 1) / _BINS, int(counts[n]), stated[n] / counts[n], right[n] / counts[n])
        for n in np.flatnonzero(counts).tolist()
    ]


def calibration_error(bins: list[Bin]) -> float:
    """Give the mean distance between a stated probability and the share that came true."""
    distances = [abs(one.mean_probability - one.share_right) for one in bins]
    return float(np.average(distances, weights=[one.answers for one in bins]))
