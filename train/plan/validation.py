"""Settles what a run does with its validation: the figure that chooses ``best``, and calibration."""

import logging
from dataclasses import replace

from train.config.settings import Settings
from train.objective import Objective
from train.reporting.hooks import Hooks
from zoo import Model, ZooError
from zoo.graph import Graph
from zoo.model.calibration import scaling_weights

log = logging.getLogger(__name__)


def with_validation_settings(
    settings: Settings, to_train: Model, objective: Objective, hooks: Hooks, has_validation: bool
) -> Settings:
    """Give ``best_by`` the name of a figure, and leave ``calibrate`` on only where it applies."""
    for key in ("patience", "best_by"):
        if getattr(settings, key) and not has_validation:
            raise ZooError(f"{key} needs validation data to judge by. Give some, or leave {key} out.")
    calibrates = settings.calibrate and has_validation and _can_calibrate(to_train, objective)
    return replace(settings, best_by=_figure_named(settings.best_by, objective, hooks), calibrate=calibrates)


def _figure_named(name: str | None, objective: Objective, hooks: Hooks) -> str:
    task = objective.task
    choices = list(dict.fromkeys([*task.titles, *task.further_titles, "loss", *hooks.metrics]))
    if name is None:
        return task.best_by
    if name in choices:
        return name
    for key, title in task.titles.items():
        if name == title:  # As the log has it
            return key
    raise ZooError(f"best_by cannot be {name!r}. Choose from: {', '.join(choices)}.")


def _can_calibrate(to_train: Model, objective: Objective) -> bool:
    if objective.own_loss:  # Its logits may mean anything.
        return False
    names = scaling_weights(to_train.symbol, to_train.card)
    learning = {node.name for node in Graph(to_train.symbol).trainable()}
    if names and names <= learning:
        return True
    log.info("The probabilities are not calibrated, since the head is frozen or cannot take a temperature.")
    return False
