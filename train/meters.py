"""Loss, accuracy and time, as sums that add up exactly over batches of any size."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.evaluation import hits


@dataclass
class Totals:
    samples: int = 0
    loss: float = 0
    top1: int = 0
    top5: int = 0
    # Samples of a validation set that could not be decoded, and are in no other figure
    unreadable: int = 0
    # Samples and seconds outside the warm-up, and the part of those seconds spent waiting for data
    timed_samples: int = 0
    seconds: float = 0
    waiting: float = 0
    # The user's metrics
    own: dict[str, float] = field(default_factory=dict)

    @classmethod
    def sum_of(cls, tuples: Iterable[Sequence[Any]]) -> "Totals":
        total = cls()
        for values in tuples:
            total.add(cls(*values))
        return total

    def add(self, other: "Totals") -> None:
        mine, theirs = vars(self), vars(other)
        for name in _SUMS:
            mine[name] += theirs[name]
        for name, value in other.own.items():
            self.own[name] = self.own.get(name, 0) + value

    def keep_metrics(self, names: Iterable[str]) -> None:
        """A metric that is new has not seen the samples so far, so their mean is unknown."""
        self.own = {name: self.own.get(name, math.nan if self.samples else 0) for name in names}

    def means(self) -> dict[str, float]:
        sums = {"loss": self.loss, "top1": self.top1, "top5": self.top5, **self.own}
        return {name: value / self.samples for name, value in sums.items()} if self.samples else {}

    def speed(self) -> dict[str, float]:
        if not self.timed_samples:
            return {}
        return {
            "samples_per_second": self.timed_samples / self.seconds,
            "data_wait": min(1, self.waiting / self.seconds),
        }


_SUMS = [one.name for one in fields(Totals) if one.name != "own"]


def score(logits: NDArray[np.float32], labels: NDArray[Any], loss: float | None = None) -> Totals:
    """Hits, and cross-entropy unless the loss is known. A mixed image counts for its larger share."""
    shares = None
    if labels.ndim == 2:
        shares, labels = labels, labels.argmax(axis=1)
    if loss is not None:
        first, among_five = hits(logits, labels)
        return Totals(len(labels), loss, int(first.sum()), int(among_five.sum()))
    with np.errstate(invalid="ignore", over="ignore"):
        own = logits[np.arange(len(labels)), labels][:, None]
        highest = logits.max(axis=1, keepdims=True)
        wanted = own if shares is None else (logits * shares).sum(axis=1, keepdims=True)
        losses = np.log(np.exp(logits - highest).sum(axis=1, keepdims=True)) + (highest - wanted)
    top1, top5 = (np.isfinite(losses[:, 0]) & one for one in hits(logits, labels))
    return Totals(len(labels), float(losses.sum(dtype=np.float64)), int(top1.sum()), int(top5.sum()))


class Stopwatch:
    def __init__(self) -> None:
        self._since = time.perf_counter()

    def lap(self) -> float:
        """The seconds since the last lap."""
        previous, self._since = self._since, time.perf_counter()
        return self._since - previous
