"""The parts of the update rule that are plain numbers, and so the same on every engine."""

from typing import NamedTuple

from train.config.settings import Recipe, Settings
from zoo.graph.node import Node

ADAM_EPSILON = 1e-8
LAMB_EPSILON = 1e-6


class Rule(NamedTuple):
    """How one parameter is updated."""

    lr_mult: float
    decay: float
    is_matrix: bool


class Update(NamedTuple):
    """The numbers of one step."""

    rate: float
    # Turns the gradients into those of the mean loss.
    rescale: float
    # From 1. A step that overflowed does not count.
    number: int


def rule_for(recipe: Recipe, variable: Node, rank: int) -> Rule:
    is_exempt = recipe.no_bias_decay and rank == 1
    decay = 0 if is_exempt else recipe.weight_decay * variable.multiplier("wd_mult")
    return Rule(variable.multiplier("lr_mult"), decay, rank > 1)


def needs_norms(settings: Settings) -> bool:
    """Say whether the gradients must be measured before the update."""
    return settings.precision == "float16" or bool(settings.clip_norm) or settings.optimizer == "lars"


def average_share(decay: float, count: int) -> float:
    """Give how far the average moves. Its decay rises from 0.18, so that a short run forgets its start."""
    return 1 - min(decay, (1 + count) / (10 + count))
