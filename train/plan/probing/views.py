"""Computes the features that a model's head reads, for a sample of the training images."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from train.plan import Plan
from zoo import Preprocess, ZooError
from zoo.data.augment import UNCHANGED, Augment
from zoo.data.augment.transforms import DRAWS
from zoo.data.loader.batcher import MISSING, Batcher, BatchRequest
from zoo.data.samples import Dataset
from zoo.data.samples.turns import IMAGES_TO_TUNE, for_tuning_first, in_turns
from zoo.importing.heads import without_head
from zoo.scoring.probe import Linear, Matrix, Probe, targets_of
from zoo.system.progress import progress
from zoo.tasks import TASKS

BATCH_SIZE = 16
# For the probe that the head starts from
IMAGES_TO_FIT = 4800
_HEIGHT, _WIDTH = 1, 2


class View(NamedTuple):
    """One way to show each image to the model."""

    preprocess: Preprocess
    # It may replace the preprocessing's crop with a random one.
    crop: Augment = UNCHANGED
    horizontal_flip: bool = False
    vertical_flip: bool = False


class Features(NamedTuple):
    values: Matrix
    # The places in the training set of the images that could be read
    images: NDArray[np.int64]


class Trial(NamedTuple):
    """How a probe does on one view, in cross-validation."""

    probe: Probe
    # The classes that the images have, for which the probe has a column
    labels: NDArray[np.int64]
    images: NDArray[np.int64]
    # For each image, from a probe that has not seen it
    logits: Matrix
    losses: Matrix
    # The share of the loss of guessing that the probe saves
    knowledge: float

    @property
    def loss(self) -> float:
        return self.probe.mean(self.losses)


class Views:
    """Every view has the same images in the same order, which the seed chooses."""

    def __init__(self, plan: Plan) -> None:
        self._card, self._train, self._settings = plan.model.card, plan.sets.train, plan.settings
        self._images = for_tuning_first(self._train, plan.settings.seed)
        self._backbone = plan.inference_for(without_head(plan.model), BATCH_SIZE)
        # The batches of each view that have been computed
        self.known: dict[View, list[Features]] = dict(plan.known_features)
        self._trials: dict[View, Trial] = {}
        # That of the fastest batch, since the first includes setting up
        self.seconds_per_image = math.inf

    def in_turns(self, dataset: Dataset) -> "Views":
        """Show the same network any set, starting with all its classes and not only those to tune on."""
        images = in_turns(dataset, self._settings.seed)
        if dataset is self._train and np.array_equal(images, self._images):
            return self
        views = copy.copy(self)
        views._train, views._images, views.known, views._trials = dataset, images, {}, {}
        return views

    def with_features(self, view: View, pick: Callable[[Matrix], Matrix]) -> "Views":
        """Give a copy that holds only the columns that ``pick`` takes from one view's features."""
        self.of(view)
        views = copy.copy(self)
        views.known = {view: [Features(pick(one.values), one.images) for one in self.known[view]]}
        views._trials = {}
        return views

    def of(self, view: View, most: int = IMAGES_TO_TUNE) -> Features:
        """Give the features of about ``most`` images."""
        count = math.ceil(min(most, len(self._images)) / BATCH_SIZE)
        known = self.known.setdefault(view, [])
        if len(known) < count:
            batcher = Batcher(self._train, self._card.input_shape, view.crop, view.preprocess, "omit")
            with progress(f"Embedding with {self._card.name}", count - len(known), "batches") as advance:
                while len(known) < count:
                    known.append(self._batch(batcher, view, number=len(known)))
                    advance(1)
        batches = [one for one in known[:count] if len(one.images)]
        if not batches:
            raise ZooError(f"The images of {self._train.title} cannot be read. Try `python -m zoo inspect`.")
        return Features(*map(np.concatenate, zip(*batches, strict=True)))

    def probe_for(self, features: Features) -> Probe:
        """Set a probe up for these images. If the run balances the classes, so does the probe."""
        labels = self._train.labels[features.images]
        targets = targets_of(labels, len(self._card.classes))
        importance = np.ones(len(labels))
        if self._settings.balanced and labels.ndim == 1:
            importance /= np.bincount(labels)[labels]
        groups = None if self._train.groups is None else self._train.groups[features.images]
        task = TASKS[self._card.task]
        return Probe(task, targets, importance / importance.mean(), groups=groups)

    def trial(self, view: View) -> Trial:
        if view not in self._trials:
            self._trials[view] = self.trial_from(None, view)
        return self._trials[view]

    def trial_from(self, head: Linear | None, view: View) -> Trial:
        """Cross-validate a probe that corrects a head, or that starts from nothing."""
        features = self.of(view)
        probe = self.probe_for(features)
        labels = np.flatnonzero(probe.targets.any(axis=0))
        if head:
            head = Linear(head.weight[labels], head.bias[labels])
        probe, logits = replace(probe, targets=probe.targets[:, labels], head=head).tuned(features.values)
        losses = probe.losses(logits)
        return Trial(probe, labels, features.images, logits, losses, probe.knowledge(losses))

    def score(self, trial: Trial) -> str:
        """Give the task's main score of a trial, with its name."""
        task = trial.probe.task
        logits = np.full((len(trial.images), len(self._card.classes)), trial.logits.min(), np.float32)
        logits[:, trial.labels] = trial.logits
        metrics = task.new_metrics(self._card)
        metrics.add(trial.images, logits, self._train.labels[trial.images])
        return f"{task.titles[task.best_by]} {getattr(metrics.evaluation({}), task.best_by):.1%}"

    def _batch(self, batcher: Batcher, view: View, number: int) -> Features:
        began = time.perf_counter()
        indices = self._images[number * BATCH_SIZE :][:BATCH_SIZE].copy()
        draws = np.random.default_rng([self._settings.seed, number]).random((len(indices), DRAWS))
        request = BatchRequest(indices, draws, indices)
        rows = batcher.from_memory(request)
        if rows is None:
            rows = batcher.empty_rows(request)
            batcher.fill(rows, part=(0, 1))
        images = rows.images
        if view.horizontal_flip:
            images = np.flip(images, _WIDTH)
        if view.vertical_flip:
            images = np.flip(images, _HEIGHT)
        is_read = rows.indices != MISSING
        images[~is_read] = 0
        values = self._backbone.queue(np.ascontiguousarray(images))()
        self.seconds_per_image = min(self.seconds_per_image, (time.perf_counter() - began) / len(indices))
        return Features(values[is_read], rows.indices[is_read])
