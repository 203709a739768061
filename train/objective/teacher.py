"""A trained model that answers for each of the student's crops."""

import hashlib
import json
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo import Model, ZooError
from zoo.card import Card
from zoo.card.class_names import are_just_numbers, listed, positions
from zoo.data import Batch, Loader
from zoo.data.augment.transforms import central_crop
from zoo.data.decode.pictures import RawPicture
from zoo.data.samples import Dataset
from zoo.model import forward_of, require_usable, stored
from zoo.scoring.prediction import require_finite

_IMAGES_AT_ONCE = 128
# Stands for the minus infinity with which a model rules a class out.
_LOWEST_LOGIT = -1e4


class Teacher:
    """It runs on one device, and leaves the model that it was made from as it is."""

    def __init__(self, model: Model, student: Card, data: Dataset, device: str) -> None:
        require_usable(model)
        _check_fit(model.card, student, data)
        self._model = Model(*stored(model)).to(device)
        self._columns = _columns_for(student, model.card)
        self._forward = forward_of(self._model)
        self._whole_crop = replace(model.preprocess, resize="stretch", crop_fraction=1)

    def logits(self, images: NDArray[Any]) -> NDArray[np.float32]:
        """Give the logits of the student's classes, in the student's order."""
        parts = [np.zeros((0, len(self._columns)), np.float32)]
        for start in range(0, len(images), _IMAGES_AT_ONCE):
            logits = self._forward(self._as_input(images[start : start + _IMAGES_AT_ONCE]))
            require_finite(logits, self._model.card)
            parts.append(np.maximum(logits[:, self._columns], _LOWEST_LOGIT))
        return np.concatenate(parts)

    def identity(self) -> str:
        """Name it by all that decides its answers."""
        _, arrays, card = stored(self._model)
        facts = [card.input_shape, card.to_json()["preprocess"], self._columns]
        digest = hashlib.sha256(json.dumps(facts).encode())
        for name in sorted(arrays):
            digest.update(arrays[name].tobytes())
        return f"{card.name} {digest.hexdigest()[:12]}"

    def _as_input(self, images: NDArray[Any]) -> NDArray[np.float32]:
        if images.dtype != np.uint8:
            return images
        channels, height, width = shape = self._model.input_shape
        if images.shape[1:] != (height, width, channels):
            images = np.stack([central_crop(RawPicture(image), shape, self._whole_crop) for image in images])
        return self._model.preprocess.normalize(images)


class TaughtLoader(Loader):
    """Each row of its labels holds the data's own label, and then the teacher's logits."""

    def __init__(self, source: Dataset, *, teacher: Teacher, **options: Any) -> None:
        super().__init__(source, **options)
        self._teacher = teacher

    def epoch(self, epoch: int, skip: int = 0) -> Generator[Batch, None, None]:
        with closing(super().epoch(epoch, skip)) as batches:
            for images, labels in batches:
                yield Batch(
                    images, np.column_stack([labels.astype(np.float32), self._teacher.logits(images)])
                )


def _check_fit(teacher: Card, student: Card, data: Dataset) -> None:
    if not teacher.classes:
        raise ZooError(f"The teacher {teacher.name} does not end in logits. Give it a head, and train that.")
    if teacher.thresholds and not data.is_multi_label:
        raise ZooError(
            f"The teacher {teacher.name} is multi-label, and the data is not. Choose another teacher."
        )
    if data.is_multi_label and not teacher.thresholds:
        raise ZooError(
            f"The data is multi-label, and the teacher {teacher.name} is not. Train it on this data first, "
            "or if each of its outputs is a yes or no, give it thresholds: model.thresholds = 0.5."
        )
    if data.preprocessed and _input_of(teacher) != _input_of(student):
        raise ZooError(
            f"Float images are preprocessed for the student, and the teacher {teacher.name} takes another "
            "size or scale. Pass uint8 pixels."
        )


def _input_of(card: Card) -> tuple[object, ...]:
    return card.input_shape, card.preprocess.mean, card.preprocess.std, card.preprocess.channel_order


def _columns_for(student: Card, teacher: Card) -> list[int]:
    """Find each of the student's classes among the teacher's: by name, where both have names."""
    remedy = "Fine-tune the teacher on this data first, or name the classes alike."
    if are_just_numbers(student.classes) or are_just_numbers(teacher.classes):
        if len(student.classes) != len(teacher.classes):
            raise ZooError(
                f"The teacher {teacher.name} has {len(teacher.classes):,} classes, and the student "
                f"{len(student.classes):,}. {remedy}"
            )
        return list(range(len(student.classes)))
    places = positions(student.classes, teacher.classes)
    unknown = [name for name, place in zip(student.classes, places, strict=True) if place is None]
    if unknown:
        raise ZooError(
            f"The teacher {teacher.name} does not know {listed(unknown)}. Its classes are "
            f"{listed(teacher.classes)}. {remedy}"
        )
    return [place or 0 for place in places]
