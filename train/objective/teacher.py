"""A trained model that answers for each of the student's crops."""

import hashlib
import json
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo import Model
from zoo.data import Batch, Loader
from zoo.data.loader.lookahead import one_ahead
from zoo.data.samples import Dataset
from zoo.graph.digest import graph_digest
from zoo.model import stored
from zoo.scoring.prediction import require_finite

# Waits for a device, and gives a model's outputs.
QueuedOutputs = Callable[[], NDArray[np.float32]]
# Stands for the minus infinity with which a model rules a class out.
_LOWEST_LOGIT = -1e4


@dataclass(frozen=True)
class Distillation:
    teacher: Model
    # For each of the student's classes, the teacher's output, or None if it does not know the class
    columns: tuple[int | None, ...]
    # The share of the loss that comes from the teacher
    weight: float
    temperature: float

    def identity(self) -> str:
        """Name the teacher by all that decides its answers."""
        symbol, weights, card = stored(self.teacher)
        facts = [card.input_shape, card.to_json()["preprocess"], self.columns]
        digest = hashlib.sha256(json.dumps(facts).encode())
        for name in sorted(weights):
            digest.update(weights[name].tobytes())
        return f"{card.name} {digest.hexdigest()[:12]}, whose graph is {graph_digest(symbol)}"


class Teacher:
    """``queue`` starts the teacher's model on a batch of the student's crops."""

    def __init__(self, distillation: Distillation, queue: Callable[[NDArray[Any]], QueuedOutputs]) -> None:
        self._card, self._queue = distillation.teacher.card, queue
        # The loss ignores what stands in the place of a class that the teacher does not know.
        known = next(column for column in distillation.columns if column is not None)
        self._columns = [known if column is None else column for column in distillation.columns]

    def ask(self, images: NDArray[Any]) -> QueuedOutputs:
        """Queue the logits of the student's classes, in the student's order."""
        if not len(images):
            return lambda: np.zeros((0, len(self._columns)), np.float32)
        fetch = self._queue(images)

        def answer() -> NDArray[np.float32]:
            logits = fetch()
            require_finite(logits, self._card)
            return np.maximum(logits[:, self._columns], _LOWEST_LOGIT)

        return answer


class DistillationLoader(Loader):
    """Each row of its labels holds the data's own label, and then the teacher's logits."""

    def __init__(self, dataset: Dataset, *, teacher: Teacher, **options: Any) -> None:
        super().__init__(dataset, **options)
        self._teacher = teacher

    def epoch(self, epoch: int, skip: int = 0) -> Generator[Batch, None, None]:
        with closing(super().epoch(epoch, skip)) as batches:
            asked = ((batch, self._teacher.ask(batch.images)) for batch in batches)
            for (images, labels), answer in one_ahead(asked):
                yield Batch(images, np.column_stack([labels.astype(np.float32), answer()]))
