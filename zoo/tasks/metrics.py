"""What a model made of each image of a labelled set. Training's validation and ``evaluate`` both keep one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.card import Card
from zoo.tasks.figures import Bin, ClassScore, Pairs

# Arrays with a row for each image
Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str
    probability: float


class ImageResult(NamedTuple):
    # The image's place in its data set
    sample: int
    truth: Sequence[str]
    guesses: Sequence[Prediction]


class EvaluationBase(ABC):
    """What ``Model.evaluate`` returns. Each dict has the classes that occur, as a label or as a guess."""

    # The fields that sum it up, and what a report calls them
    titles: ClassVar[dict[str, str]]
    samples: int
    unreadable: dict[str, str]

    @abstractmethod
    def class_scores(self) -> list[ClassScore]: ...

    @property
    def precision(self) -> dict[str, float]:
        """Of the images that were given a class, the share that has it."""
        return {one.name: one.precision for one in self.class_scores() if one.occurs}

    @property
    def recall(self) -> dict[str, float]:
        """Of the images that have a class, the share that was given it."""
        return {one.name: one.recall for one in self.class_scores() if one.occurs}

    @property
    def f1(self) -> dict[str, float]:
        return {one.name: one.f1 for one in self.class_scores() if one.occurs}


class Metrics(ABC):
    """Add every batch first, and then ask for figures. The report and the CSV come from it too."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self._parts: list[Columns] = []

    def __len__(self) -> int:
        return sum(len(part["samples"]) for part in self._parts)

    def add(
        self,
        samples: NDArray[np.int64],
        logits: NDArray[np.float32],
        labels: NDArray[Any],
        keeps_logits: bool = False,
    ) -> None:
        """Add a batch, with its images' places in their data set."""
        columns = {"samples": samples, "labels": labels.copy()}
        if keeps_logits:
            columns["logits"] = logits.copy()
        self.add_columns(columns | self._reduce(logits, labels))

    def add_columns(self, columns: Columns) -> None:
        """Add what another worker has collected."""
        if columns:
            self._parts.append(columns)

    @property
    def columns(self) -> Columns:
        if len(self._parts) > 1:
            self._parts = [{key: np.concatenate([one[key] for one in self._parts]) for key in self._parts[0]}]
        return self._parts[0] if self._parts else {}

    def tune(self) -> None:  # noqa: B027 - Most tasks choose nothing.
        """Choose on these images what the task leaves to validation, and put it into ``card``."""

    def results(self) -> Iterator[ImageResult]:
        return map(self.result, range(len(self)))

    def most_confident_mistakes(self, count: int) -> list[ImageResult]:
        wrong = np.flatnonzero(~self.are_right())
        worst = wrong[np.argsort(-self.surprises()[wrong], kind="stable")[:count]]
        return list(map(self.result, worst.tolist()))

    @abstractmethod
    def _reduce(self, logits: NDArray[np.float32], labels: NDArray[Any]) -> Columns:
        """Give what must be kept of a batch."""

    @abstractmethod
    def evaluation(self, unreadable: dict[str, str]) -> EvaluationBase: ...

    @abstractmethod
    def result(self, row: int) -> ImageResult: ...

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
