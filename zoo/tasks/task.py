"""What a task must say: how labels are read, the loss, the metrics, and how logits become predictions."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from zoo.card import Card
from zoo.data.samples import Dataset
from zoo.graph import Shape
from zoo.runtime import Symbol, mx
from zoo.tasks.metrics import Metrics, Prediction

Logits = NDArray[np.float32]


@dataclass(frozen=True)
class LossOptions:
    classes: int
    # Whether the labels are shares of each class, as after mixup
    mixed: bool = False
    smoothing: float = 0
    # Whether each class is a question of yes or no, and the share above which the answer is yes
    binary: bool = False
    threshold: float | None = None


class Task(ABC):
    # As the model card and a data set have it
    name: ClassVar[str]
    # What a training log calls each score. The lines of the training set have only the first.
    titles: ClassVar[dict[str, str]]
    # The scores that validation gives only if one of them chooses the best checkpoint
    further_titles: ClassVar[dict[str, str]]
    # The score that chooses it by default
    best_by: ClassVar[str]
    # What a checkpoint calls the loss, and a user's own loss, whose digest takes the place of the braces
    loss_name: ClassVar[str]
    own_loss_name: ClassVar[str]
    # The classes that a prediction lists by default. None means all that the image has.
    usual_top_k: ClassVar[int | None]
    # With fewer outputs, the probabilities say nothing.
    fewest_classes: ClassVar[int]

    @abstractmethod
    def labelled(self, dataset: Dataset, classes: int) -> Dataset:
        """Give a data set the labels that a model with that many classes needs."""

    @abstractmethod
    def untuned(self, card: Card) -> Card:
        """Make a model card one of this task, without anything that an earlier validation chose."""

    @abstractmethod
    def label_shape(self, options: LossOptions) -> Shape:
        """Give the shape of one sample's label."""

    @abstractmethod
    def describe_labels(self, options: LossOptions) -> str:
        """Say what the labels are, to someone who writes a loss."""

    @abstractmethod
    def loss(self, logits: Symbol, labels: Symbol, options: LossOptions, weights: Symbol | None) -> Symbol:
        """Build each sample's loss. ``weights`` has a factor for each class, in the shape (1, classes)."""

    @abstractmethod
    def divergence(self, student: Symbol, teacher: Symbol, taught: Symbol | None) -> Symbol:
        """Build each sample's Kullback-Leibler divergence between two models, from their logits.

        ``taught`` has a 1 for each class that the teacher knows, unless it knows all.
        """

    @abstractmethod
    def balanced_weights(self, class_sizes: NDArray[np.int64], images: int) -> list[float]:
        """Give the class weights that make up for classes of unequal size."""

    @abstractmethod
    def count_hits(self, logits: Logits, labels: NDArray[Any]) -> dict[str, float]:
        """Sum the scores that a batch of training gives. The batch may be empty."""

    @abstractmethod
    def losses_by_temperature(
        self, logits: Logits, labels: NDArray[Any], temperatures: list[float]
    ) -> NDArray[np.float32]:
        """Give a row for each image, with its plain loss if the logits are divided by each temperature."""

    @abstractmethod
    def new_metrics(self, card: Card) -> Metrics:
        """Start the record of one pass over a labelled set."""

    @abstractmethod
    def probabilities(self, logits: Logits) -> NDArray[np.float64]: ...

    @abstractmethod
    def log_loss(self, logits: NDArray[Any], targets: NDArray[Any]) -> NDArray[Any]:
        """Give each image's cross-entropy. ``targets`` has the probability that it has each class."""

    @abstractmethod
    def likeliest(self, logits: NDArray[Any]) -> NDArray[np.float32]:
        """Give the targets at which ``log_loss`` is lowest."""

    @abstractmethod
    def answer(self, predictions: list[Prediction], card: Card) -> list[Prediction]:
        """Choose the classes that the model gives an image, out of its predictions from the likeliest."""

    @abstractmethod
    def changed_answers(self, exact: Logits, other: Logits, card: Card) -> tuple[NDArray[Any], NDArray[Any]]:
        """Say for each image if other logits change its answer, and how likely that costs a right one."""

    def predict(self, logits: Logits, card: Card, top_k: int | None) -> list[Prediction]:
        """List one image's likeliest classes."""
        probabilities = self.probabilities(logits)
        count = top_k or self.usual_top_k
        ranking = np.argsort(-logits, kind="stable")[:count].tolist()
        predictions = [
            Prediction(index, card.classes[index], float(probabilities[index])) for index in ranking
        ]
        return predictions if count else self.answer(predictions, card)


def weighted(by_class: Symbol, weights: Symbol | None) -> Symbol:
    return by_class if weights is None else mx.sym.broadcast_mul(by_class, weights)
