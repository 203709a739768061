"""``kept_views=auto``: whether to cache a frozen backbone's features, and for how many views."""

import math

from train.config.settings import AUTO, Settings
from train.plan.frozen_part import ModelParts, cut_after_frozen
from train.plan.inputs import TrainingSets
from train.plan.training_graph import BACKBONE
from zoo import Model, ZooError
from zoo.system.memory import GB, free_memory

# One central crop, and one augmented
_USUAL_VIEWS = 2
_MOST_BYTES_UNASKED = 2 * GB


def cached_views(
    model: Model, sets: TrainingSets, settings: Settings, has_teacher: bool, is_alone: bool
) -> int:
    """Choose the number of views, or check the one that is asked for. ``model`` has the graph to train."""
    obstacle = obstacle_to_caching(sets, settings, has_teacher)
    if settings.kept_views != AUTO:
        if settings.kept_views and obstacle:
            raise ZooError(f"kept_views does not go with {obstacle}. Leave one of them out.")
        return settings.kept_views
    views = _USUAL_VIEWS if sets.augment.is_random else 1
    is_worth_it = BACKBONE in settings.frozen_patterns and settings.epochs > views and is_alone
    if obstacle or not is_worth_it:
        return 0
    parts = cut_after_frozen(model)
    if parts and _bytes_cached(parts, sets, views) <= _MOST_BYTES_UNASKED:
        return views
    return 0


def obstacle_to_caching(sets: TrainingSets, settings: Settings, has_teacher: bool) -> str | None:
    obstacles = {
        "mixup or CutMix": sets.augment.mixes,
        "a teacher": has_teacher,
        "sizes": settings.sizes,
        "drop_path": settings.drop_path and BACKBONE in settings.frozen_patterns,
    }
    return next((name for name, is_there in obstacles.items() if is_there), None)


def parts_for_caching(model: Model, sets: TrainingSets, views: int) -> ModelParts:
    parts = cut_after_frozen(model)
    if not parts:
        raise ZooError(
            "kept_views needs a frozen start of the net that ends in one value. Add freeze=backbone."
        )
    size = _bytes_cached(parts, sets, views)
    if size > free_memory():
        raise ZooError(
            f"The features would take {size / GB:.1f} GB. Lower kept_views, or freeze more layers."
        )
    return parts


def _bytes_cached(parts: ModelParts, sets: TrainingSets, views: int) -> int:
    return 4 * math.prod(parts.learning.input_shape) * (views * len(sets.train) + len(sets.val or ()))
