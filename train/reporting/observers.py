"""What the loop tells of a run. Logs, curves, checkpoints, the profile and callbacks all listen to this."""

from typing import NamedTuple

from train.engines import Figures, Forward
from train.objective.totals import Totals
from zoo.data import Batch
from zoo.graph import Arrays
from zoo.tasks.figures import Interval
from zoo.tasks.metrics import EvaluationBase, Metrics


class Position(NamedTuple):
    """A step's place in the run. All count from 1."""

    step: int
    epoch: int
    batch: int
    batches: int


class Step(NamedTuple):
    position: Position
    # This worker's part of the step
    batch: Batch
    forward: Forward
    # Of all workers
    totals: Totals
    rate: float
    engine_figures: Figures

    def figures(self) -> dict[str, float]:
        """Give the rate and the engine's figures, for which the device must finish the step."""
        return {"lr": self.rate, **self.engine_figures()}


class Snapshot(NamedTuple):
    """The weights and the training state after a step, which are the same on every worker."""

    step: int
    epoch: int
    weights: Arrays
    state: Arrays


class Validation(NamedTuple):
    """One pass over the validation set, by all workers."""

    # The loss, the task's scores and the user's metrics, all after calibration
    figures: dict[str, float]
    # Those of the figures that have one
    intervals: dict[str, Interval]
    metrics: Metrics
    evaluation: EvaluationBase
    # The images that could not be decoded, and are in no figure
    unreadable: int


class Best(NamedTuple):
    """A run's best validation, and what a later one must reach to take its place."""

    # The name of the figure that chose it
    by: str
    step: int
    figures: dict[str, float]
    intervals: dict[str, Interval]
    # The step that set the record, from which patience counts
    since: int
    # The highest score so far, and the lowest that chance explains. If the loss chooses, both are negated.
    record: float
    floor: float
    # The highest loss that chance explains
    loss_ceiling: float


class Observer:
    """Listens to the loop. One that exchanges values with other workers must be there on all of them."""

    def epoch_started(self, first: Position) -> None:
        """Hear that an epoch begins. A resumed epoch starts in its middle."""

    def step_done(self, step: Step) -> None:
        """Hear of a step whose update is queued."""

    def epoch_ended(self) -> None:
        """Hear that the epoch has ended or was cut short, also by an error."""

    def time_to_save(self, snapshot: Snapshot) -> None:
        """Get a snapshot to keep: at an epoch's end, at a checkpoint's interval, and when the run stops."""

    def validated(self, snapshot: Snapshot, validation: Validation, new_best: Best | None) -> None:
        """Hear of a validation."""

    def pause_ended(self, snapshot: Snapshot, is_last: bool) -> None:
        """Hear that the saving and any validation are over."""
