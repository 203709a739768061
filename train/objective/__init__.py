"""What training minimises, how it is scored, and which score is "best".

A task is one subclass of ``Objective``. The loop and the engines know it only through these members.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from train.objective.findings import Findings
from zoo.card import Card
from zoo.graph import Arrays, Shape
from zoo.runtime import Symbol

# From the logits and the labels to each sample's loss
Loss = Callable[[Symbol, Symbol], Symbol]


class Objective(ABC):
    # The score whose highest value in a validation makes a checkpoint the best
    best_by: str
    # What a log line calls each score. Training's lines have only the first.
    titles: dict[str, str]
    # The number of logits of one sample
    classes: int
    # The shape of one sample's label, in training and in validation
    label_shape: Shape = ()
    validation_label_shape: Shape = ()

    @abstractmethod
    def loss(self, logits: Symbol, labels: Symbol) -> Symbol:
        """Build each sample's loss. Both engines run this graph."""

    def validation_loss(self, logits: Symbol, labels: Symbol) -> Symbol:
        return self.loss(logits, labels)

    def constants(self) -> Arrays:
        """Give the arrays of the further variables that the losses read."""
        return {}

    @abstractmethod
    def score(self, logits: NDArray[np.float32], labels: NDArray[Any]) -> dict[str, float]:
        """Sum each score over a batch, which may be empty."""

    def true_labels(self, labels: NDArray[Any]) -> NDArray[Any]:
        """Take the data's own labels out of those that the loss gets."""
        return labels

    def starting_card(self, card: Card) -> Card:
        """Make a model's card say how its outputs are read once it is trained for this task."""
        return card.with_thresholds(None)

    def new_findings(self) -> Findings:
        """Start the record of one validation."""
        return Findings()

    @abstractmethod
    def identity(self) -> str:
        """Name the loss. A run resumes only with the same."""
