"""Which samples a step sees, and their random numbers, as pure functions of (seed, epoch, position)."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

LAST_BATCH = ("keep", "discard", "rollover")
_SHUFFLE, _AUGMENT = range(2)
_DRAWS_PER_COUNTER = 4  # Philox makes four numbers from each value of its counter.


@dataclass(frozen=True, eq=False)
class Order:
    """The epochs, each a permutation of the set, form one stream. A batch is a range of that stream."""

    samples: int
    batch_size: int
    last_batch: str
    shuffle: bool
    seed: int
    # The labels, if all classes are to be drawn equally often
    balance: NDArray[np.int32] | None = None
    # How often in a row a sample is drawn. The epoch keeps its length.
    repeats: int = 1
    _recent: dict[int, NDArray[np.int64]] = field(default_factory=dict)

    def steps_before(self, epoch: int) -> int:
        if self.last_batch == "rollover":
            return epoch * self.samples // self.batch_size
        whole, left_over = divmod(self.samples, self.batch_size)
        return epoch * (whole + (self.last_batch == "keep" and left_over > 0))

    def batches(self, epoch: int) -> range:
        """Say where in the stream each batch of the epoch starts."""
        first_step = self.steps_before(epoch)
        start = first_step * self.batch_size if self.last_batch == "rollover" else epoch * self.samples
        steps = self.steps_before(epoch + 1) - first_step
        return range(start, start + steps * self.batch_size, self.batch_size)

    def size(self, start: int) -> int:
        """Count the samples in the batch at ``start``."""
        return sum(end - begin for _, begin, end in self._spans(start))

    def indices(self, start: int) -> NDArray[np.int64]:
        """Give the samples of the batch at ``start``."""
        spans = self._spans(start)
        if self.shuffle or self.balance is not None:
            parts = [self._shuffled(epoch)[begin:end] for epoch, begin, end in spans]
        else:
            parts = [np.arange(begin, end) for _, begin, end in spans]
        return np.concatenate(parts)

    def draws(self, start: int, count: int) -> NDArray[np.float64]:
        """Draw ``count`` uniform numbers for each sample of the batch at ``start``."""
        counters = -(-count // _DRAWS_PER_COUNTER)
        width = counters * _DRAWS_PER_COUNTER
        return np.concatenate(
            [
                _generator(self.seed, _AUGMENT, epoch, begin * counters).random((end - begin, width))
                for epoch, begin, end in self._spans(start)
            ]
        )[:, :count]

    def _shuffled(self, epoch: int) -> NDArray[np.int64]:
        if (order := self._recent.get(epoch)) is None:
            for other in set(self._recent) - {epoch - 1}:  # A batch that rolls over needs two.
                self._recent.pop(other, None)
            generator = _generator(self.seed, _SHUFFLE, epoch)
            order = generator.permutation(self.samples)
            if self.balance is not None:
                order = _balanced(order, self.balance, generator)
            if self.repeats > 1:
                order = order[np.arange(self.samples) // self.repeats]
            self._recent[epoch] = order
        return order

    def _spans(self, start: int) -> list[tuple[int, int, int]]:
        """Give a batch as (epoch, first position, end), twice if it rolls over."""
        epoch, begin = divmod(start, self.samples)
        end = begin + self.batch_size
        spans = [(epoch, begin, min(end, self.samples))]
        if self.last_batch == "rollover" and end > self.samples:
            spans.append((epoch + 1, 0, end - self.samples))
        return spans


def shares(samples: int, takers: int) -> list[int]:
    """Say how many samples each takes. In a short last batch, the last ones may take none."""
    each, extra = divmod(samples, takers)
    return [each + (taker < extra) for taker in range(takers)]


def rows_of_part(
    samples: int, part: tuple[int, int], in_pairs: bool, in_turn: bool = False
) -> NDArray[np.int64]:
    """Give one part's rows of a batch. ``in_pairs`` keeps each row with the one that it is mixed with.

    With ``in_turn``, neighbouring rows go to different parts, as the copies of a repeated image should.
    """
    index, count = part
    units = (samples + 1) // 2 if in_pairs else samples
    if in_turn:
        rows = np.arange(index, units, count)
    else:
        sizes = shares(units, count)
        rows = sum(sizes[:index]) + np.arange(sizes[index])
    return np.union1d(rows, samples - 1 - rows) if in_pairs else rows


def _generator(seed: int, purpose: int, epoch: int, counter: int = 0) -> np.random.Generator:
    """Philox can start at any place in its stream, so nothing depends on what was drawn before."""
    key, place = np.array([seed, purpose], np.uint64), np.array([counter, 0, epoch, 0], np.uint64)
    return np.random.Generator(np.random.Philox(key=key, counter=place))


def _balanced(
    shuffled: NDArray[np.int64], labels: NDArray[np.int32], generator: np.random.Generator
) -> NDArray[np.int64]:
    """Order an epoch so that the classes take turns.

    One repeats an image only once it has used all of its own.
    """
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    sizes = np.unique(labels, return_counts=True)[1]
    rounds, turns = np.divmod(np.arange(len(labels), dtype=np.int32), len(sizes))
    classes = generator.permutation(len(sizes))[turns]
    return generator.permutation(by_class[(sizes.cumsum() - sizes)[classes] + rounds % sizes[classes]])
