"""Scores a model on labelled images."""

import copy
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.card import Card
from zoo.card.class_names import are_just_numbers, listed
from zoo.card.pixels import Window
from zoo.data.loader import Loader, open_source
from zoo.data.pack_files import find_records
from zoo.data.packing.unpacked import open_unpacked
from zoo.data.sources import LABEL_LIMIT, Source
from zoo.errors import OutOfMemoryError, ZooError
from zoo.scoring.prediction import require_classifier, require_finite
from zoo.system.progress import progress
from zoo.system.storage import user_path

log = logging.getLogger(__name__)

# Of a model with more, only the classes that occur are listed.
_CLASSES_ALWAYS_LISTED = 100


Pairs = Counter[tuple[int, int]]


class _MatrixOnDemand:
    """A field that may be given as the counts of its cells. At 20,000 classes, the matrix takes 3.2 GB."""

    def __set__(self, owner: "Evaluation", cells: NDArray[np.int64] | Pairs) -> None:
        vars(owner)["_cells"] = cells

    def __get__(self, owner: "Evaluation | None", _class: type) -> NDArray[np.int64]:
        if owner is None:
            raise AttributeError  # It tells dataclass that there is no default.
        cells = vars(owner)["_cells"]
        if not isinstance(cells, Counter):
            return cells
        try:
            matrix = np.zeros((len(owner.labels), len(owner.labels)), np.int64)
        except MemoryError as error:
            raise OutOfMemoryError("The whole confusion matrix does not fit in memory. Use pairs.") from error
        matrix[tuple(np.array(list(cells)).T)] = list(cells.values())
        vars(owner)["_cells"] = matrix
        return matrix


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Accuracies are fractions. ``confusion[i, j]`` counts ``classes[i]`` taken for ``classes[j]``."""

    samples: int
    top1: float
    top5: float
    # The model's number and name of each listed class
    labels: list[int]
    classes: list[str]
    confusion: _MatrixOnDemand = _MatrixOnDemand()
    # What could not be read and is in no other figure, with the reason
    unreadable: dict[str, str]  # type: ignore[misc]

    def __repr__(self) -> str:
        figures = f"samples={self.samples}, top1={self.top1}, top5={self.top5}"
        return f"Evaluation({figures}, classes=[{listed(self.classes)}], unreadable={self.unreadable})"

    @property
    def pairs(self) -> Pairs:
        """The cells of ``confusion`` that are not 0, by (i, j)."""
        cells = vars(self)["_cells"]
        if isinstance(cells, Counter):
            return cells.copy()
        return Counter(
            {(row, column): int(cells[row, column]) for row, column in np.argwhere(cells).tolist()}
        )

    @property
    def per_class(self) -> dict[str, float]:
        """The accuracy on each class that has images."""
        rows = zip(self.classes, hits_and_totals(self), strict=True)
        return {name: right / total for name, (right, total) in rows if total}


def hits_and_totals(result: Evaluation) -> list[tuple[int, int]]:
    """Count each listed class's images that were recognised, and all its images."""
    pairs, totals = result.pairs, [0] * len(result.labels)
    for (row, _), count in pairs.items():
        totals[row] += count
    return [(pairs[row, row], total) for row, total in enumerate(totals)]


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
    window = card.preprocess.window
    with _opened(data, window) as (source, skipped), progress("Evaluating", len(source), "images") as advance:
        source.warn_of_doubts()
        options: dict[str, Any] = {"shape": card.input_shape, "preprocess": card.preprocess}
        loader = Loader(
            _numbered_for(card, source), batch_size, bad_records="omit", max_bad_share=1, **options
        )
        for images, labels in loader:
            logits = forward(images if source.preprocessed else card.preprocess.normalize(images))
            require_finite(logits, card)
            pairs.update(zip(labels.tolist(), logits.argmax(axis=1).tolist(), strict=True))
            top5 += int(hits(logits, labels)[1].sum())
            advance(len(labels))
        return _summed(card, pairs, top5, skipped | loader.skipped)


@contextmanager
def _opened(data: Any, window: Window | None) -> Iterator[tuple[Source, dict[str, str]]]:
    path = user_path(data) if isinstance(data, str | os.PathLike) else None
    if path and path.exists() and (path.is_dir() or find_records(path)[0].suffix != ".rec"):
        with open_unpacked(path) as (source, skipped):
            yield source.seen_through(window), skipped
    else:
        yield open_source(data, window), {}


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
    rows = {label: row for row, label in enumerate(labels)}
    cells = Counter({(rows[true], rows[guess]): count for (true, guess), count in sorted(pairs.items())})
    samples, right = pairs.total(), sum(pairs[label, label] for label in labels)
    names = [card.classes[label] for label in labels]
    return Evaluation(samples, right / samples, top5 / samples, labels, names, cells, unreadable)
