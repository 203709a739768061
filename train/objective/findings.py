"""What a validation has found: its scores, and for classes, which were confused and the worst mistakes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from train.objective.totals import Totals
from zoo.card import Card
from zoo.cluster.team import Team
from zoo.data import Batch
from zoo.scoring.figures import ClassScore, scores_of_pairs

_MISTAKES_KEPT = 18


class Best(NamedTuple):
    """A run's best validation."""

    score: float
    step: int
    # It decides between equal scores.
    loss: float
    # The step that first reached the score, from which patience counts
    since: int


@dataclass
class Findings:
    """A score that is no sum over samples needs a subclass, which collects what it is made from."""

    totals: Totals = field(default_factory=Totals)

    def add(self, batch: Batch, logits: NDArray[np.float32], totals: Totals) -> None:
        self.totals.add(totals)

    def pool(self, team: Team) -> None:
        """Add the other workers' shares."""
        self.totals = Totals.sum_of(map(Totals.from_json, team.gather(self.totals.to_json())))

    def figures(self) -> dict[str, float]:
        return self.totals.means()

    def amended(self, card: Card) -> Card:
        """Write what a validation decides about a model into its card."""
        return card

    def class_scores(self, names: Sequence[str]) -> list[ClassScore]:
        """Score each class, where the task has classes."""
        return []


class Mistake(NamedTuple):
    # By how much the wrong class's logit beat the right one's
    margin: float
    image: NDArray[Any]
    label: int
    guess: int
    probability: float


@dataclass
class ClassFindings(Findings):
    # How often each (label, guess) occurred
    pairs: Counter[tuple[int, int]] = field(default_factory=Counter)
    worst: list[Mistake] = field(default_factory=list)

    def add(self, batch: Batch, logits: NDArray[np.float32], totals: Totals) -> None:
        super().add(batch, logits, totals)
        guesses = logits.argmax(axis=1)
        self.pairs.update(zip(batch.labels.tolist(), guesses.tolist(), strict=True))
        if np.isfinite(totals.loss):
            self._keep_worst(batch, logits, guesses)

    def pool(self, team: Team) -> None:
        super().pool(team)
        of_each = team.gather([(*pair, count) for pair, count in self.pairs.items()])
        self.pairs = Counter()
        for counts in of_each:
            self.pairs.update({(label, guess): count for label, guess, count in counts})
        self._pool_worst(team)

    def class_scores(self, names: Sequence[str]) -> list[ClassScore]:
        return scores_of_pairs(names, range(len(names)), self.pairs)

    def _pool_worst(self, team: Team) -> None:
        """Find the worst mistakes of all workers. Only those travel with their images."""
        of_each = team.gather([mistake.margin for mistake in self.worst])
        ranking = sorted((-margin, rank) for rank, margins in enumerate(of_each) for margin in margins)
        own_count = sum(rank == team.rank for _, rank in ranking[:_MISTAKES_KEPT])
        columns = map(np.array, zip(*self.worst[:own_count], strict=True))
        self.worst = [
            Mistake(float(margin), image, int(label), int(guess), float(probability))
            for table in team.gather_arrays(dict(zip(Mistake._fields, columns, strict=False)))
            for margin, image, label, guess, probability in zip(*table.values(), strict=True)
        ]
        self.worst.sort(key=lambda mistake: -mistake.margin)

    def _keep_worst(self, batch: Batch, logits: NDArray[np.float32], guesses: NDArray[np.int64]) -> None:
        below_best = logits - logits.max(axis=1, keepdims=True)
        margins = -below_best[np.arange(len(logits)), batch.labels]
        bar = self.worst[-1].margin if len(self.worst) == _MISTAKES_KEPT else 0
        for row in np.flatnonzero(margins > bar):
            probability = float(1 / np.exp(below_best[row]).sum())
            image, label = batch.images[row].copy(), int(batch.labels[row])
            self.worst.append(Mistake(float(margins[row]), image, label, int(guesses[row]), probability))
        self.worst = sorted(self.worst, key=lambda mistake: -mistake.margin)[:_MISTAKES_KEPT]
