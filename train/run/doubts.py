"""Warns of what can be trained, but probably is not what the user wants."""

import logging

import numpy as np

from train.config.settings import OPTIMIZERS, Settings
from zoo import Model
from zoo.data.sources import Source
from zoo.graph import Graph

log = logging.getLogger(__name__)

# The names that exporters give to the weights into which they have folded a BatchNorm
_SIGNS_OF_FOLDING = ("onnx::Conv", "_fused_bn", ".weight_bias")


def warn_of_doubts(
    model: Model, data: Source, settings: Settings, is_trained: bool, from_python: bool
) -> None:
    data.warn_of_doubts()
    doubts = [
        _about_classes(model, data),
        _about_schedule(settings),
        is_trained and _about_recipe(model, settings, from_python),
        is_trained and _about_folding(model),
    ]
    for doubt in filter(None, doubts):
        log.warning(doubt)


def _about_classes(model: Model, data: Source) -> str | None:
    if len(model.classes) > 1 and np.ptp(data.labels):
        return None
    return (
        "All training images are of one class, so there is nothing to tell apart, and any accuracy is empty. "
        "Add images of another class."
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
