"""Learning from a teacher's answers beside the labels, after Hinton, Vinyals and Dean (2015)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from train.objective import Objective
from train.objective.findings import Findings
from train.objective.multi_label import MultiLabel, binary_cross_entropy
from train.objective.teacher import Teacher
from zoo.card import Card
from zoo.graph import Arrays
from zoo.runtime import Symbol, mx


@dataclass
class Distillation(Objective):
    """Training's labels are a ``TaughtLoader``'s. Validation and every score are the task's own."""

    task: Objective
    teacher: Teacher
    # The share of the loss that comes from the teacher
    weight: float
    temperature: float

    def __post_init__(self) -> None:
        task = self.task
        self.best_by, self.titles, self.classes = task.best_by, task.titles, task.classes
        self._own_columns = math.prod(task.label_shape)
        self.label_shape = (self._own_columns + self.classes,)
        self.validation_label_shape = task.validation_label_shape

    def loss(self, logits: Symbol, labels: Symbol) -> Symbol:
        own = mx.sym.slice_axis(labels, axis=1, begin=0, end=self._own_columns)
        taught = mx.sym.slice_axis(labels, axis=1, begin=self._own_columns, end=None)
        from_labels = self.task.loss(logits, own if self.task.label_shape else _as_vector(own))
        from_teacher = self._distance(logits / self.temperature, taught / self.temperature)
        # The square keeps the gradients' size the same at any temperature.
        return _as_vector(from_labels) * (1 - self.weight) + from_teacher * (
            self.weight * self.temperature**2
        )

    def validation_loss(self, logits: Symbol, labels: Symbol) -> Symbol:
        return self.task.validation_loss(logits, labels)

    def constants(self) -> Arrays:
        return self.task.constants()

    def score(self, logits: NDArray[np.float32], labels: NDArray[Any]) -> dict[str, float]:
        return self.task.score(logits, self.true_labels(labels))

    def true_labels(self, labels: NDArray[Any]) -> NDArray[Any]:
        if labels.shape[1:] != self.label_shape:  # Those of a validation
            return labels
        return labels[:, : self._own_columns] if self.task.label_shape else labels[:, 0].astype(np.int32)

    def starting_card(self, card: Card) -> Card:
        return self.task.starting_card(card)

    def new_findings(self) -> Findings:
        return self.task.new_findings()

    def identity(self) -> str:
        return f"{self.task.identity()}, with the teacher {self.teacher.identity()}"

    def _distance(self, student: Symbol, teacher: Symbol) -> Symbol:
        """Build the Kullback-Leibler divergence of the student's probabilities from the teacher's."""
        if isinstance(self.task, MultiLabel):
            shares = mx.sym.sigmoid(teacher)
            return binary_cross_entropy(student, shares) - binary_cross_entropy(teacher, shares)
        shares = mx.sym.BlockGrad(mx.sym.softmax(teacher))
        return mx.sym.sum(shares * (mx.sym.log_softmax(teacher) - mx.sym.log_softmax(student)), axis=1)


def _as_vector(column: Symbol) -> Symbol:
    return mx.sym.reshape(column, (-1,))
