"""How far an approximation of a model strays from it. It needs no labels."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.card import Card
from zoo.tasks import TASKS

# However close the call, a changed answer costs this much, since a model may be right and yet unsure.
_LEAST_COST = 0.1


class Agreement(NamedTuple):
    # Of the images that get the same answer
    share: float
    # The points in 100 of the model's right answers that are lost, if its own probabilities are true
    loss: float
    # The standard error of that
    margin: float

    def is_within(self, budget: float) -> bool:
        return self.loss + self.margin <= budget


def agreement(exact: NDArray[Any], approximate: NDArray[Any], card: Card, views: int = 1) -> Agreement:
    """Compare two sets of logits. A change between classes that are about as likely costs little.

    The rows are ``views`` runs through the same images.
    """
    is_changed, costs = TASKS[card.task].changed_answers(exact, approximate, card)
    points = 100 * np.maximum(costs, _LEAST_COST * is_changed).reshape(views, -1).mean(axis=0)
    return Agreement(
        1 - float(is_changed.mean()), float(points.mean()), float(points.std() / len(points) ** 0.5)
    )
