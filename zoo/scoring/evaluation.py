"""Scores a model on labelled images."""

import copy
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.card import Card
from zoo.card.class_names import are_just_numbers, listed
from zoo.data.loader import Loader, open_source
from zoo.data.pack_files import find_records
from zoo.data.packing.unpacked import open_unpacked
from zoo.data.sources import LABEL_LIMIT, Source
from zoo.errors import ZooError
from zoo.scoring.prediction import require_classifier
from zoo.system.progress import progress

log = logging.getLogger(__name__)

# Of a model with more, only the classes that occur are listed.
_CLASSES_ALWAYS_LISTED = 100


@dataclass(frozen=True)
class Evaluation:
    """Accuracies are fractions. ``confusion[i, j]`` counts ``classes[i]`` taken for ``classes[j]``."""

    samples: int
    top1: float
    top5: float
    # The model's number and name of each listed class
    labels: list[int]
    classes: list[str]
    confusion: NDArray[np.int64]
    # What could not be read and is in no other figure, with the reason
    unreadable: dict[str, str]

    @property
    def per_class(self) -> dict[str, float]:
        """The accuracy on each class that has images."""
        rows = zip(self.classes, self.confusion.diagonal(), self.confusion.sum(axis=1), strict=True)
        return {name: float(right / total) for name, right, total in rows if total}


def hits(
    logits: NDArray[np.float32], labels: NDArray[np.integer[Any]]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Say which samples are hits, in top-1 and in top-5.

    A tie goes to the first class for top-1, and against the label for top-5.
    """
    own, top1 = logits[np.arange(len(labels)), labels][:, None], logits.argmax(axis=1) == labels
    return top1, top1 | ((logits >= own).sum(axis=1) <= 5)


def evaluate(
    forward: Callable[[Any], NDArray[np.float32]], card: Card, data: Any, batch_size: int
) -> Evaluation:
    require_classifier(card)
    pairs, top5 = Counter[tuple[int, int]](), 0
    with _opened(data) as (source, skipped), progress("Evaluating", len(source), "images") as advance:
        options: dict[str, Any] = {"shape": card.input_shape, "preprocess": card.preprocess}
        loader = Loader(
            _numbered_for(card, source), batch_size, bad_records="omit", max_bad_share=1, **options
        )
        for images, labels in loader:
            logits = forward(images if source.preprocessed else card.preprocess.normalize(images))
            if not np.isfinite(logits).all():
                raise ZooError(f"{card.name} gives NaN or infinity. Check its weights and preprocessing.")
            pairs.update(zip(labels.tolist(), logits.argmax(axis=1).tolist(), strict=True))
            top5 += int(hits(logits, labels)[1].sum())
            advance(len(labels))
        return _summed(card, pairs, top5, skipped | loader.skipped)


@contextmanager
def _opened(data: Any) -> Iterator[tuple[Source, dict[str, str]]]:
    path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    if path and path.exists() and (path.is_dir() or find_records(path)[0].suffix != ".rec"):
        with open_unpacked(path) as opened:
            yield opened
    else:
        yield open_source(data), {}


def _numbered_for(card: Card, source: Source) -> Source:
    """Label the images with the model's class numbers, by name where both sides have names."""
    model_has_numbers = any(map(str.isdecimal, card.classes))
    if (
        source.classes
        and all(map(str.isdecimal, source.classes))
        and (are_just_numbers(card.classes) or not model_has_numbers)
    ):
        source = copy.copy(source)
        source.labels, source.classes = (
            np.array([min(int(name), LABEL_LIMIT) for name in source.classes or ()], np.int32)[source.labels],
            None,
        )
    elif source.classes and not are_just_numbers(card.classes):
        remedy = "Name the classes alike, or give the model names with --classes."
        return source.relabelled(card.classes, "the model", remedy)
    if source.classes:
        if len(source.classes) != len(card.classes):
            raise ZooError(
                f"{source.name} has {len(source.classes)} named classes, and the model {len(card.classes)} "
                "without names, so they cannot be matched. Give the model its names with --classes."
            )
        log.warning(f"The model has no class names. Its outputs are taken to be {listed(source.classes)}.")
    source.check_labels(len(card.classes), "Use data that is labelled for this model.")
    return source


def _summed(card: Card, pairs: Counter[tuple[int, int]], top5: int, unreadable: dict[str, str]) -> Evaluation:
    count, occurring = len(card.classes), {label for pair in pairs for label in pair}
    labels = sorted(range(count) if count <= _CLASSES_ALWAYS_LISTED else occurring)
    confusion = np.zeros((len(labels), len(labels)), np.int64)
    confusion[tuple(np.searchsorted(labels, list(pairs)).T)] = list(pairs.values())
    samples, names = pairs.total(), [card.classes[label] for label in labels]
    return Evaluation(
        samples, float(confusion.trace() / samples), top5 / samples, labels, names, confusion, unreadable
    )
