"""Applies corrections to sets that are open. Their files stay as they are."""

import copy
from pathlib import Path

import numpy as np

from zoo.data.samples import Dataset
from zoo.data.samples.subset import part_of
from zoo.data.sources.corrections import Change, Classes, Corrections, Labelled
from zoo.errors import ZooError

# In a set's address: the names of the classes of each image that was relabelled, by its place
_RELABELLED = "relabelled"


def classes_of(dataset: Dataset) -> Classes:
    return Classes.of(dataset.classes, dataset.num_classes, dataset.is_multi_label)


def corrected(sets: list[Dataset], path: Path, encoding: str | None) -> list[Dataset]:
    corrections, results = Corrections(path, encoding), []
    for dataset in sets:
        images = (Labelled(dataset.unique_name(one), dataset.labels_of(one)) for one in range(len(dataset)))
        results.append(_changed(dataset, corrections.changes_to(images, classes_of(dataset))))
    corrections.sum_up()
    return results


def as_corrected(dataset: Dataset, address: dict[str, dict[str, str]]) -> Dataset:
    """Give a set that was opened again the labels that corrections had given it."""
    classes, cells = classes_of(dataset), address.get(_RELABELLED, {})
    labels = {int(place): classes.numbers_in(cell, "The run's corrections") for place, cell in cells.items()}
    return _with_labels(dataset, labels) if labels else dataset


def _changed(dataset: Dataset, changes: dict[int, Change]) -> Dataset:
    kept = np.delete(np.arange(len(dataset)), [place for place, change in changes.items() if change is None])
    if not len(kept):
        raise ZooError(f"The corrections leave out all of {dataset.title}. Keep some of its images.")
    if len(kept) < len(dataset):
        dataset = part_of(dataset, kept)
    labels = {int(kept.searchsorted(place)): one for place, one in changes.items() if one is not None}
    return _with_labels(dataset, labels)


def _with_labels(dataset: Dataset, labels: dict[int, list[int]]) -> Dataset:
    other, classes = copy.copy(dataset), classes_of(dataset)
    other.labels = dataset.labels.copy()
    for place, numbers in labels.items():
        other.labels[place] = (
            np.isin(range(dataset.num_classes), numbers) if dataset.is_multi_label else numbers[0]
        )
    if dataset.address:
        cells = {str(place): classes.as_cell(numbers) for place, numbers in labels.items()}
        other.address = dataset.address | {_RELABELLED: cells}
    return other
