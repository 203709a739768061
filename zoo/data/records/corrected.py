"""Applies ``pack --corrections`` to what a reader has listed."""

from pathlib import Path

import numpy as np

from zoo.data.sources.corrections import Classes, Corrections, Labelled
from zoo.data.sources.labels import UNUSED
from zoo.data.sources.listing import Found, Listing
from zoo.errors import ZooError


def with_corrections(found: Found, listing: Listing, source: Path, corrections: Corrections) -> Found:
    labels, positions = found.labels, np.concatenate(found.parts).tolist()
    is_multi_label = labels.label_sets is not None
    classes = Classes.of(labels.classes, labels.width or int(labels.numbers.max()) + 1, is_multi_label)
    images = (
        Labelled(listing[position].path_in(source, part), labels.classes_of(int(labels.numbers[position])))
        for part, of_part in enumerate(found.parts)
        for position in of_part.tolist()
    )
    numbers, label_sets = labels.numbers.copy(), list(labels.label_sets or ())
    for place, change in corrections.changes_to(images, classes).items():
        if change is None:
            numbers[positions[place]] = UNUSED
        elif is_multi_label:
            numbers[positions[place]] = len(label_sets)
            label_sets.append(change)
        else:
            numbers[positions[place]] = change[0]
    corrections.sum_up()
    parts = [part[numbers[part] != UNUSED] for part in found.parts]
    if not all(map(len, parts)):
        raise ZooError("The corrections leave out all images of a set. Keep some of them.")
    return found._replace(labels=labels._replace(numbers=numbers, label_sets=label_sets or None), parts=parts)
