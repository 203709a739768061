"""Runs a model over labelled images."""

import logging
from typing import Any

import numpy as np

from zoo.card import USUAL_THRESHOLD, Card
from zoo.card.class_names import are_just_numbers, listed
from zoo.data.datasets import open_dataset, with_all_flags
from zoo.data.loader import Loader, numbered_batches
from zoo.data.samples import LABEL_LIMIT, Dataset
from zoo.errors import ZooError
from zoo.scoring.outcomes import ClassOutcomes, MultiLabelOutcomes, Outcomes
from zoo.scoring.prediction import Forward, require_classifier, require_finite
from zoo.system.progress import progress

log = logging.getLogger(__name__)


def outcomes_of(forward: Forward, card: Card, data: Any, batch_size: int) -> Outcomes:
    source = open_dataset(data, card.preprocess.window, multi_label=bool(card.thresholds), validating=True)
    source = with_all_flags(source, len(card.classes))
    require_classifier(card, is_multi_label=source.is_multi_label)
    source.warn_of_doubts()
    source = _numbered_for(card, source)
    kind: type[Outcomes] = ClassOutcomes
    if card.thresholds or source.is_multi_label:
        source, kind = source.as_multi_label(len(card.classes)), MultiLabelOutcomes
    if source.is_multi_label and not card.thresholds:
        log.warning(
            f"{source.name} is multi-label, and the card of {card.name} has no thresholds. Each output "
            f"is taken for a question of yes or no, at {USUAL_THRESHOLD}. For a softmax, that means little."
        )
    loader = Loader(
        source,
        batch_size,
        shape=card.input_shape,
        preprocess=card.preprocess,
        bad_records="omit",
        max_bad_share=1,
    )
    rows = []
    with progress("Evaluating", len(source), "images") as advance:
        for samples, (images, labels) in numbered_batches(loader):
            logits = forward(images if source.preprocessed else card.preprocess.normalize(images))
            require_finite(logits, card)
            rows.append((samples, *kind.digest(logits, labels)))
            advance(len(labels))
    samples, *columns = map(np.concatenate, zip(*rows, strict=True))
    return kind(card, source, samples, source.left_out | loader.skipped, columns)


def _numbered_for(card: Card, source: Dataset) -> Dataset:
    """Label the images with the model's class numbers, by name where both sides have names."""
    model_has_numbers = any(map(str.isdecimal, card.classes))
    if (
        source.classes
        and all(map(str.isdecimal, source.classes))
        and (are_just_numbers(card.classes) or not model_has_numbers)
    ):
        source = source.renumbered([min(int(name), LABEL_LIMIT) for name in source.classes], None)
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
