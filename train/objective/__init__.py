"""What training minimises: the task's loss or the user's, with class weights and a teacher."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from train.objective.own_loss import Loss as Loss
from train.objective.own_loss import digest_of
from train.objective.teacher import Distillation
from zoo.card import CLASSIFICATION
from zoo.graph import Arrays, Shape
from zoo.runtime import Symbol, mx
from zoo.tasks import TASKS
from zoo.tasks.task import LossOptions, Task

# The slash keeps these apart from a model's own names.
_CLASS_WEIGHTS, _TAUGHT = "batch/class_weights", "batch/taught_classes"


@dataclass(frozen=True)
class Objective:
    """Both engines run its losses as graphs. A teacher's logits come at the end of a sample's label."""

    options: LossOptions
    task: Task = TASKS[CLASSIFICATION]
    class_weights: tuple[float, ...] = ()
    own_loss: Loss | None = None
    distillation: Distillation | None = None

    @property
    def classes(self) -> int:
        return self.options.classes

    @property
    def label_shape(self) -> Shape:
        """The shape of one sample's label in training."""
        own = self.task.label_shape(self.options)
        return (math.prod(own) + self.classes,) if self.distillation else own

    @property
    def validation_label_shape(self) -> Shape:
        return self.task.label_shape(LossOptions(self.classes))

    def loss(self, logits: Symbol, labels: Symbol) -> Symbol:
        """Build each sample's loss."""
        if not self.distillation:
            return self._loss_on_labels(logits, labels)
        weight, temperature = self.distillation.weight, self.distillation.temperature
        own = mx.sym.slice_axis(labels, axis=1, begin=0, end=self._own_columns)
        if not self.task.label_shape(self.options):
            own = mx.sym.reshape(own, (-1,))
        from_labels = mx.sym.reshape(self._loss_on_labels(logits, own), (-1,))
        teacher = mx.sym.slice_axis(labels, axis=1, begin=self._own_columns, end=None)
        from_teacher = self.task.divergence(
            logits / temperature, teacher / temperature, self._constant(_TAUGHT)
        )
        # The square keeps the gradients' size the same at any temperature (Hinton et al., 2015).
        return from_labels * (1 - weight) + from_teacher * (weight * temperature**2)

    def validation_loss(self, logits: Symbol, labels: Symbol) -> Symbol:
        """Build the task's plain loss, which compares across recipes."""
        return self.task.loss(logits, labels, LossOptions(self.classes), None)

    def constants(self) -> Arrays:
        """Give the values of the further variables that the loss reads."""
        constants = {}
        if self.class_weights:
            constants[_CLASS_WEIGHTS] = np.array([self.class_weights])
        if self.distillation and None in self.distillation.columns:
            constants[_TAUGHT] = np.array([[float(one is not None) for one in self.distillation.columns]])
        return constants

    def true_labels(self, labels: NDArray[Any]) -> NDArray[Any]:
        """Take the data's own labels out of those of a training batch."""
        if not self.distillation:
            return labels
        if self.task.label_shape(self.options):
            return labels[:, : self._own_columns]
        return labels[:, 0].astype(np.int32)

    def identity(self) -> str:
        """Name the loss. A run resumes only with the same."""
        name = self.task.loss_name
        if self.own_loss:
            name = self.task.own_loss_name.format(digest_of(self.own_loss))
        if self.distillation:
            name += f", with the teacher {self.distillation.identity()}"
        return name

    @property
    def _own_columns(self) -> int:
        return math.prod(self.task.label_shape(self.options))

    def _loss_on_labels(self, logits: Symbol, labels: Symbol) -> Symbol:
        if self.own_loss:
            return self.own_loss(logits, labels)
        return self.task.loss(logits, labels, self.options, self._constant(_CLASS_WEIGHTS))

    def _constant(self, name: str) -> Symbol | None:
        if name not in self.constants():
            return None
        return mx.sym.var(name, shape=(1, self.classes), lr_mult=0)
