"""Lowers the recipe's learning rate where the probe finds hardly any signal.

LAMB's steps have a fixed size, however weak the gradient. With noisy labels they are then mostly noise, and
without BatchNorm's batch statistics to hold it, the network collapses to one answer.
"""

import logging
from dataclasses import replace

from train.plan import Plan
from train.plan.probing.augmentation import LEAST_KNOWLEDGE
from train.plan.probing.views import View, Views
from train.plan.training_graph import BACKBONE

log = logging.getLogger(__name__)

_SHARE = 0.5


def needs_lower_lr(plan: Plan, views: Views) -> bool:
    """Say whether the probe does so poorly that a new run should lower its learning rate."""
    return _may_lower(plan) and views.trial(View(plan.model.preprocess)).knowledge < LEAST_KNOWLEDGE


def had_lower_lr(plan: Plan) -> bool:
    """Say whether the run that is resumed has lowered its learning rate."""
    assert plan.stopped
    return _may_lower(plan) and plan.stopped.progress["identity"]["lr"] == plan.settings.lr * _SHARE


def with_lower_lr(plan: Plan) -> Plan:
    assert isinstance(plan.settings.head_lr, float)
    lr, head_lr = plan.settings.lr * _SHARE, plan.settings.head_lr * _SHARE
    log.info(f"probe   lr={lr:g}: the probe knows little, so the labels may be too noisy for larger steps")
    settings = replace(plan.settings, lr=lr, head_lr=head_lr)
    return replace(plan, settings=settings, config=plan.config | {"lr": lr, "head_lr": head_lr})


def _may_lower(plan: Plan) -> bool:
    settings = plan.settings
    return plan.has_recipes_lr and bool(settings.freeze_bn) and BACKBONE not in settings.frozen_patterns
