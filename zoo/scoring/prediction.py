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
from zoo.scoring.figures import sigmoid, softmax

# From a preprocessed batch to its logits
Forward = Callable[[Any], NDArray[np.float32]]
USUAL_GUESSES = 5


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str
    probability: float


def require_classifier(card: Card, is_multi_label: bool = False) -> None:
    if len(card.classes) == 1 and not card.thresholds and not is_multi_label:
        raise ZooError(
            f"{card.name} has one output, whose softmax is always 1. Call it on a batch instead, or for a "
            "question of yes or no, assign model.thresholds = 0.5."
        )
    if not card.classes:
        raise ZooError(
            f"{card.name} does not end in logits. Import it without output=, or call it on a batch."
        )


def require_finite(logits: NDArray[Any], card: Card) -> None:
    if not np.isfinite(logits.max(axis=1)).all():
        raise ZooError(f"{card.name} gives NaN or infinity. Check its weights and preprocessing.")


def classify(
    forward: Forward, card: Card, images: Any, top_k: int | None, skip: Callable[[str], None] | None = None
) -> Iterator[tuple[Any, list[Prediction]]]:
    """Give each image's path, if any, and its likeliest classes. A bad one goes to ``skip``, or raises.

    Without ``top_k``, those are five, or for a multi-label model all that reach their thresholds.
    """
    require_classifier(card)
    if top_k is not None and (not isinstance(top_k, Integral) or top_k < 1):
        raise ZooError(f"top_k must be a whole number above 0, not {top_k!r}.")
    for paths, batch in image_batches(images, card, skip):
        rows = forward(batch)
        require_finite(rows, card)
        for path, logits in zip(paths, rows, strict=True):
            shares = sigmoid(logits) if card.thresholds else softmax(logits)
            ranking = np.argsort(-logits, kind="stable")
            if card.thresholds and top_k is None:
                best = ranking[(shares >= card.thresholds)[ranking]]
            else:
                best = ranking[: top_k or USUAL_GUESSES]
            yield (
                path,
                [Prediction(index, card.classes[index], float(shares[index])) for index in best.tolist()],
            )
