"""What the log says of the classes: their sizes before a run, and the weakest after it."""

from collections.abc import Sequence

import numpy as np

from train.config.settings import Recipe
from train.reporting.observers import Best, Observer, Snapshot, Validation
from zoo.data.samples import Dataset
from zoo.tasks.figures import ClassScore

_ALL_LISTED_UP_TO, _LISTED_AT_EACH_END = 12, 3
_WEAKEST_LISTED = 3
# A class is rare if the largest has this many times its images, and neglected if its recall lags this far.
_RARE, _NEGLECTED = 2, 0.1


class ClassReport(Observer):
    """It describes the best validation, or in a resumed run that has found no better one, the latest."""

    def __init__(self, names: Sequence[str], data: Dataset, recipe: Recipe) -> None:
        self._names, self._sizes = names, data.class_sizes(len(names))
        self._is_balanced = recipe.balanced or recipe.class_weights is not None
        self._scores: list[ClassScore] = []
        self._epoch, self._has_seen_best = 0, False

    def validated(self, snapshot: Snapshot, validation: Validation, new_best: Best | None) -> None:
        if new_best or not self._has_seen_best:
            self._scores = [one for one in validation.evaluation.class_scores() if one.images]
            self._epoch, self._has_seen_best = snapshot.epoch, bool(new_best)

    def sizes(self) -> str:
        """List the training images of each class, or of the largest and smallest of many."""
        if not np.ptp(self._sizes):
            return f"{self._sizes[0]:,} of each"
        entries = [
            f"{self._names[label]} ({self._sizes[label]:,})"
            for label in np.argsort(-self._sizes, kind="stable")
        ]
        if len(entries) > _ALL_LISTED_UP_TO:
            entries[_LISTED_AT_EACH_END:-_LISTED_AT_EACH_END] = ["..."]
        return ", ".join(entries)

    def closing_lines(self) -> list[str]:
        """Name the weakest classes, and what would help them."""
        weakest = sorted((one for one in self._scores if one.strength < 1), key=lambda one: one.strength)
        weakest = weakest[:_WEAKEST_LISTED]
        if not weakest:
            return []
        heading = f"Weakest classes in epoch {self._epoch}"
        if weakest[0].average_precision is not None:
            described = ", ".join(f"{one.name} at {one.strength:.1%}" for one in weakest)
            return [f"{heading}, by average precision: {described}."]
        described = ", ".join(
            f"{one.name} at {one.recall:.1%} ({one.right:,} of {one.images:,})" for one in weakest
        )
        return [f"{heading}, by recall: {described}.", *self._advice(weakest)]

    def _advice(self, weakest: Sequence[ClassScore]) -> list[str]:
        if self._is_balanced:
            return []
        accuracy = sum(one.right for one in self._scores) / sum(one.images for one in self._scores)
        largest = int(self._sizes.argmax())
        for score in weakest:
            size = self._sizes[score.label]
            if 0 < size * _RARE <= self._sizes[largest] and score.recall < accuracy - _NEGLECTED:
                return [
                    f"{score.name} has {size:,} training images, and {self._names[largest]} "
                    f"{self._sizes[largest]:,}. Try balanced=true, which draws all classes equally often."
                ]
        return []
