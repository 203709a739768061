"""Chooses whole groups of images for validation, so that each class comes near its share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# With more groups than this, the first pass alone comes close.
_GROUPS_TO_EXCHANGE = 512
_LEAST_GAIN = 1e-9


def choose_groups(groups: NDArray[Any], classes: NDArray[Any], fraction: float) -> NDArray[np.bool_]:
    """Say of each group whether it validates. No class loses all its training images.

    Args:
        groups: Each image's group, from 0 and without gaps. Of groups that fit alike, the first is taken.
        classes: Each image's class, from 0 and without gaps.
        fraction: The share of each class to aim for.
    """
    choice = _Choice(groups, classes, fraction)
    choice.take_in_order()
    choice.exchange()
    choice.fill_empty_classes()
    return choice.is_chosen


class _Choice:
    """Its cost is the sum over the classes of (validation images - target)² / images."""

    def __init__(self, groups: NDArray[Any], classes: NDArray[Any], fraction: float) -> None:
        from scipy.sparse import csr_array

        # The images of each group in each class
        self._counts = csr_array((np.ones(len(groups), np.int64), (groups, classes)))
        self._sizes = np.bincount(classes)
        # A class with at least two images is to have one on each side.
        self._targets = np.minimum(self._sizes - 1, np.maximum(1, np.round(self._sizes * fraction)))
        self._taken = np.zeros_like(self._sizes)
        self.is_chosen = np.zeros(self._counts.shape[0], bool)

    def take_in_order(self) -> None:
        """Take each group that lowers the cost."""
        for group in range(len(self.is_chosen)):
            if self._cost_of_taking(group) < -_LEAST_GAIN:
                self._move(group)

    def exchange(self) -> None:
        """Move one group to the other side, or two, for as long as that lowers the cost."""
        counts = self._counts[:_GROUPS_TO_EXCHANGE]
        overlaps = (counts.multiply(1 / self._sizes) @ counts.T).toarray()
        while True:
            signs = np.where(self.is_chosen[:_GROUPS_TO_EXCHANGE], -1, 1)
            alone = overlaps.diagonal() + 2 * signs * (counts @ ((self._taken - self._targets) / self._sizes))
            costs = alone[:, None] + alone + 2 * np.outer(signs, signs) * overlaps
            np.fill_diagonal(costs, alone)
            gains = np.argwhere(np.triu(costs < -_LEAST_GAIN))
            best_first = gains[np.argsort(costs[tuple(gains.T)], kind="stable")]
            if not any(self._try_moving(set(move)) for move in best_first):
                return

    def fill_empty_classes(self) -> None:
        """Give a class without validation images one of the groups that it is the largest class of."""
        largest = np.ravel(self._counts.argmax(axis=1))  # SciPy 1.11 gives a column.
        for empty in np.flatnonzero((self._taken == 0) & (self._targets > 0)):
            own = np.flatnonzero((largest == empty) & ~self.is_chosen).tolist()
            if own and not self._taken[empty]:
                self._try_moving({min(own, key=self._cost_of_taking)})

    def _cost_of_taking(self, group: int) -> float:
        cost = 0.0
        for label, count in self._members(group):
            if self._taken[label] + count == self._sizes[label]:
                return np.inf
            cost += count * (count + 2 * (self._taken[label] - self._targets[label])) / self._sizes[label]
        return cost

    def _try_moving(self, groups: set[int]) -> bool:
        """Move the groups, unless a class would be left without training images."""
        for group in groups:
            self._move(group)
        if (self._taken < self._sizes).all():
            return True
        for group in groups:
            self._move(group)
        return False

    def _move(self, group: int) -> None:
        self.is_chosen[group] = not self.is_chosen[group]
        for label, count in self._members(group):
            self._taken[label] += count if self.is_chosen[group] else -count

    def _members(self, group: int) -> "zip[tuple[int, int]]":
        """Give each class that the group has images of, with their number."""
        own = slice(self._counts.indptr[group], self._counts.indptr[group + 1])
        return zip(self._counts.indices[own].tolist(), self._counts.data[own].tolist(), strict=True)
