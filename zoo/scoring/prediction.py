"""Classifies images of any size and kind, a batch at a time."""

from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.card import FEATURES, Card
from zoo.errors import ZooError
from zoo.scoring.batches import image_batches
from zoo.scoring.novelty import FOREIGN, novelties
from zoo.tasks import TASKS
from zoo.tasks.metrics import Prediction
from zoo.tasks.task import Task

# From a preprocessed batch to its logits
Forward = Callable[[Any], NDArray[np.float32]]


class Predictions(list[Prediction]):
    """One image's likeliest classes."""

    # How unlike the training images it is, from 0 to 1. A model without a summary of those cannot say.
    novelty: float | None = None

    @property
    def is_foreign(self) -> bool:
        """Whether it is so unlike the training images that its classes should not be trusted."""
        return self.novelty is not None and self.novelty > FOREIGN


def task_of(card: Card) -> Task:
    """Give the task by which a model's outputs are read. A model that cannot classify is refused."""
    if card.task == FEATURES:
        raise ZooError(
            f"{card.name} gives features, and does not end in logits. Call it on a batch, give it a head "
            "with num_classes=, or import it without output=. If its outputs are classes, name them with "
            "classes=."
        )
    task = TASKS[card.task]
    if len(card.classes) < task.fewest_classes:
        raise ZooError(
            f"{card.name} has one output, whose softmax is always 1. Call it on a batch instead, or for a "
            "question of yes or no, assign model.thresholds = 0.5."
        )
    return task


def require_finite(logits: NDArray[Any], card: Card) -> None:
    if not np.isfinite(logits.max(axis=1)).all():
        raise ZooError(f"{card.name} gives NaN or infinity. Check its weights and preprocessing.")


def classify(
    run: Callable[[Any], list[NDArray[np.float32]]],
    card: Card,
    images: Any,
    top_k: int | None,
    skip: Callable[[str], None] | None = None,
) -> Iterator[tuple[Any, Predictions]]:
    """Give each image's path, if any, and its likeliest classes. A bad one goes to ``skip``, or raises.

    ``run`` gives a batch's logits, and if the model card has a summary for novelty, also the features for it.
    """
    task = task_of(card)
    if top_k is not None and (not isinstance(top_k, Integral) or top_k < 1):
        raise ZooError(f"top_k must be a whole number above 0, not {top_k!r}.")
    for paths, batch in image_batches(images, card, skip):
        outputs = run(batch)
        require_finite(outputs[0], card)
        results = [Predictions(task.predict(logits, card, top_k)) for logits in outputs[0]]
        if card.novelty:
            for result, novelty in zip(results, novelties(card.novelty, outputs[1]).tolist(), strict=True):
                result.novelty = novelty
        yield from zip(paths, results, strict=True)
