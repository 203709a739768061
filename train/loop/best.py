"""Which validation is the best, so that the noise of a small set does not decide.

Training tends to improve a model, and the highest of many noisy scores is mostly luck. So a later checkpoint
takes the place of the best one unless its score or its loss is clearly worse than the record.
"""

import math

from train.reporting.observers import Best, Validation
from zoo.tasks.figures import Z_FOR_95_PERCENT

# A small set may happen to show no confident mistake, and its loss then seems to hardly vary.
# So the summed loss may always rise by this much.
_LOSS_OF_TWO_MISTAKES = 5


def next_best(earlier: Best | None, validation: Validation, by: str, step: int) -> Best | None:
    """Give the run's new best if this validation is one. ``by`` names the figure that chooses."""
    figures, intervals = validation.figures, validation.intervals
    score, loss = _merit(figures, by), figures["loss"]
    floor = score - _tolerance(validation, by)
    ceiling = loss + max(_tolerance(validation, "loss"), _LOSS_OF_TWO_MISTAKES / len(validation.metrics))
    if earlier is None or score > earlier.record:
        return Best(by, step, figures, intervals, step, score, floor, ceiling)
    # The limits follow the records and not the latest best, so that small losses cannot add up.
    is_as_good = score >= earlier.floor and loss <= max(earlier.loss_ceiling, earlier.figures["loss"])
    if not (is_as_good and math.isfinite(score)):
        return None
    ceiling = min(ceiling, earlier.loss_ceiling)
    return earlier._replace(step=step, figures=figures, intervals=intervals, loss_ceiling=ceiling)


def _merit(figures: dict[str, float], name: str) -> float:
    """Give a figure in a form in which higher is better. A diverged model has the lowest."""
    if not (math.isfinite(figures[name]) and math.isfinite(figures["loss"])):
        return -math.inf
    return -figures[name] if name == "loss" else figures[name]


def _tolerance(validation: Validation, name: str) -> float:
    """Say how much worse a figure may get by chance: two standard errors on 30 images, a third on 50,000.

    The more images there are, the likelier a difference of one standard error is real.
    """
    if name not in validation.intervals:
        return 0
    low, high = validation.intervals[name]
    value = validation.figures[name]
    reach = high - value if name == "loss" else value - low
    return reach / Z_FOR_95_PERCENT * min(2, 5 / len(validation.metrics) ** 0.25)
