"""Any number of classes for each image: each output answers its own question of yes or no."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from train.objective import Loss, Objective
from train.objective.class_weights import Weights, as_constants, weighted
from train.objective.findings import Findings
from train.objective.own_loss import identity_of
from train.objective.totals import Totals
from zoo.card import USUAL_THRESHOLD, Card
from zoo.cluster.team import Team
from zoo.data import Batch
from zoo.graph import Arrays
from zoo.runtime import Symbol, mx
from zoo.scoring.figures import (
    ClassScore,
    average_precisions,
    best_thresholds,
    mean_of_known,
    scores_of_flags,
    sigmoid,
)


@dataclass
class MultiLabel(Objective):
    classes: int
    smoothing: float = 0
    # They weigh the images that have a class, as PyTorch's pos_weight does.
    class_weights: Weights = ()
    own_loss: Loss | None = None
    # The share of a mixed image above which it has a class in full
    threshold: float | None = None

    def __post_init__(self) -> None:
        self.best_by, self.titles = "map", {"exact_match": "exact match", "map": "mAP"}
        self.label_shape = self.validation_label_shape = (self.classes,)

    def loss(self, logits: Symbol, labels: Symbol) -> Symbol:
        if self.own_loss:
            return self.own_loss(logits, labels)
        targets = labels if self.threshold is None else labels > self.threshold
        if self.smoothing:
            targets = targets * (1 - self.smoothing) + self.smoothing / 2
        return binary_cross_entropy(logits, targets, self.class_weights)

    def validation_loss(self, logits: Symbol, labels: Symbol) -> Symbol:
        return binary_cross_entropy(logits, labels)

    def constants(self) -> Arrays:
        return as_constants(self.class_weights)

    def score(self, logits: NDArray[np.float32], labels: NDArray[Any]) -> dict[str, float]:
        """Count the images whose every answer is right, at a probability of one half."""
        are_right = ((logits >= 0) == (labels >= 0.5)) & np.isfinite(logits)
        return {"exact_match": int(np.count_nonzero(are_right.all(axis=1)))}

    def starting_card(self, card: Card) -> Card:
        return card.with_thresholds(USUAL_THRESHOLD)

    def new_findings(self) -> "MultiLabelFindings":
        return MultiLabelFindings()

    def identity(self) -> str:
        return f"multi-label, {identity_of(self.own_loss) if self.own_loss else 'binary cross-entropy'}"


def binary_cross_entropy(logits: Symbol, targets: Symbol, weights: Weights = ()) -> Symbol:
    """Build each sample's mean over the classes."""
    if_present = mx.sym.Activation(-logits, act_type="softrelu")
    if_absent = mx.sym.Activation(logits, act_type="softrelu")
    present, absent = mx.sym.BlockGrad(weighted(targets, weights)), mx.sym.BlockGrad(1 - targets)
    return mx.sym.mean(if_present * present + if_absent * absent, axis=1)


@dataclass
class MultiLabelFindings(Findings):
    """It keeps every logit, since average precision ranks them. Its figures are ready once it is pooled."""

    _logits: list[NDArray[Any]] = field(default_factory=list)
    _flags: list[NDArray[Any]] = field(default_factory=list)

    def add(self, batch: Batch, logits: NDArray[np.float32], totals: Totals) -> None:
        super().add(batch, logits, totals)
        self._logits.append(np.nan_to_num(logits))
        self._flags.append(batch.labels.astype(bool))

    def pool(self, team: Team) -> None:
        super().pool(team)
        own = (
            {"logits": np.concatenate(self._logits), "flags": np.concatenate(self._flags)}
            if self._flags
            else {}
        )
        shares = [share for share in team.gather_arrays(own) if share]
        if shares:
            self._logits = [np.concatenate([share["logits"] for share in shares])]
            self._flags = [np.concatenate([share["flags"] for share in shares])]

    def figures(self) -> dict[str, float]:
        """Add mAP. The exact matches are counted at the chosen thresholds, as ``evaluate`` will."""
        exact = float((self._is_given == self._flags[0]).all(axis=1).mean())
        return super().figures() | {"exact_match": exact, "map": mean_of_known(self._areas)}

    def amended(self, card: Card) -> Card:
        return replace(card, thresholds=self._thresholds)

    def class_scores(self, names: Sequence[str]) -> list[ClassScore]:
        return scores_of_flags(names, self._flags[0], self._is_given, self._areas, self._thresholds)

    @cached_property
    def _areas(self) -> list[float | None]:
        return average_precisions(self._logits[0], self._flags[0])

    @cached_property
    def _thresholds(self) -> tuple[float, ...]:
        return best_thresholds(self._logits[0], self._flags[0])

    @cached_property
    def _is_given(self) -> NDArray[np.bool_]:
        return sigmoid(self._logits[0]) >= self._thresholds
