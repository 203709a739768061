"""The training loop: compute, score, agree, update, tell the observers. It knows no framework and no task."""

import math
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np

from train.cluster.consensus import Wishes, agree
from train.cluster.interrupts import DeferredSignals
from train.engines import DivergedError, Engine, Forward
from train.engines.statistics import pooled
from train.loop.progress import Progress
from train.loop.schedule import learning_rate
from train.loop.validation import Validator
from train.objective import Objective
from train.objective.totals import Totals
from train.reporting.observers import Observer, Position, Snapshot, Step
from zoo.cluster.team import Team
from zoo.data import Batch


@dataclass
class Loop:
    engine: Engine
    objective: Objective
    progress: Progress
    validator: Validator | None
    team: Team
    signals: DeferredSignals
    observers: Sequence[Observer]

    def __post_init__(self) -> None:
        self._first_step = self._saved_step = self.progress.step
        self._saved_at = time.monotonic()
        self._is_time_to_save = False
        # From the start of a step's arithmetic until its update is queued, the weights belong to no step.
        self._is_within_step = False

    def run(self) -> None:
        self._agree(Totals())
        if self.progress.owes_validation():
            self._validate(self.snapshot())
        self.progress.check_patience()
        try:
            while not self.progress.reason_to_stop():
                self._train_epoch()
                self._validate(self._save())  # Saved first, so that a failed validation loses nothing.
        except (Exception, SystemExit):
            self._save_what_is_finished()
            raise

    def snapshot(self) -> Snapshot:
        """Fetch the weights and the training state, pooled over the workers."""
        step, is_averaged = self.progress.step, bool(self.progress.settings.ema_decay)
        weights, state = pooled(self.team, self.engine.weights(), self.engine.state(), is_averaged)
        for name, array in (weights | state).items():
            if not np.isfinite(array).all():
                raise DivergedError(f"{name} is not finite after step {step}")
        return Snapshot(step, self.progress.epoch_of(step), weights, state)

    def _train_epoch(self) -> None:
        """Train until the epoch ends, or the run."""
        progress, data = self.progress, self.progress.train_data
        epoch = progress.epoch_of(progress.step + 1)
        start, end = data.steps_before(epoch - 1), data.steps_before(epoch)
        positions = (
            Position(step + 1, epoch, step + 1 - start, end - start) for step in range(progress.step, end)
        )
        for observer in self.observers:
            observer.epoch_started(Position(progress.step + 1, epoch, progress.step + 1 - start, end - start))
        try:
            with closing(data.epoch(epoch - 1, skip=progress.step - start)) as batches:
                asked_at = time.perf_counter()
                for position, batch in zip(positions, batches, strict=True):
                    self._train_step(batch, position, waited=time.perf_counter() - asked_at)
                    if progress.step == end or progress.reason_to_stop():
                        break
                    if self._checkpoint_is_due():
                        self._save()
                    asked_at = time.perf_counter()
        finally:
            for observer in self.observers:
                observer.epoch_ended()

    def _train_step(self, batch: Batch, position: Position, waited: float) -> None:
        progress = self.progress
        samples = progress.train_data.samples_in(position.epoch - 1, position.batch - 1)
        rate = learning_rate(progress.settings, position.epoch - 1, position.batch - 1, position.batches)

        self._is_within_step = True
        forward = self.engine.compute_gradients(batch, progress.step, samples)
        totals = self._score(batch, forward, waited)
        figures = self.engine.update(forward, rate)
        progress.step += 1
        is_first = position.step == self._first_step + 1
        if is_first or position.batch == position.batches or progress.reason_to_stop():
            self.engine.wait()  # So that the clock sees whole steps
        self._is_within_step = False

        self.team.note_progress()
        step = Step(position, batch, forward, totals, rate, figures)
        for observer in self.observers:
            observer.step_done(step)
        if self.team.size == 1:  # With nobody to ask, it can follow a signal that has only just come.
            progress.signal = self.signals.received

    def _score(self, batch: Batch, forward: Forward, waited: float) -> Totals:
        """Sum the step's loss and scores over all workers.

        Call it before the update, so that the weights behind a bad loss can still be examined.
        """
        scores = self.objective.task.count_hits(forward.logits, self.objective.true_labels(batch.labels))
        totals = self._agree(Totals(len(batch.labels), forward.loss, scores, waiting=waited))
        if math.isfinite(totals.loss):
            return totals
        if self.engine.survives_overflow():
            return Totals(waiting=totals.waiting)
        layers = [one for one in self.team.gather(self.engine.first_non_finite(batch, forward.step)) if one]
        where = "every layer's output is finite"
        if layers:
            where = f"the first layer whose output is not finite is {layers[0]}"
        raise DivergedError(f"The loss is {totals.loss} at step {forward.step + 1}, and {where}")

    def _agree(self, totals: Totals) -> Totals:
        """Sum the totals over the workers, and from now on follow the wishes that they agree on."""
        minutes = self.progress.settings.checkpoint_minutes or math.inf
        own = Wishes(self.signals.received, is_time_to_save=time.monotonic() - self._saved_at > minutes * 60)
        totals, (self.progress.signal, self._is_time_to_save) = agree(self.team, totals, own)
        # Every worker then exits as if it had got the signal, so that none counts as finished.
        if self.progress.signal:
            self.signals.received = self.signals.received or self.progress.signal
        return totals

    def _checkpoint_is_due(self) -> bool:
        steps = self.progress.settings.checkpoint_interval
        return self._is_time_to_save or (steps is not None and self.progress.step % steps == 0)

    def _save(self) -> Snapshot:
        snapshot = self.snapshot()
        for observer in self.observers:
            observer.time_to_save(snapshot)
        self._saved_step, self._saved_at = snapshot.step, time.monotonic()
        self.team.note_progress()
        return snapshot

    def _save_what_is_finished(self) -> None:
        """Save after the loader or the user's code has failed. In a team, the others are further on."""
        if not self._is_within_step and self.progress.step > self._saved_step and self.team.size == 1:
            with suppress(Exception):
                self._save()

    def _validate(self, snapshot: Snapshot) -> None:
        validation = None
        if self.validator and not self.progress.signal:
            validation = self.validator.run(self.engine.evaluator(snapshot.weights))
        if validation:
            new_best = self.progress.note_validation(validation)
            for observer in self.observers:
                observer.validated(snapshot, validation, new_best)
        self._agree(Totals())
        if not self.progress.signal:
            for observer in self.observers:
                observer.pause_ended(snapshot, is_last=bool(self.progress.reason_to_stop()))
