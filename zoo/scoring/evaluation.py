"""What ``Model.evaluate`` returns."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from zoo.card.class_names import listed
from zoo.errors import OutOfMemoryError
from zoo.scoring.figures import ClassScore, Pairs, scores_of_pairs


class _MatrixOnDemand:
    """A field that may be given as the counts of its cells. At 20,000 classes, the matrix takes 3.2 GB."""

    def __set__(self, owner: "Evaluation", cells: NDArray[np.int64] | Pairs) -> None:
        vars(owner)["_cells"] = cells

    def __get__(self, owner: "Evaluation | None", _class: type) -> NDArray[np.int64]:
        if owner is None:
            raise AttributeError  # It tells dataclass that there is no default.
        cells = vars(owner)["_cells"]
        if not isinstance(cells, Counter):
            return cells
        try:
            matrix = np.zeros((len(owner.labels), len(owner.labels)), np.int64)
        except MemoryError as error:
            raise OutOfMemoryError("The whole confusion matrix does not fit in memory. Use pairs.") from error
        matrix[tuple(np.array(list(cells)).T)] = list(cells.values())
        vars(owner)["_cells"] = matrix
        return matrix


class _ByClass(ABC):
    """Each of these has the classes that occur, as a label or as a guess."""

    @abstractmethod
    def _scores(self) -> list[ClassScore]: ...

    @property
    def precision(self) -> dict[str, float]:
        """Of the images that were given a class, the share that has it."""
        return {one.name: one.precision for one in self._scores() if one.occurs}

    @property
    def recall(self) -> dict[str, float]:
        """Of the images that have a class, the share that was given it."""
        return {one.name: one.recall for one in self._scores() if one.occurs}

    @property
    def f1(self) -> dict[str, float]:
        return {one.name: one.f1 for one in self._scores() if one.occurs}


@dataclass(frozen=True, repr=False)
class Evaluation(_ByClass):
    """Accuracies are fractions. ``confusion[i, j]`` counts ``classes[i]`` taken for ``classes[j]``."""

    samples: int
    top1: float
    top5: float
    # The model's number and name of each listed class
    labels: list[int]
    classes: list[str]
    confusion: _MatrixOnDemand = _MatrixOnDemand()
    # What could not be read and is in no other figure, with the reason
    unreadable: dict[str, str]  # type: ignore[misc]

    def __repr__(self) -> str:
        figures = f"samples={self.samples}, top1={self.top1}, top5={self.top5}"
        return f"Evaluation({figures}, classes=[{listed(self.classes)}], unreadable={self.unreadable})"

    @property
    def pairs(self) -> Pairs:
        """The cells of ``confusion`` that are not 0, by (i, j)."""
        cells = vars(self)["_cells"]
        if isinstance(cells, Counter):
            return cells.copy()
        return Counter(
            {(row, column): int(cells[row, column]) for row, column in np.argwhere(cells).tolist()}
        )

    @property
    def per_class(self) -> dict[str, float]:
        """The accuracy on each class that has images."""
        return {one.name: one.recall for one in self._scores() if one.images}

    def _scores(self) -> list[ClassScore]:
        return scores_of_pairs(self.classes, self.labels, self.pairs)


@dataclass(frozen=True, repr=False)
class MultiLabelEvaluation(_ByClass):
    """An image is given each class whose probability reaches the model's threshold for it."""

    samples: int
    # The mean of the average precisions of the classes that have images
    map: float
    # The share of images that were given all their classes and no other
    exact_match: float
    # What could not be read and is in no other figure, with the reason
    unreadable: dict[str, str]
    _class_scores: list[ClassScore]

    def __repr__(self) -> str:
        figures = f"samples={self.samples}, map={self.map}, exact_match={self.exact_match}"
        return (
            f"MultiLabelEvaluation({figures}, classes=[{listed(self.classes)}], unreadable={self.unreadable})"
        )

    @property
    def classes(self) -> list[str]:
        return [one.name for one in self._class_scores]

    @property
    def per_class(self) -> dict[str, float]:
        """The average precision of each class that has images."""
        return {one.name: one.average_precision or 0 for one in self._class_scores if one.images}

    def _scores(self) -> list[ClassScore]:
        return self._class_scores


def class_scores(result: Evaluation | MultiLabelEvaluation) -> list[ClassScore]:
    return result._scores()
