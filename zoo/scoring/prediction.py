"""Classifies images of any size and kind, a batch at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.card import Card
from zoo.errors import ZooError
from zoo.scoring.batches import image_batches


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str
    probability: float


def require_classifier(card: Card) -> None:
    if len(card.classes) == 1:
        raise ZooError(f"{card.name} has one output, whose softmax is always 1. Call it on a batch instead.")
    if not card.classes:
        raise ZooError(
            f"{card.name} does not end in logits. Import it without output=, or call it on a batch."
        )


def require_finite(logits: NDArray[Any], card: Card) -> None:
    if not np.isfinite(logits.max(axis=1)).all():
        raise ZooError(f"{card.name} gives NaN or infinity. Check its weights and preprocessing.")


def classify(
    forward: Callable[[Any], NDArray[np.float32]],
    card: Card,
    images: Any,
    top_k: int,
    skip: Callable[[str], None] | None = None,
) -> Iterator[tuple[Any, list[Prediction]]]:
    """Give each image's path, if any, and its likeliest classes. A bad one goes to ``skip``, or raises."""
    require_classifier(card)
    if not isinstance(top_k, Integral) or top_k < 1:
        raise ZooError(f"top_k must be a whole number above 0, not {top_k!r}.")
    for paths, batch in image_batches(images, card, skip):
        rows = forward(batch).astype(np.float64)
        require_finite(rows, card)
        for path, logits in zip(paths, rows, strict=True):
            weights = np.exp(logits - logits.max())
            weights /= weights.sum()
            best = np.argsort(-logits, kind="stable")[:top_k].tolist()
            yield path, [Prediction(index, card.classes[index], float(weights[index])) for index in best]
