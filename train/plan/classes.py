"""Makes a model's outputs and the data's labels mean the same classes."""

import logging

import numpy as np

from zoo import Model, ZooError
from zoo.card import Card
from zoo.card.class_names import are_just_numbers, listed, positions
from zoo.data.samples import Dataset
from zoo.importing.heads import copy_known_classes, reorder_classes, with_new_head
from zoo.model import stored
from zoo.tasks import TASKS

log = logging.getLogger(__name__)


def with_classes(
    given: Model, names: tuple[str, ...] | None, count: int, keeps_others: bool, seed: int
) -> Model:
    """Give a copy of the model an output for each of the data's classes.

    With ``keeps_others``, a model that knows all of them keeps its further classes too.
    """
    model, own = Model(*stored(given)), given.card.classes
    has_names = not are_just_numbers(own)
    if not names:
        if not own or not (keeps_others or count == len(own)):
            return with_new_head(model, count, seed)
        if has_names and not keeps_others:
            log.warning(f"The data has no class names. Its labels are taken to mean {listed(own)}.")
        return model
    order = [place for place in positions(names, own) if place is not None]
    knows_all = len(set(order)) == len(names)
    if len(names) == len(own) and knows_all:
        _put_in_order(model, order, names)
    elif len(names) == len(own) and not has_names:
        model.classes = names
    elif not (knows_all and keeps_others and (has_names or model.card.trained)):
        return _with_head_for(names, model, seed)
    return model


def labelled_for(card: Card, dataset: Dataset, names: tuple[str, ...] | None) -> Dataset:
    """Number a set's labels as the model's outputs. ``names`` are the training set's classes, if any."""
    if names and card.classes[: len(names)] != names:
        places = [place or 0 for place in positions(names, card.classes)]
        dataset = dataset.renumbered(places, card.classes)
    dataset.check_labels(len(card.classes))
    return TASKS[card.task].labelled(dataset, len(card.classes))


def has_one_label(train: Dataset) -> bool:
    return not np.ptp(train.labels, axis=0).any()


def refuse_one_label(train: Dataset, card: Card) -> None:
    """Refuse a set on which a model would learn to give one answer, and score 100 % for it."""
    if not has_one_label(train):
        return
    label = ", ".join(card.classes[number] for number in np.flatnonzero(train.class_sizes(len(card.classes))))
    raise ZooError(f"All training images have the label {label!r}. Add images of at least one other class.")


def name_as_checkpoint(model: Model, checkpoint: Card) -> None:
    """Give a resumed model the class names of the weights that it is about to get."""
    if len(checkpoint.classes) == len(model.classes) and not are_just_numbers(checkpoint.classes):
        model.classes = checkpoint.classes


def _put_in_order(model: Model, order: list[int], names: tuple[str, ...]) -> None:
    if order != sorted(order):
        if not model.card.class_axes:  # Its rows cannot be moved, so the labels are numbered its way.
            return
        reorder_classes(model, order)
    model.classes = names


def _with_head_for(names: tuple[str, ...], model: Model, seed: int) -> Model:
    adapted = with_new_head(model, len(names), seed)
    adapted.classes = names
    if model.card.trained:
        known = copy_known_classes(model, adapted)
        if known:
            log.info(f"The new head keeps what the model has learnt of {listed(known)}.")
    return adapted
