"""Finds labels that a linear probe contradicts. No image is judged by a probe that has seen it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.data.samples import Dataset
from zoo.data.samples.turns import IMAGES_TO_TUNE, Indices, rarest_classes
from zoo.diagnostics.audit.findings import LABEL, Finding
from zoo.scoring.probe import Linear, Matrix, Probe, targets_of
from zoo.tasks import TASKS
from zoo.tasks.figures import sigmoid

# The share of wrong labels that is expected before any image is seen
_WRONG_SHARE = 0.1
# A probe that is calibrated on partly wrong labels is too modest by about this factor.
_SHARPENING = 1.5
# Below either, a label is far more often right than wrong. The margin is in logits.
_LEAST_SCORE, _LEAST_MARGIN = 0.1, 0.5


class LabelJudge:
    """Learns from a sample of the images. It judges those by cross-validation, and any others by them all."""

    def __init__(self, data: Dataset, samples: Indices, embeddings: Matrix, groups: NDArray[Any]) -> None:
        self._data, self._task = data, TASKS[data.task]
        classes = rarest_classes(data) + 1
        # The sample favours rare classes. These weights give each class its true share again.
        importance = np.bincount(classes)[classes[samples]] / np.bincount(classes[samples])[classes[samples]]
        targets = targets_of(data.labels[samples], data.num_classes)
        probe = Probe(self._task, targets, importance / importance.mean(), groups=groups[samples])
        first = slice(IMAGES_TO_TUNE)
        occurring = targets[first].any(axis=0)
        small = Probe(
            self._task, targets[first, occurring], probe.importance[first], groups=groups[samples[first]]
        )
        self._probe = replace(probe, penalty=small.tuned(embeddings[first])[0].penalty)
        self._held_out = self._probe.held_out([embeddings], embeddings)
        self._factor = self._probe.calibration_factor(self._held_out)
        self._samples, self._embeddings = samples, embeddings
        self._linear: Linear | None = None
        # For each image that has been judged, whether the probe's answer is its label
        self.agrees = bytearray()

    def of_sample(self) -> Iterator[Finding]:
        return self._findings(self._samples, self._held_out)

    def of_others(self, samples: Indices, embeddings: Matrix) -> Iterator[Finding]:
        self._linear = self._linear or self._probe.fit([self._embeddings])
        return self._findings(samples, self._linear(embeddings))

    def _findings(self, samples: Indices, logits: Matrix) -> Iterator[Finding]:
        """Weigh each label against the probe's answer, as if a wrong label named any other class alike."""
        logits = logits * self._factor
        given, likeliest = (
            targets_of(self._data.labels[samples], logits.shape[1]),
            self._task.likeliest(logits),
        )
        margins = self._task.log_loss(logits, given) - self._task.log_loss(logits, likeliest)
        prior_odds = _WRONG_SHARE / (1 - _WRONG_SHARE) / max(logits.shape[1] - 1, 1)
        scores = sigmoid(_SHARPENING * margins + np.log(prior_odds))
        self.agrees.extend((given == likeliest).all(axis=1).tobytes())
        for row in np.flatnonzero((scores >= _LEAST_SCORE) & (margins >= _LEAST_MARGIN)).tolist():
            yield Finding(
                int(samples[row]), LABEL, float(scores[row]), np.flatnonzero(likeliest[row]).tolist()
            )
