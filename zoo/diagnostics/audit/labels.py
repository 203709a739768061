"""Finds labels that a linear probe contradicts. No image is judged by a probe that has learnt its label."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.data.samples import Dataset
from zoo.data.samples.turns import IMAGES_TO_TUNE, Indices, rarest_classes
from zoo.diagnostics.audit.findings import LABEL, Finding
from zoo.scoring.probe import Linear, Matrix, Probe, targets_of
from zoo.tasks import TASKS
from zoo.tasks.figures import sigmoid

log = logging.getLogger(__name__)

# The share of wrong labels that is expected before any image is seen. Each names any other class alike.
_WRONG_SHARE = 0.1
# Below either, a label is far more often right than wrong. The margin is in logits.
_LEAST_SCORE, _LEAST_MARGIN = 0.1, 0.5
# The probe cannot learn a class from fewer images, and would contradict them all.
_FEWEST_OF_A_CLASS = 5
# A change is suggested only above this score. Below it, a change more often spoils a label than mends one.
_LIKELY = 0.5
# A rare class's hard images look like a common class, and it needs them most. So a change to a class that is
# twice as common is only suggested if it would be likely even among classes of equal size.
_UNEQUAL = np.log(2)
# The share of the loss of guessing that a probe must save, to be believed
_LEAST_KNOWLEDGE = 0.05
_FACTORS = np.geomspace(0.25, 8, 16)


class LabelJudge:
    """Learns from a sample of the images. It judges those by cross-validation, and any others by them all."""

    def __init__(self, data: Dataset, samples: Indices, embeddings: Matrix, groups: NDArray[Any]) -> None:
        self._data, self._task, self._samples, self._embeddings = data, TASKS[data.task], samples, embeddings
        self._chance_of_a_wrong_class = _WRONG_SHARE / max(data.num_classes - 1, 1)
        self._is_too_rare = data.class_sizes(data.num_classes) < _FEWEST_OF_A_CLASS
        # For each image that has been judged, whether the probe's answer is its label
        self.agrees = bytearray()
        targets = targets_of(data.labels[samples], data.num_classes)
        shares = _true_shares(data, samples)
        self._learn(_tuned(Probe(self._task, targets, shares, groups=groups[samples]), embeddings))
        # Wrong labels mislead the probe, so it learns again, and less from those that it doubts.
        importance = shares * (1 - self._scores(self._margins(self._held_out, targets)))
        self._learn(replace(self._probe, importance=importance / importance.mean()))
        unbiased = replace(self._probe, importance=shares)
        if unbiased.knowledge(unbiased.losses(self._held_out)) < _LEAST_KNOWLEDGE:
            log.warning(
                "The embeddings hardly show these classes, so audit cannot tell which labels are wrong. "
                "Name a model that was trained on such images with --model."
            )
        self._of_guessing = unbiased.guesses()[:1]

    def of_sample(self) -> Iterator[Finding]:
        return self._findings(self._samples, self._held_out)

    def of_others(self, samples: Indices, embeddings: Matrix) -> Iterator[Finding]:
        return self._findings(samples, self._of_whole_sample(embeddings))

    @cached_property
    def _of_whole_sample(self) -> Linear:
        return self._probe.fit([self._embeddings])

    def _learn(self, probe: Probe) -> None:
        """Cross-validate, and calibrate the logits in the knowledge that some labels are wrong."""

        def log_likelihood(factor: float) -> float:
            if_right = np.exp(-self._task.log_loss(self._held_out * factor, probe.targets))
            return np.log(
                (1 - _WRONG_SHARE) * if_right + self._chance_of_a_wrong_class * (1 - if_right)
            ).sum()

        self._probe, self._held_out = probe, probe.held_out([self._embeddings], self._embeddings)
        self._factor = float(max(_FACTORS, key=log_likelihood))

    def _margins(self, logits: Matrix, given: Matrix) -> Matrix:
        """Give the log odds of the probe's answer over each label."""
        logits = logits * self._factor
        return self._log_odds(logits, self._task.likeliest(logits), given)

    def _log_odds(self, logits: Matrix, targets: Matrix, others: Matrix) -> Matrix:
        """Give the log odds of some targets over others, under these logits."""
        return self._task.log_loss(logits, others) - self._task.log_loss(logits, targets)

    def _scores(self, margins: Matrix) -> Matrix:
        """Give the probability that the probe's answer is right, if either that or the label is."""
        return sigmoid(margins + np.log(self._chance_of_a_wrong_class / (1 - _WRONG_SHARE)))

    def _findings(self, samples: Indices, logits: Matrix) -> Iterator[Finding]:
        given, answers = targets_of(self._data.labels[samples], logits.shape[1]), self._task.likeliest(logits)
        self.agrees.extend((given == answers).all(axis=1).tobytes())
        margins = self._margins(logits, given)
        scores = self._scores(margins)
        drops_rare_class = (given > answers)[:, self._is_too_rare].any(axis=1)
        is_doubtful = (scores >= _LEAST_SCORE) & (margins >= _LEAST_MARGIN) & ~drops_rare_class
        by_class_sizes = self._log_odds(self._of_guessing, answers, given)
        prior_log_odds = np.where(by_class_sizes < _UNEQUAL, 0, by_class_sizes)
        is_safe = self._scores(margins - prior_log_odds) > _LIKELY
        for row in np.flatnonzero(is_doubtful).tolist():
            labels = np.flatnonzero(answers[row]).tolist()
            yield Finding(int(samples[row]), LABEL, float(scores[row]), labels, is_safe=bool(is_safe[row]))


def _true_shares(data: Dataset, samples: Indices) -> Matrix:
    """Weigh a sample that favours rare classes, so that each class counts as it does in the whole set."""
    classes = rarest_classes(data) + 1
    sampled = classes[samples]
    weights = np.bincount(classes)[sampled] / np.bincount(sampled)[sampled]
    return weights / weights.mean()


def _tuned(probe: Probe, embeddings: Matrix) -> Probe:
    """Choose the penalty on the first images, which are of few classes."""
    first = slice(IMAGES_TO_TUNE)
    targets = probe.targets[first, probe.targets[first].any(axis=0)]
    groups = None if probe.groups is None else probe.groups[first]
    small, _ = Probe(probe.task, targets, np.ones(len(targets)), groups=groups).tuned(embeddings[first])
    return replace(probe, penalty=small.penalty)
