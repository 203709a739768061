"""The settings that ``recipe=finetune`` leaves to the model's weights and to the size of the training set."""

import logging
import math
from dataclasses import replace
from typing import Any

from train.config.settings import AUTO, Settings
from train.plan.training_graph import BACKBONE
from zoo import Model
from zoo.data.samples import Dataset
from zoo.formats.tensorflow_models import TEACHABLE_MACHINE_KEY
from zoo.graph.linear_head import LinearHead
from zoo.model import stored
from zoo.model.migration import has_moved_statistics

log = logging.getLogger(__name__)

# A smaller set than this cannot improve the first layers, or estimate BatchNorm's statistics as well.
_LARGE_SET = 5000
_FROZEN_SHARE = 0.5
# head_lr over lr
_FOR_PROBED_HEAD, _FOR_NEW_HEAD = 5, 15
# A step changes this net's features twice as much as those of timm's, and lr would undo what it has learnt.
_LR_SHARE_FOR_TEACHABLE_MACHINE = 0.25
_SMOOTHING = 0.1
# L-BFGS keeps some 200 bytes for each.
_MOST_WEIGHTS_TO_PROBE = 4_000_000
_STEPS = 200
_FEWEST_EPOCHS, _MOST_EPOCHS = 10, 30
# Classes are unequal if the largest has this many times the images of the smallest.
_UNEQUAL = 2


def with_what_learns(settings: Settings, model: Model, train: Dataset, earlier: dict[str, Any]) -> Settings:
    """Decide ``probe``, ``freeze`` and ``freeze_bn``. ``earlier`` has what a resumed run decided."""
    if earlier:
        may_probe, freeze = earlier.get("probe", False), earlier.get("freeze")
    else:
        may_probe = _has_learnt(model)
        freeze = _FROZEN_SHARE if may_probe and len(train) < _LARGE_SET else None
    settings = replace(settings, probe=settings.probe and may_probe)
    if settings.freeze == AUTO:
        settings.freeze = freeze
    if settings.freeze_bn == AUTO:  # With the first layers learning too, fixed statistics are unstable.
        settings.freeze_bn = any(isinstance(one, float) for one in settings.frozen_patterns)
    return settings


def with_head_settings(settings: Settings, model: Model, has_own_loss: bool) -> Settings:
    """Decide the learning rates and ``label_smoothing``. A head that trains alone stays near its probe."""
    settings = replace(settings)
    trains_alone = BACKBONE in settings.frozen_patterns
    if settings.head_lr == AUTO:
        if not trains_alone:
            settings.lr = _backbone_lr(settings, model)
        factor = _FOR_NEW_HEAD
        if settings.probe and head_to_probe(model):
            factor = 1 if trains_alone else _FOR_PROBED_HEAD
        settings.head_lr = float(f"{settings.lr * factor:g}")
    if settings.label_smoothing == AUTO:
        settings.label_smoothing = 0.0 if trains_alone or has_own_loss else _SMOOTHING
    return settings


def has_recipes_lr(settings: Settings) -> bool:
    """Say whether the fine-tuning recipe sets the learning rates. A user's ``lr`` clears lr_batch_size."""
    return settings.probe and settings.head_lr == AUTO and settings.lr_batch_size is not None


def _backbone_lr(settings: Settings, model: Model) -> float:
    """Give ``lr``, lowered for Teachable Machine's network unless the user has set it."""
    if not (has_recipes_lr(settings) and model.card.origin.get(TEACHABLE_MACHINE_KEY)):
        return settings.lr
    lowered = settings.lr * _LR_SHARE_FOR_TEACHABLE_MACHINE
    log.info(f"Teachable Machine's network needs a lower learning rate, so lr is {lowered:g}.")
    return lowered


def head_to_probe(model: Model) -> LinearHead | None:
    head = LinearHead.of(model.symbol, model.card)
    if head and stored(model).arrays[head.weight].size <= _MOST_WEIGHTS_TO_PROBE:
        return head
    return None


def with_length_and_balance(settings: Settings, train: Dataset, earlier: dict[str, Any]) -> Settings:
    """Decide ``epochs`` and ``balanced``, once the batch size is known."""
    settings = replace(settings)
    if settings.epochs == AUTO:
        settings.epochs = earlier.get("epochs") or _epochs_for(train, settings)
    if settings.balanced == AUTO:
        settings.balanced = earlier["balanced"] if earlier else _needs_balance(train, settings)
    return settings


def _has_learnt(model: Model) -> bool:
    """Say whether the weights are trained. The model card says so of any PyTorch module, even a new one."""
    if model.symbol.list_auxiliary_states() and not has_moved_statistics(model.symbol, stored(model).arrays):
        return False
    return bool(model.card.trained)


def _epochs_for(train: Dataset, settings: Settings) -> int:
    """Give a small set more epochs, so that it gets enough steps."""
    epochs = math.ceil(_STEPS / math.ceil(len(train) / settings.batch_size))
    return max(min(epochs, _MOST_EPOCHS), _FEWEST_EPOCHS, len(settings.sizes))


def _needs_balance(train: Dataset, settings: Settings) -> bool:
    """Say whether to draw all classes equally often. Class weights are the user's own way to balance."""
    if train.is_multi_label or settings.class_weights is not None:
        return False
    sizes = train.class_sizes(train.num_classes)
    largest, smallest = sizes.max(), sizes[sizes > 0].min()
    if largest < _UNEQUAL * smallest:
        return False
    log.info(
        f"The classes have {smallest:,} to {largest:,} images, so balanced=auto draws all equally often."
    )
    return True
