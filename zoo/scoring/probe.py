"""A linear probe: logistic regression on a frozen model's features, for either task."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from zoo.tasks.task import Task

Matrix = NDArray[np.floating[Any]]
_FOLDS = 5
_MOST_ITERATIONS = 100
# The penalties that cross-validation tries, on the squared weights of features whose variances sum to 1
PENALTIES = (0.3, 0.06, 0.012, 0.0024)
_FACTORS = np.geomspace(0.1, 20, 47)


class Linear(NamedTuple):
    # (classes, features)
    weight: Matrix
    bias: Matrix

    def __call__(self, features: Matrix) -> Matrix:
        return features @ self.weight.T + self.bias


@dataclass(frozen=True)
class Probe:
    """A view is a matrix with a row of features for each image. Several views show the images changed."""

    task: Task
    # A row for each image, with a 1 for each class that it has
    targets: Matrix
    # How much each image counts, 1 on average
    importance: Matrix
    penalty: float = PENALTIES[1]
    # Images that share a number here, such as one patient's, fall into one fold of the cross-validation.
    groups: NDArray[Any] | None = None
    # The probe's logits are added to this head's, so that it only corrects what is known already.
    head: Linear | None = None

    def fit(self, views: Sequence[Matrix]) -> Linear:
        from scipy.optimize import minimize  # Imported late: it takes a third of a second.

        features = np.concatenate(views)
        targets = np.tile(self.targets, (len(views), 1))
        importance = np.tile(self.importance, len(views)) / len(views)
        offsets = self.head(features) if self.head else 0
        mean, scale = _standardisation(features)
        # The last column is for the bias.
        inputs = np.column_stack([(features - mean) / scale, np.ones(len(features), np.float32)])
        shape = targets.shape[1], inputs.shape[1]

        def loss_and_gradient(values: Matrix) -> tuple[float, Matrix]:
            weights = values.reshape(shape)
            logits = inputs @ weights.T.astype(np.float32) + offsets
            errors = (self.task.probabilities(logits) - targets) * importance[:, None]
            loss = self.task.log_loss(logits.astype(np.float64), targets) @ importance
            gradient = errors.T.astype(np.float32) @ inputs
            return loss + self.penalty * (values**2).sum() / 2, gradient.ravel() + self.penalty * values

        start, options = np.zeros(shape).ravel(), {"maxiter": _MOST_ITERATIONS, "ftol": 1e-5}
        # NumPy and SciPy each have a BLAS, whose idle threads would spin on the cores that the other needs.
        with _thread_pools().limit(limits=1, user_api="blas"):
            found = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
        solution = found.x.reshape(shape).astype(np.float32)
        weight = solution[:, :-1] / scale
        bias = solution[:, -1] - weight @ mean
        if self.head:
            return Linear(self.head.weight + weight, self.head.bias + bias)
        return Linear(weight, bias)

    def held_out(self, learnt: Sequence[Matrix], tested: Matrix) -> Matrix:
        """Give each image's logits in one view, from a probe that has learnt from the other images."""
        folds = self._folds()
        logits = np.empty(self.targets.shape, np.float32)
        for fold in np.unique(folds):
            is_seen = folds != fold
            probe = replace(self, targets=self.targets[is_seen], importance=self.importance[is_seen])
            linear = probe.fit([view[is_seen] for view in learnt])
            logits[~is_seen] = linear(tested[~is_seen])
        return logits

    def _folds(self) -> NDArray[np.int64]:
        """Deal the groups out class by class. A single group has to be dealt out image by image."""
        groups = np.arange(len(self.targets))
        if self.groups is not None and np.ptp(self.groups):
            groups = self.groups
        _, firsts, group_of_image = np.unique(groups, return_index=True, return_inverse=True)
        folds = np.empty(len(firsts), np.int64)
        folds[np.lexsort(self.targets[firsts].T)] = np.arange(len(firsts)) % _FOLDS
        return folds[group_of_image]

    def tuned(self, view: Matrix) -> tuple["Probe", Matrix]:
        """Choose the penalty by cross-validation. It gives that probe, and its held-out logits."""
        probes = [replace(self, penalty=penalty) for penalty in PENALTIES]
        trials = [(probe, probe.held_out([view], view)) for probe in probes]
        return min(trials, key=lambda trial: self.mean(self.losses(trial[1])))

    def losses(self, logits: Matrix) -> Matrix:
        """Give each image's cross-entropy, with the logits calibrated."""
        return self.task.log_loss(logits * self.calibration_factor(logits), self.targets)

    def mean(self, losses: Matrix) -> float:
        return float(np.average(losses, weights=self.importance))

    def calibration_factor(self, logits: Matrix) -> float:
        """Find the factor on the logits with the least loss. No target is taken as quite certain."""
        doubt = 1 / (len(logits) + 2)
        targets = self.targets * (1 - doubt) + self.targets.mean(axis=0) * doubt
        return float(min(_FACTORS, key=lambda one: self.mean(self.task.log_loss(logits * one, targets))))

    def knowledge(self, losses: Matrix) -> float:
        """Give the share by which losses lie below those of guessing from how common each class is."""
        return 1 - self.mean(losses) / self.mean(self.task.log_loss(self.guesses(), self.targets))

    def guesses(self) -> Matrix:
        """Give each image the logits that follow from how common each class is."""
        nothing = np.zeros((len(self.targets), 1), np.float32)
        return replace(self, head=None).fit([nothing])(nothing)


def targets_of(labels: NDArray[Any], classes: int) -> Matrix:
    """Give a row with a 1 for each class that an image has, from a data set's labels."""
    flags = labels if labels.ndim == 2 else labels[:, None] == np.arange(classes)
    return flags.astype(np.float32)


@cache
def _thread_pools() -> ThreadpoolController:
    """Find them once, after SciPy has been imported, since that takes longer than a small probe."""
    return ThreadpoolController()


def _standardisation(features: Matrix) -> tuple[Matrix, Matrix]:
    """Give each feature's mean and scale. One that hardly varies is not blown up to the others' size."""
    variances = features.var(axis=0)
    shrunk = (variances + variances.mean()) / 2
    return features.mean(axis=0), np.sqrt(np.maximum(shrunk * len(variances), 1e-12))
