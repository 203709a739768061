"""Reads what earlier releases stored about a run's validation set."""

from contextlib import suppress
from typing import Any

from zoo.card import CLASSIFICATION
from zoo.card.pixels import as_window
from zoo.data.records.cache import Packing
from zoo.data.samples import Dataset
from zoo.errors import ZooError


def stored_packing(stated: dict[str, Any]) -> Packing:
    """Read a packing. One from before ``keeps_copies_together`` split the copies of an image apart."""
    fields: dict[str, Any] = {"keeps_copies_together": False, **stated}
    fields |= {"window": as_window(stated["window"]), "known": tuple(stated.get("known", ()))}
    return Packing(**fields)


def check_fingerprint(dataset: Dataset, description: dict[str, Any], task: str) -> None:
    """Hold a set to the "fingerprint" in the checkpoint of a run that has stored no digest.

    It was taken after the run had fitted the labels to the model's "classes" and task.
    """
    classes = description.get("classes") or dataset.classes or ()
    candidates = [dataset]
    with suppress(ZooError):
        if dataset.classes:
            candidates.append(dataset.relabelled(classes, "the model", ""))
    for candidate in list(candidates):
        with suppress(ZooError):
            if task != CLASSIFICATION:
                candidates.append(candidate.as_flags(len(classes) or candidate.num_classes))
    if all(candidate.fingerprint() != description["fingerprint"] for candidate in candidates):
        raise ZooError(
            f"The images, file names or labels of {dataset.title} have changed since the run, "
            "so the model may have trained on some."
        )
