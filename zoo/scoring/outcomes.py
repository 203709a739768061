"""What a model made of each image of a labelled set. The figures, the CSV and the report all come from it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.card import USUAL_THRESHOLD, Card
from zoo.data.samples import Dataset
from zoo.scoring import figures
from zoo.scoring.evaluation import Evaluation, MultiLabelEvaluation
from zoo.scoring.figures import Bin, Pairs
from zoo.scoring.prediction import Prediction

# Of a model with more, only the classes that occur are listed.
_CLASSES_ALWAYS_LISTED = 100


class Verdict(NamedTuple):
    """One image."""

    # Its place in the source
    sample: int
    truth: Sequence[str]
    guesses: Sequence[Prediction]


@dataclass(frozen=True)
class Outcomes(ABC):
    card: Card
    source: Dataset
    # The places in the source of the images that could be read
    samples: NDArray[np.int64]
    unreadable: dict[str, str]
    # What ``digest`` made of each batch, joined
    columns: Sequence[NDArray[Any]]

    @staticmethod
    @abstractmethod
    def digest(logits: NDArray[np.float32], labels: NDArray[Any]) -> Sequence[NDArray[Any]]:
        """Reduce a batch to what is kept of it, with a row for each image."""

    @abstractmethod
    def evaluation(self) -> Evaluation | MultiLabelEvaluation: ...

    @abstractmethod
    def verdict(self, row: int) -> Verdict: ...

    @abstractmethod
    def are_right(self) -> NDArray[np.bool_]: ...

    @abstractmethod
    def surprises(self) -> NDArray[Any]:
        """Say for each image how firmly the model disagrees with its label."""

    @abstractmethod
    def confusions(self) -> Pairs:
        """Count how often one class was taken for another, by their numbers in the model."""

    @abstractmethod
    def calibration(self) -> list[Bin]: ...

    def verdicts(self) -> Iterator[Verdict]:
        return map(self.verdict, range(len(self.samples)))

    def most_confident_mistakes(self, count: int) -> list[Verdict]:
        wrong = np.flatnonzero(~self.are_right())
        worst = wrong[np.argsort(-self.surprises()[wrong], kind="stable")[:count]]
        return list(map(self.verdict, worst.tolist()))

    @cached_property
    def _labels(self) -> NDArray[Any]:
        return self.source.labels[self.samples]


class _Guesses(NamedTuple):
    best: NDArray[np.int64]
    probability: NDArray[np.float64]
    # The cross-entropy: minus the logarithm of the label's probability
    loss: NDArray[np.float64]
    is_in_top5: NDArray[np.bool_]


class ClassOutcomes(Outcomes):
    """For one class in each image."""

    @staticmethod
    def digest(logits: NDArray[np.float32], labels: NDArray[Any]) -> _Guesses:
        probability = figures.softmax(logits).max(axis=1)
        below_best = logits.max(axis=1).astype(np.float64) - logits[np.arange(len(labels)), labels]
        loss = below_best - np.log(probability)
        return _Guesses(logits.argmax(axis=1), probability, loss, figures.hits(logits, labels)[1])

    def evaluation(self) -> Evaluation:
        pairs, count = self._pairs(), len(self.card.classes)
        occurring = {label for pair in pairs for label in pair}
        labels = sorted(range(count) if count <= _CLASSES_ALWAYS_LISTED else occurring)
        rows = {label: row for row, label in enumerate(labels)}
        cells = Counter({(rows[true], rows[guess]): count for (true, guess), count in sorted(pairs.items())})
        top1, top5 = float(self.are_right().mean()), float(self._guesses.is_in_top5.mean())
        names = [self.card.classes[label] for label in labels]
        return Evaluation(len(self.samples), top1, top5, labels, names, cells, self.unreadable)

    def verdict(self, row: int) -> Verdict:
        names, best = self.card.classes, int(self._guesses.best[row])
        guess = Prediction(best, names[best], float(self._guesses.probability[row]))
        return Verdict(int(self.samples[row]), [names[self._labels[row]]], [guess])

    def are_right(self) -> NDArray[np.bool_]:
        return self._guesses.best == self._labels

    def surprises(self) -> NDArray[Any]:
        return self._guesses.loss

    def confusions(self) -> Pairs:
        return Counter({pair: count for pair, count in self._pairs().items() if pair[0] != pair[1]})

    def calibration(self) -> list[Bin]:
        return figures.calibration(self._guesses.probability, self.are_right())

    @property
    def _guesses(self) -> _Guesses:
        return _Guesses(*self.columns)

    def _pairs(self) -> Pairs:
        return Counter(zip(self._labels.tolist(), self._guesses.best.tolist(), strict=True))


class MultiLabelOutcomes(Outcomes):
    """For any number of classes in each image. It keeps all logits, since average precision ranks them."""

    @staticmethod
    def digest(logits: NDArray[np.float32], labels: NDArray[Any]) -> Sequence[NDArray[Any]]:
        return [logits]

    def evaluation(self) -> MultiLabelEvaluation:
        has, is_given = self._labels.astype(bool), self._is_given
        areas = figures.average_precisions(self.columns[0], has)
        scores = figures.scores_of_flags(self.card.classes, has, is_given, areas, self._thresholds)
        exact = float(self.are_right().mean())
        return MultiLabelEvaluation(len(has), figures.mean_of_known(areas), exact, self.unreadable, scores)

    def verdict(self, row: int) -> Verdict:
        names, probabilities = self.card.classes, figures.sigmoid(self.columns[0][row])
        given = sorted(np.flatnonzero(self._is_given[row]).tolist(), key=lambda label: -probabilities[label])
        guesses = [Prediction(label, names[label], float(probabilities[label])) for label in given]
        truth = [names[label] for label in np.flatnonzero(self._labels[row])]
        return Verdict(int(self.samples[row]), truth, guesses)

    def are_right(self) -> NDArray[np.bool_]:
        return (self._is_given == self._labels).all(axis=1)

    def surprises(self) -> NDArray[Any]:
        against_label = np.where(self._labels, -self.columns[0], self.columns[0])
        return np.where(self._is_given != self._labels, against_label, -np.inf).max(axis=1)

    def confusions(self) -> Pairs:
        """Count the images in which one class is missed while another is added."""
        pairs = Pairs()
        for row in np.flatnonzero(~self.are_right()):
            has, is_given = self._labels[row].astype(bool), self._is_given[row]
            missed, added = np.flatnonzero(has & ~is_given), np.flatnonzero(is_given & ~has)
            pairs.update(product(missed.tolist(), added.tolist()))
        return pairs

    def calibration(self) -> list[Bin]:
        return figures.calibration(figures.sigmoid(self.columns[0]).ravel(), self._labels.ravel())

    @property
    def _thresholds(self) -> tuple[float, ...]:
        return self.card.thresholds or (USUAL_THRESHOLD,) * len(self.card.classes)

    @cached_property
    def _is_given(self) -> NDArray[np.bool_]:
        return figures.sigmoid(self.columns[0]) >= self._thresholds
