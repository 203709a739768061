"""The parts of the update rule that are plain numbers, and so the same on every engine."""

from typing import NamedTuple

from train.config.settings import Recipe
from zoo.graph.node import Node

ADAM_EPSILON = 1e-8
LAMB_EPSILON = 1e-6


class Rule(NamedTuple):
    """How one parameter is updated."""

    lr_mult: float
    weight_decay: float
    is_matrix: bool


class Update(NamedTuple):
    """The numbers of one step."""

    learning_rate: float
    # Turns the gradients into those of the mean loss.
    rescale: float
    # From 1. A step that overflowed does not count.
    number: int


def rule_for(recipe: Recipe, variable: Node, rank: int) -> Rule:
    weight_decay = recipe.weight_decay * variable.multiplier("wd_mult")
    if recipe.no_bias_decay and rank == 1:
        weight_decay = 0
    return Rule(variable.multiplier("lr_mult"), weight_decay, rank > 1)


def ema_share(ema_decay: float, number: int) -> float:
    """Give how far an update moves the EMA. The decay rises from 0.18, so a short run forgets its start."""
    return 1 - min(ema_decay, (1 + number) / (10 + number))
