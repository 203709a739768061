"""Finds wrong labels, duplicates and outliers in labelled images, without a training run.

Only a sample's embeddings are kept. The others are judged as they stream past, so time and memory grow
linearly with the set.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from zoo.card.novelty import Floats
from zoo.data.samples.joined import Joined
from zoo.data.samples.turns import Indices, for_tuning_first
from zoo.diagnostics.audit.duplicates import find_duplicates, similar_groups
from zoo.diagnostics.audit.embeddings import embedded
from zoo.diagnostics.audit.findings import Audit
from zoo.diagnostics.audit.labels import LabelJudge
from zoo.diagnostics.audit.outliers import OutlierJudge
from zoo.errors import ZooError
from zoo.model import Model
from zoo.scoring.novelty import FEWEST_IMAGES
from zoo.system.private_paths import common_folder
from zoo.system.progress import progress

_SAMPLE, _FOR_EACH_CLASS = 10_000, 15
# The probe's memory grows with the square of the classes.
MOST_CLASSES = 2000


def check_auditable(data: Joined) -> None:
    if data.num_classes > MOST_CLASSES:
        raise ZooError(
            f"audit takes up to {MOST_CLASSES:,} classes, not {data.num_classes:,}. Audit the set in parts."
        )
    _require_enough(len(data))


def audit(data: Joined, model: Model, workers: int | None = None) -> Audit:
    groups = similar_groups(data, workers)
    findings, unreadable = list(find_duplicates(data, groups)), dict(data.left_out)
    order = for_tuning_first(data, seed=0)
    size = max(_SAMPLE, _FOR_EACH_CLASS * data.num_classes)
    with progress(f"Embedding with {model.name}", len(data), "images") as advance:

        def batches_of(samples: Indices) -> Iterator[tuple[Indices, Floats]]:
            for batch in embedded(model, data, samples, workers, unreadable):
                advance(len(batch[0]))
                yield batch

        batches = list(batches_of(order[:size]))
        _require_enough(sum(len(samples) for samples, _ in batches))
        samples, embeddings = map(np.concatenate, zip(*batches, strict=True))
        labels, outliers = LabelJudge(data, samples, embeddings, groups), OutlierJudge(embeddings)
        findings += [*labels.of_sample(), *outliers.of_sample(samples, embeddings)]
        if len(data) > size:
            for batch in batches_of(np.sort(order[size:])):
                findings += [*labels.of_others(*batch), *outliers.of_others(*batch)]
    findings.sort(key=lambda one: -one.score)
    agreement = sum(labels.agrees) / len(labels.agrees)
    return Audit(data, model.name, findings, unreadable, agreement, _root(data))


def _root(data: Joined) -> Path | None:
    folders = {Path(data.file_name(sample)).parent for sample in range(len(data))}
    existing = (next(filter(os.path.exists, (folder, *folder.parents))) for folder in folders)
    return common_folder(map(str, existing))


def _require_enough(images: int) -> None:
    if images < FEWEST_IMAGES:
        raise ZooError(
            f"audit needs {FEWEST_IMAGES} images that can be read, and there are {images}. Add more."
        )
