"""Warns of what can be trained, but probably is not what the user wants."""

import logging

import numpy as np

from train.config.settings import OPTIMIZERS, Settings
from train.run.data import Data
from train.run.identity import UNSEEDED, function_fact
from zoo import Model
from zoo.data import Augment
from zoo.data.samples import Dataset
from zoo.graph import Graph

log = logging.getLogger(__name__)

# The names that exporters give to the weights into which they have folded a BatchNorm
_SIGNS_OF_FOLDING = ("onnx::Conv", "_fused_bn", ".weight_bias")


def warn_of_doubts(model: Model, data: Data, settings: Settings, is_trained: bool, from_python: bool) -> None:
    data.train.warn_of_doubts()
    doubts = [
        _about_classes(model, data.train),
        _about_outputs(model, data.train),
        _about_function(model, data.augment),
        _about_schedule(settings),
        is_trained and _about_recipe(model, settings, from_python),
        is_trained and _about_folding(model),
    ]
    for doubt in filter(None, doubts):
        log.warning(doubt)


def _about_classes(model: Model, data: Dataset) -> str | None:
    if (data.is_multi_label or len(model.classes) > 1) and np.ptp(data.labels, axis=0).any():
        return None
    return (
        "All training images are of one class, so there is nothing to tell apart, and any accuracy is empty. "
        "Add images of another class."
    )


def _about_outputs(model: Model, data: Dataset) -> str | None:
    if not data.classes or len(data.classes) == len(model.classes):
        return None
    return (
        f"{data.title} names {len(data.classes):,} classes, and {model.name} has {len(model.classes):,} "
        f"outputs, which keep their old names. Build it with num_classes={len(data.classes)}."
    )


def _about_function(model: Model, augment: Augment) -> str | None:
    if function_fact(augment, model.input_shape) != UNSEEDED:
        return None
    return (
        "Augment's function gave two results for one image and generator, so this run cannot be repeated or "
        "resumed exactly. Draw all its random numbers from the generator."
    )


def _about_schedule(settings: Settings) -> str | None:
    if settings.warmup_epochs > settings.epochs:
        return (
            f"warmup_epochs={settings.warmup_epochs:g} is longer than the run, so the rate never reaches lr. "
            f"Lower it below epochs={settings.epochs}."
        )
    return None


def _about_recipe(model: Model, settings: Settings, from_python: bool) -> str | None:
    """Question plain SGD for trained weights, with which a new head learns as slowly as the rest."""
    if OPTIMIZERS[settings.optimizer].is_adaptive or settings.head_lr is not None or settings.frozen_patterns:
        return None
    other = 'recipe="finetune"' if from_python else "recipe=finetune"
    return (
        f"{model.name} has trained weights, and {settings.optimizer} at lr {settings.lr:g} moves all layers "
        f"alike. {other} often reaches a far higher accuracy on new classes."
    )


def _about_folding(model: Model) -> str | None:
    operators = [node.op for node in Graph(model.symbol).operators]
    if model.card.origin.get("format") != "onnx" or "Convolution" not in operators:
        return None
    has_signs = any(sign in name for name in model.symbol.list_inputs() for sign in _SIGNS_OF_FOLDING)
    if any(op.endswith("Norm") for op in operators) and not has_signs:
        return None
    return (
        f"If {model.name} had BatchNorm, its ONNX exporter has folded that away, and training may diverge. "
        "Use freeze=backbone or a lower lr, or export it again: in PyTorch with optimize=False, or with "
        "dynamo=False and do_constant_folding=False."
    )
