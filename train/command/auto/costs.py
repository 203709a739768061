"""The ways to train a probed model: how long each takes, and what loss it may reach."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from train.config.settings import AUTO, Settings
from train.plan import Plan
from train.plan.cached_views import obstacle_to_caching
from train.plan.probing.views import IMAGES_TO_FIT
from train.plan.training_graph import BACKBONE
from zoo.data.samples.turns import IMAGES_TO_TUNE
from zoo.scoring.novelty import MOST_IMAGES
from zoo.system.text import counted

# The time to train on an image, over that to predict it
_TRAINING_COST = 3.5
_SECONDS_TO_SET_UP = 10
_FEWEST_EPOCHS = 4


class Way(NamedTuple):
    title: str
    settings: dict[str, Any]
    seconds: float
    # The share of the probe's loss that is expected to remain
    remaining_loss: float
    # The share of the recipe's epochs for which the backbone trains
    thoroughness: float = 0


def ways_to_train(plan: Plan, given: Settings, seconds_per_image: float, knowledge: float) -> Iterator[Way]:
    """List the ways that agree with the user's settings, from the most thorough.

    ``knowledge`` is the share of the loss of guessing that the probe saves.
    """
    images, validated = len(plan.sets.train), len(plan.sets.val or ())
    still_to_probe = max(0, min(images, IMAGES_TO_FIT) - IMAGES_TO_TUNE)

    def seconds_for(passes: float, validations: int) -> float:
        predicted = still_to_probe + passes * images + validations * validated
        return _SECONDS_TO_SET_UP + predicted * seconds_per_image

    epochs = plan.settings.epochs
    seconds_for_novelty = min(images, MOST_IMAGES) * seconds_per_image
    if BACKBONE not in given.frozen_patterns:
        # The less that the features show of the classes, the more there is to gain from changing them.
        gain = max(0.1, 0.7 - 1.3 * knowledge)
        fewest = max(_FEWEST_EPOCHS, len(given.sizes)) if given.epochs == AUTO else epochs
        for divisor in (1, 1.5, 2.5):
            count = round(epochs / divisor)
            if count >= fewest:
                seconds = seconds_for(count * _TRAINING_COST, count) + seconds_for_novelty
                title = f"for {counted(count, 'epoch')}"
                yield Way(title, {"epochs": count}, seconds, 1 - gain / divisor, thoroughness=1 / divisor)
    if given.freeze != AUTO and BACKBONE not in given.frozen_patterns:
        return
    if not _may_cache(plan, given):
        yield Way("only the head", {"freeze": BACKBONE}, seconds_for(epochs, epochs), 1)
        return
    views = 1 if given.kept_views == AUTO else given.kept_views  # More do not improve on the probe.
    yield Way("only the head", {"freeze": BACKBONE, "kept_views": views}, seconds_for(views, 1), 1)


def _may_cache(plan: Plan, given: Settings) -> bool:
    has_teacher = bool(plan.objective.distillation)
    obstacle = obstacle_to_caching(plan.sets, replace(given, freeze=BACKBONE), has_teacher)
    return given.kept_views != 0 and not obstacle
