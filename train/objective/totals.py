"""Loss, scores and time, as sums that add up exactly over batches of any size."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

_NUMBERS = ("samples", "loss", "timed_samples", "seconds", "waiting")


@dataclass
class Totals:
    samples: int = 0
    loss: float = 0
    # The task's scores, and the user's metrics
    scores: dict[str, float] = field(default_factory=dict)
    own: dict[str, float] = field(default_factory=dict)
    # Samples and seconds outside the warm-up, and the part of those seconds spent waiting for data
    timed_samples: int = 0
    seconds: float = 0
    waiting: float = 0

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Totals":
        known = {name: content[name] for name in (*_NUMBERS, "own")}
        others = {*known, "unreadable"}  # Version 1 of a checkpoint has that key, which is always 0.
        return cls(**known, scores={name: value for name, value in content.items() if name not in others})

    def to_json(self) -> dict[str, Any]:
        """Give the form in which it is stored in a checkpoint, and sent to other workers."""
        return {name: getattr(self, name) for name in (*_NUMBERS, "own")} | self.scores

    @classmethod
    def sum_of(cls, parts: Iterable["Totals"]) -> "Totals":
        total = cls()
        for part in parts:
            total.add(part)
        return total

    def add(self, other: "Totals") -> None:
        mine, theirs = vars(self), vars(other)
        for name in _NUMBERS:
            mine[name] += theirs[name]
        for sums, more in ((self.scores, other.scores), (self.own, other.own)):
            for name, value in more.items():
                sums[name] = sums.get(name, 0) + value

    def keep_metrics(self, names: Iterable[str]) -> None:
        """Keep just these metrics. A new one has not seen the samples so far, so their mean is unknown."""
        self.own = {name: self.own.get(name, math.nan if self.samples else 0) for name in names}

    def means(self) -> dict[str, float]:
        sums = {"loss": self.loss, **self.scores, **self.own}
        return {name: value / self.samples for name, value in sums.items()} if self.samples else {}

    def speed(self) -> dict[str, float]:
        if not self.timed_samples:
            return {}
        return {
            "samples_per_second": self.timed_samples / self.seconds,
            "data_wait": min(1, self.waiting / self.seconds),
        }
