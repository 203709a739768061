"""A trained model that answers for each of the student's crops."""

import hashlib
import json
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo import Model
from zoo.data import Batch, Loader
from zoo.data.augment.transforms import central_crop
from zoo.data.decode.pictures import RawPicture
from zoo.data.samples import Dataset
from zoo.graph.digest import graph_digest
from zoo.model import forward_of, stored
from zoo.scoring.prediction import require_finite

_IMAGES_AT_ONCE = 128
# Stands for the minus infinity with which a model rules a class out.
_LOWEST_LOGIT = -1e4


@dataclass(frozen=True)
class Distillation:
    teacher: Model
    # For each of the student's classes, the teacher's output, or None if it does not know the class
    columns: tuple[int | None, ...]
    # The share of the loss that comes from the teacher
    weight: float
    temperature: float

    def identity(self) -> str:
        """Name the teacher by all that decides its answers."""
        symbol, weights, card = stored(self.teacher)
        facts = [card.input_shape, card.to_json()["preprocess"], self.columns]
        digest = hashlib.sha256(json.dumps(facts).encode())
        for name in sorted(weights):
            digest.update(weights[name].tobytes())
        return f"{card.name} {digest.hexdigest()[:12]}, whose graph is {graph_digest(symbol)}"


class Teacher:
    """It runs on one device, and leaves the model that it was made from as it is."""

    def __init__(self, distillation: Distillation, device: str) -> None:
        self._model = Model(*stored(distillation.teacher)).to(device)
        # The loss ignores what stands in the place of a class that the teacher does not know.
        known = next(column for column in distillation.columns if column is not None)
        self._columns = [known if column is None else column for column in distillation.columns]
        self._forward = forward_of(self._model)
        self._whole_crop = replace(self._model.preprocess, resize="stretch", crop_fraction=1)

    def logits(self, images: NDArray[Any]) -> NDArray[np.float32]:
        """Give the logits of the student's classes, in the student's order."""
        parts = [np.zeros((0, len(self._columns)), np.float32)]
        for start in range(0, len(images), _IMAGES_AT_ONCE):
            logits = self._forward(self._as_input(images[start : start + _IMAGES_AT_ONCE]))
            require_finite(logits, self._model.card)
            parts.append(np.maximum(logits[:, self._columns], _LOWEST_LOGIT))
        return np.concatenate(parts)

    def _as_input(self, images: NDArray[Any]) -> NDArray[np.float32]:
        if images.dtype != np.uint8:
            return images
        channels, height, width = shape = self._model.input_shape
        if images.shape[1:] != (height, width, channels):
            images = np.stack([central_crop(RawPicture(image), shape, self._whole_crop) for image in images])
        return self._model.preprocess.normalize(images)


class DistillationLoader(Loader):
    """Each row of its labels holds the data's own label, and then the teacher's logits."""

    def __init__(self, dataset: Dataset, *, teacher: Teacher, **options: Any) -> None:
        super().__init__(dataset, **options)
        self._teacher = teacher

    def epoch(self, epoch: int, skip: int = 0) -> Generator[Batch, None, None]:
        with closing(super().epoch(epoch, skip)) as batches:
            for images, labels in batches:
                answers = self._teacher.logits(images)
                yield Batch(images, np.column_stack([labels.astype(np.float32), answers]))
