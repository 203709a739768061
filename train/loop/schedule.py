"""The learning rate, as a pure function of the step."""

import math

from train.config.settings import Recipe


def learning_rate(recipe: Recipe, epoch: int, step_in_epoch: int, steps_in_epoch: int) -> float:
    """Give a step's rate: a linear warm-up, then the recipe's schedule. All arguments count from 0."""
    progress = epoch + step_in_epoch / steps_in_epoch
    if progress < recipe.warmup_epochs:
        return recipe.lr * min(1, (progress + 1 / steps_in_epoch) / recipe.warmup_epochs)
    if recipe.schedule == "step":
        return recipe.lr * recipe.lr_factor ** sum(progress >= drop for drop in recipe.lr_steps)
    share = (progress - recipe.warmup_epochs) / (recipe.epochs - recipe.warmup_epochs)
    if recipe.schedule == "cosine":
        return recipe.lr * (1 + math.cos(math.pi * share)) / 2
    if recipe.schedule == "poly":
        return recipe.lr * (1 - share) ** recipe.lr_power
    return recipe.lr
