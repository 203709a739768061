"""Finds the input at which a source can train on given data."""

from contextlib import suppress
from typing import Any

from zoo.card import ImageShape
from zoo.errors import ZooError
from zoo.importing import import_model
from zoo.importing.spec import ModelName, Spec
from zoo.model import Model
from zoo.pretrained import libraries
from zoo.system.progress import quietly


def input_shape_for(shape: ImageShape, spec: Spec, options: dict[str, Any]) -> ImageShape | None:
    """Choose the data's shape if the source allows it, or else the data's size. None leaves it its own.

    An importer builds the graph for one size, so only importing shows whether another size works.
    """
    match spec:  # These two build a model for any size.
        case ModelName(library=libraries.TIMM):
            return shape
        case ModelName(library=libraries.TORCHVISION):
            return 3, shape[1], shape[2]

    def attempt(input_shape: ImageShape | None) -> Model | None:
        with suppress(ZooError), quietly():
            return import_model(spec, **{**options, "input_shape": input_shape, "classes": None})
        return None

    own = attempt(None)
    if own is None:
        return shape if attempt(shape) else None
    for candidate in dict.fromkeys([shape, (own.input_shape[0], shape[1], shape[2])]):
        trial = own if candidate == own.input_shape else attempt(candidate)
        if trial and trial.classes == own.classes:
            return candidate
    return None
