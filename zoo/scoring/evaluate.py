"""Runs a model over labelled images."""

import logging
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from zoo.card import CLASSIFICATION, Card
from zoo.card.class_names import are_just_numbers, listed
from zoo.data.datasets import open_dataset
from zoo.data.loader import Loader, numbered_batches
from zoo.data.samples import LABEL_LIMIT, Dataset
from zoo.errors import ZooError
from zoo.scoring.prediction import Forward, require_finite, task_of
from zoo.system.private_paths import common_folder
from zoo.system.progress import progress
from zoo.tasks import TASKS
from zoo.tasks.metrics import EvaluationBase, Metrics

log = logging.getLogger(__name__)

_NAME_ALIKE = "Name the classes alike, or give the model names with --classes."


class ScoredSet(NamedTuple):
    dataset: Dataset
    metrics: Metrics
    evaluation: EvaluationBase

    def root(self) -> Path | None:
        """Find the folder that holds all the images, if they are files."""
        return common_folder(map(self.dataset.file_name, range(len(self.dataset))))


def score(
    forward: Forward,
    card: Card,
    data: Any,
    batch_size: int,
    encoding: str | None = None,
    root: Path | None = None,
) -> ScoredSet:
    dataset = open_dataset(
        data,
        card.preprocess.window,
        task=card.task,
        validating=True,
        encoding=encoding,
        known=card.classes,
        root=root,
    )
    dataset = dataset.with_all_flags(len(card.classes))
    if card.task == CLASSIFICATION != dataset.task:
        card = TASKS[dataset.task].untuned(card)
        log.warning(
            f"The images of {dataset.name} have several classes, and {card.name} has no thresholds. "
            "Each output is taken for a question of yes or no, at 0.5. For a softmax, that means little."
        )
    task = task_of(card)
    dataset.run_sanity_checks()
    dataset = task.labelled(numbered_for(card, dataset), len(card.classes))
    loader = loader_for(card, dataset, batch_size)
    metrics = task.new_metrics(card)
    metrics.reserve(len(dataset))
    with closing(loader), progress("Evaluating", len(dataset), "images") as advance:
        for samples, (images, labels) in numbered_batches(loader):
            logits = forward(images if dataset.preprocessed else card.preprocess.normalize(images))
            require_finite(logits, card)
            metrics.add(samples, logits, labels)
            advance(len(labels))
    return ScoredSet(dataset, metrics, metrics.evaluation(dataset.left_out | loader.skipped))


def loader_for(card: Card, dataset: Dataset, batch_size: int, **options: Any) -> Loader:
    """Make a loader for the model's input, which leaves out any image that cannot be read."""
    options |= {"bad_records": "omit", "max_bad_share": 1}
    return Loader(dataset, batch_size, shape=card.input_shape, preprocess=card.preprocess, **options)


def numbered_for(card: Card, dataset: Dataset, remedy: str = _NAME_ALIKE) -> Dataset:
    """Label the images with the model's class numbers, by name where both sides have names."""
    names = dataset.classes or ()
    model_has_names = not are_just_numbers(card.classes)
    model_has_numbers_as_names = model_has_names and any(map(str.isdecimal, card.classes))
    if names and all(map(str.isdecimal, names)) and not model_has_numbers_as_names:
        dataset = dataset.renumbered([min(int(name), LABEL_LIMIT) for name in names], None)
    elif names and model_has_names:
        return dataset.relabelled(card.classes, "the model", remedy)
    elif names:
        if len(names) != len(card.classes):
            raise ZooError(
                f"{dataset.name} has {len(names)} named classes, and the model {len(card.classes)} "
                "without names, so they cannot be matched. Give the model its names with --classes."
            )
        log.warning(f"The model has no class names. Its outputs are taken to be {listed(names)}.")
    dataset.check_labels(len(card.classes), "Use data that is labelled for this model.")
    return dataset
