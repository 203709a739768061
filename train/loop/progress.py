"""Where a run stands, and whether it is to go on. All of it is the same on every worker."""

import bisect
from dataclasses import dataclass

from train.config.settings import Settings
from train.loop.best import next_best
from train.loop.epochs import TrainingData
from train.reporting.observers import Best, Validation


@dataclass
class Progress:
    settings: Settings
    train_data: TrainingData
    has_validation: bool
    # The number of finished steps
    step: int
    best: Best | None
    validated_step: int | None
    signal: int | None = None
    # "patience" or "callback", once either has ended the run
    stopped_by: str | None = None

    def __post_init__(self) -> None:
        self.last_step = self.train_data.steps_before(self.settings.epochs)

    def reason_to_stop(self) -> str | None:
        is_trained = self.step >= self.last_step
        if self.signal and not (is_trained and self._is_validated()):
            return "signal"
        if is_trained:
            return "epochs"
        if self.stopped_by:
            return self.stopped_by
        if self.settings.max_steps and self.step >= self.settings.max_steps:
            return "max_steps"
        return None

    def owes_validation(self) -> bool:
        """Say whether an earlier process stopped before a validation, or its best no longer counts."""
        was_due = self.step > 0 and (self._ends_epoch() or self.reason_to_stop() is not None)
        has_lost_its_best = self.has_validation and not self.best and self.validated_step is not None
        return (was_due and not self._is_validated()) or has_lost_its_best

    def note_validation(self, validation: Validation) -> Best | None:
        """Take note of a validation of the latest step, and give it back if it is the best so far."""
        new_best = next_best(self.best, validation, str(self.settings.best_by), self.step)
        self.best = new_best or self.best
        self.validated_step = self.step
        self.check_patience()
        return new_best

    def check_patience(self) -> None:
        if self.settings.patience and self.best and self._ends_epoch():
            epochs_since_record = self.epoch_of(self.step) - self.epoch_of(self.best.since)
            if min(epochs_since_record, self._epochs_at_last_size()) >= self.settings.patience:
                self.stopped_by = "patience"

    def stop_for_callback(self) -> None:
        self.stopped_by = self.stopped_by or "callback"

    def epoch_of(self, step: int) -> int:
        """Find the epoch that a step belongs to. Both count from 1."""
        return bisect.bisect_left(range(step + 1), step, key=self.train_data.steps_before)

    def _epochs_at_last_size(self) -> int:
        """Count the finished epochs that trained at the last of ``sizes``.

        Before them, validation is at a size that the model has not seen.
        """
        finished = self.epoch_of(self.step)
        if not self.settings.sizes:
            return finished
        last_size = self.settings.sizes[-1]
        return sum(self.settings.height_in(epoch) == last_size for epoch in range(finished))

    def _ends_epoch(self) -> bool:
        return self.step == self.train_data.steps_before(self.epoch_of(self.step))

    def _is_validated(self) -> bool:
        return not self.has_validation or self.validated_step == self.step
