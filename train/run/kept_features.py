"""Runs a frozen backbone once on a few fixed views of each image, and trains the rest on its features."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from train.config.settings import AUTO, Settings
from train.engines import Engine, Evaluator
from train.loop.epochs import ChangingLoader
from train.run.data import Data, training_loader
from train.run.finetuning import BACKBONE
from train.run.folder import earlier_decision
from train.run.frozen_part import Parts, cut_after_frozen
from zoo import Model, ZooError
from zoo.cluster.team import Team
from zoo.data import Batch, Loader
from zoo.data.augment import UNCHANGED
from zoo.data.samples.arrays import ArrayDataset
from zoo.data.samples.labels import Labels
from zoo.graph import Arrays
from zoo.model import forward_of
from zoo.system.memory import GB, free_memory
from zoo.system.progress import progress

# One central crop, and one augmented
_USUAL_VIEWS = 2
_MOST_BYTES_UNASKED = 2 * GB
# Features are computed in batches of this size, so that each run gets the same bits.
_BATCH_SIZE = 16


def with_kept_views(model: Model, data: Data, settings: Settings, has_teacher: bool, team: Team) -> Settings:
    """Replace auto by a number. A resumed run keeps what it had."""
    views = settings.kept_views
    if views == AUTO:
        views = team.from_chief(earlier_decision(settings, "kept_views", 0) if team.is_chief else None)
    if views is None:
        views = _USUAL_VIEWS if data.augment.is_random else 1
        is_worth_it = BACKBONE in settings.frozen_patterns and settings.epochs > views and team.size == 1
        parts = is_worth_it and not _obstacle(data, settings, has_teacher) and cut_after_frozen(model)
        views = views if parts and _bytes_kept(parts, data, views) <= _MOST_BYTES_UNASKED else 0
    elif views and (obstacle := _obstacle(data, settings, has_teacher)):
        raise ZooError(f"kept_views does not go with {obstacle}. Leave one of them out.")
    return replace(settings, kept_views=views)


class KeptFeatures:
    def __init__(self, model: Model, data: Data, settings: Settings, team: Team) -> None:
        parts = cut_after_frozen(model)
        if not parts:
            raise ZooError(
                "kept_views needs a frozen start of the net that ends in one value. Add freeze=backbone."
            )
        size = _bytes_kept(parts, data, settings.kept_views)
        if size > free_memory():
            raise ZooError(
                f"The features would take {size / GB:.1f} GB. Lower kept_views, or freeze more layers."
            )
        self._frozen, self.learning = parts
        self._forward = forward_of(
            self._frozen.to(f"gpu:{settings.gpu_ids[0]}" if settings.gpu_ids else "cpu")
        )
        self._data, self._settings, self._team = data, settings, team
        self._views: list[Loader] = []
        self._of_validation: dict[int, NDArray[np.float32]] = {}
        self.unreadable: dict[str, str] = {}

    def compute(self, is_stopped: Callable[[], bool]) -> None:
        """Run the frozen part on each view of the training set. The first is not augmented."""
        source, count = self._data.train, self._settings.kept_views
        with progress("Computing features", count * len(source), "images") as advance:
            for view in range(count):
                features, labels = np.empty((len(source), *self.learning.input_shape), np.float32), []
                with closing(self._images_of(view)) as loader, closing(loader.epoch(view)) as batches:
                    for start, batch in zip(range(0, len(source), _BATCH_SIZE), batches, strict=True):
                        if is_stopped():
                            return
                        features[start : start + _BATCH_SIZE] = self._features(batch.images)
                        labels.append(batch.labels.astype(source.labels.dtype))
                        self._team.note_progress()
                        advance(len(batch.labels))
                self.unreadable |= loader.skipped
                kept = Data(ArrayDataset(features, Labels(np.concatenate(labels), None)), None, UNCHANGED)
                self._views.append(training_loader(self.learning, kept, self._settings, self._team))

    def training_data(self, usual: Loader) -> ChangingLoader:
        """Have the epochs take the views in turn, and end on the first."""
        last = self._settings.epochs - 1
        return ChangingLoader(
            usual, lambda epoch: self._views[(last - epoch) % len(self._views)], self.unreadable
        )

    def whole(self, engine: Engine) -> Engine:
        """Make an engine that trains the learning part stand for one that has the whole model."""
        return _WholeEngine(engine, dict(self._frozen.params), self._validation_features)

    def _images_of(self, view: int) -> Loader:
        return Loader(
            self._data.train,
            _BATCH_SIZE,
            shape=self._frozen.input_shape,
            preprocess=self._frozen.preprocess,
            augment=self._data.augment if view else None,
            bad_records="replace",
            max_bad_share=self._settings.max_bad_share,
            num_classes=len(self.learning.classes),
            seed=self._settings.seed,
            workers=self._settings.workers,
        )

    def _features(self, images: NDArray[Any]) -> NDArray[np.float32]:
        return self._forward(
            images if self._data.train.preprocessed else self._frozen.preprocess.normalize(images)
        )

    def _validation_features(self, images: NDArray[Any]) -> NDArray[np.float32]:
        key = xxhash.xxh3_128_intdigest(np.ascontiguousarray(images).data)
        if key not in self._of_validation:
            starts = range(0, len(images), _BATCH_SIZE)
            self._of_validation[key] = np.concatenate(
                [self._features(images[at : at + _BATCH_SIZE]) for at in starts]
            )
        return self._of_validation[key]


class _WholeEngine:
    def __init__(
        self, engine: Engine, frozen: Arrays, features_of: Callable[[NDArray[Any]], NDArray[Any]]
    ) -> None:
        self._engine, self._frozen, self._features_of = engine, frozen, features_of

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def weights(self) -> Arrays:
        return self._frozen | self._engine.weights()

    def evaluator(self, weights: Arrays) -> Evaluator:
        evaluate = self._engine.evaluator({name: weights[name] for name in self._engine.weights()})
        return lambda batch: evaluate(Batch(self._features_of(batch.images), batch.labels))


def _obstacle(data: Data, settings: Settings, has_teacher: bool) -> str | None:
    obstacles = {"mixup or CutMix": data.augment.mixes, "a teacher": has_teacher, "sizes": settings.sizes}
    return next((name for name, is_there in obstacles.items() if is_there), None)


def _bytes_kept(parts: Parts, data: Data, views: int) -> int:
    return 4 * math.prod(parts.learning.input_shape) * (views * len(data.train) + len(data.val or ()))
