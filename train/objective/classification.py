"""One class for each image, by cross-entropy or by a loss of the user's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from train.objective import Loss, Objective
from train.objective.class_weights import Weights, as_constants, weighted
from train.objective.findings import ClassFindings
from train.objective.own_loss import identity_of
from zoo.graph import Arrays
from zoo.runtime import Symbol, mx
from zoo.scoring.figures import hits


@dataclass
class Classification(Objective):
    classes: int
    # Whether training's labels are shares of each class, as after mixup
    mixed: bool = False
    smoothing: float = 0
    class_weights: Weights = ()
    own_loss: Loss | None = None
    # Whether each class is a question of yes or no, and the share above which the answer is yes
    is_binary: bool = False
    threshold: float | None = None

    def __post_init__(self) -> None:
        self.best_by, self.titles = "top1", {"top1": "accuracy", "top5": "top-5"}
        self.label_shape = (self.classes,) if self.mixed else ()

    def loss(self, logits: Symbol, labels: Symbol) -> Symbol:
        if self.own_loss:
            return self.own_loss(logits, labels)
        if not (self.mixed or self.smoothing or self.class_weights or self.is_binary):
            return self.validation_loss(logits, labels)
        targets = labels if self.mixed else mx.sym.one_hot(labels, self.classes)
        if self.smoothing:
            targets = targets * (1 - self.smoothing) + self.smoothing / self.classes
        if not self.is_binary:
            shares = mx.sym.BlockGrad(weighted(targets, self.class_weights))
            return -mx.sym.sum(mx.sym.log_softmax(logits) * shares, axis=1)
        if self.threshold is not None:
            targets = targets > self.threshold
        terms = mx.sym.Activation(logits, act_type="softrelu") - logits * mx.sym.BlockGrad(targets)
        return mx.sym.mean(weighted(terms, self.class_weights), axis=1)

    def validation_loss(self, logits: Symbol, labels: Symbol) -> Symbol:
        """Build plain cross-entropy, which compares across recipes."""
        return mx.sym.negative(mx.sym.pick(mx.sym.log_softmax(logits), labels, keepdims=True))

    def constants(self) -> Arrays:
        return as_constants(self.class_weights)

    def score(self, logits: NDArray[np.float32], labels: NDArray[Any]) -> dict[str, float]:
        """Count the hits. A mixed image counts for its larger share, and logits that overflowed miss."""
        if labels.ndim == 2:
            labels = labels.argmax(axis=1)
        top1, top5 = hits(logits, labels)
        if not np.isfinite(logits).all():
            top1, top5 = (top1, top5) & np.isfinite(logits).all(axis=1)
        return {"top1": int(np.count_nonzero(top1)), "top5": int(np.count_nonzero(top5))}

    def new_findings(self) -> ClassFindings:
        return ClassFindings()

    def identity(self) -> str:
        return identity_of(self.own_loss) if self.own_loss else "cross-entropy"
