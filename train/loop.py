"""The training loop. It knows no framework: an engine does the arithmetic."""

import bisect
import math
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from train.checkpoints import BEST, LAST, Checkpoint, Checkpoints
from train.cluster.consensus import Consensus
from train.engines import DivergedError, Engine, Forward
from train.engines.statistics import pooled
from train.hooks import Event, Hooks
from train.interrupts import DeferredSignals
from train.meters import Stopwatch, Totals, score
from train.reporting.profile import Profile
from train.reporting.reporter import Position, Reporter
from train.schedule import learning_rate
from train.settings import Settings
from train.validation import Validation, validate
from zoo import Model, ZooError
from zoo.cluster.team import Team
from zoo.data import Batch, Loader
from zoo.errors import OutOfMemoryError
from zoo.formats.params import Arrays


class Best(NamedTuple):
    top1: float
    step: int


@dataclass
class Loop:
    model: Model
    engine: Engine
    train_data: Loader
    val_data: Loader | None
    settings: Settings
    reporter: Reporter
    # Only the chief has them.
    checkpoints: Checkpoints | None
    signals: DeferredSignals
    team: Team
    step: int
    best: Best | None
    hooks: Hooks = field(default_factory=Hooks)
    profile: Profile | None = None
    # False from the start of a step's arithmetic until its update is queued
    _between_steps: bool = True
    _has_callbacks: bool = False

    def __post_init__(self) -> None:
        self._first_step = self._saved_step = self.step
        self._last_step = self.train_data.steps_before(self.settings.epochs)
        self._agreed = Consensus(self.team, self.signals, self.settings.checkpoint_minutes)
        self._validated_step: int | None = self.team.from_chief(self.reporter.validated_step)

    def run(self) -> None:
        try:
            self._run()
        except DivergedError as error:
            raise self._with_advice(error) from None
        except (Exception, SystemExit) as error:
            # The loader or the user's code failed. In a team, the others are already in their next step.
            if self._between_steps and self.step > self._saved_step and self.team.size == 1:
                with suppress(Exception):
                    self._save()
            if isinstance(error, MemoryError):
                raise OutOfMemoryError(
                    "The machine is out of memory. Lower batch_size or workers."
                ) from error
            raise

    def reason_to_stop(self) -> str | None:
        is_trained = self.step >= self._last_step
        if self._agreed.signal and not (is_trained and self._is_validated()):
            return "signal"
        if is_trained:
            return "epochs"
        return self._agreed.stopped_by or (
            "max_steps" if self.step >= (self.settings.max_steps or math.inf) else None
        )

    def arrays(self) -> tuple[Arrays, Arrays]:
        """The weights and the training state, which are the same on every worker."""
        return pooled(self.team, self.engine.weights(), self.engine.state(), bool(self.settings.ema_decay))

    def _run(self) -> None:
        self._agreed.reach()
        self._has_callbacks = self.team.from_chief(bool(self.hooks.callbacks))
        if self._missed_validation() or self._lost_its_best():
            self._validate(self._snapshot())
        self._check_patience()
        while not self.reason_to_stop():
            self._train_epoch(self._epoch_of(self.step))
            self._validate(self._save())  # Saved first, so that a failed validation loses nothing.

    def _train_epoch(self, epoch: int) -> None:
        first = self.train_data.steps_before(epoch)
        count = self.train_data.steps_before(epoch + 1) - first
        self.reporter.start_epoch(epoch + 1, count, done=self.step - first)
        waiting = Stopwatch()
        with ExitStack() as stack:
            stack.callback(self.reporter.end_epoch)
            batches = stack.enter_context(closing(self.train_data.epoch(epoch, skip=self.step - first)))
            for index, batch in enumerate(batches, self.step - first):
                if self._train_step(batch, epoch, index, count, waited=waiting.lap()):
                    break
                if self._checkpoint_is_due():
                    self._save()
                waiting.lap()

    def _train_step(self, batch: Batch, epoch: int, index: int, count: int, waited: float) -> bool:
        """Returns whether a checkpoint and validation come next."""
        if self.profile:
            self.profile.before_step()
        self._between_steps = False
        forward = self.engine.compute_gradients(batch, self.step, self.train_data.samples_in(epoch, index))
        scores = self._score(batch, forward, waited)
        rate = learning_rate(self.settings, epoch, index, count)
        position = Position(
            self.step + 1, epoch + 1, index + 1, count, rate, self.engine.update(rate, self.step)
        )
        self.step += 1
        if index + 1 == count or self.step == self._first_step + 1 or self.reason_to_stop():
            self.engine.wait()  # So that the clock sees whole steps
        self._between_steps = True
        self.team.note_progress()
        if scores.samples and self.hooks.metrics:
            scores.own = self._agreed.reach(Totals(own=self.hooks.measure(forward.logits, batch.labels))).own
        if self.step == 1 and self.team.is_chief:
            self.reporter.board.batch(batch.images, self.step)
        self.reporter.step_done(position, scores)
        if self._has_callbacks:
            self._call_back("step", scores.means() | position.figures())
        pauses = index + 1 == count or self.reason_to_stop() is not None
        if self.profile:
            self.profile.step_done(pauses)
        return pauses

    def _score(self, batch: Batch, forward: Forward, waited: float) -> Totals:
        """It comes before the update, so the weights that gave a bad loss are still there to examine."""
        scores = score(forward.logits, batch.labels, forward.loss)
        scores.waiting = waited
        scores = self._agreed.reach(scores)
        if math.isfinite(scores.loss):
            return scores
        if self.engine.survives_overflow():
            return Totals(waiting=scores.waiting)
        layer = next(filter(None, self.team.gather(self.engine.first_non_finite(batch, self.step))), None)
        where = (
            f"the first layer whose output is not finite is {layer}"
            if layer
            else "every layer's output is finite"
        )
        raise DivergedError(f"The loss is {scores.loss} at step {self.step + 1}, and {where}")

    def _checkpoint_is_due(self) -> bool:
        steps = self.settings.checkpoint_interval
        return self._agreed.is_time_to_save or (steps is not None and self.step % steps == 0)

    def _save(self) -> Checkpoint:
        checkpoint = self._snapshot()
        self.reporter.flush()
        if self.checkpoints:
            self.checkpoints.save_last(checkpoint)
        self._saved_step = self.step
        self._agreed.note_save()
        self.reporter.restart_clock()
        return checkpoint

    def _snapshot(self) -> Checkpoint:
        weights, state = self.arrays()
        for name, array in (weights | state).items():
            if not np.isfinite(array).all():
                raise DivergedError(f"{name} is not finite after step {self.step}")
        return Checkpoint(weights, state, self.step, self.reporter.epoch)

    def _validate(self, checkpoint: Checkpoint) -> None:
        result = None
        if self.val_data is not None and not self._agreed.signal:
            evaluate = self.engine.evaluator(checkpoint.weights)
            result = validate(
                evaluate, self.val_data, self.hooks, self.team, lambda: bool(self.signals.received)
            )
        if result:
            self._note_validation(checkpoint, result)
        self._agreed.reach()
        if self.team.is_chief and not self._agreed.signal:

            def arrays() -> dict[str, Arrays]:
                gradients = self.engine.gradients() if self.step > self._first_step else {}
                return {"weights": checkpoint.weights, "gradients": gradients}

            self.reporter.draw(self.step, arrays, result, self.model.classes, bool(self.reason_to_stop()))

    def _note_validation(self, checkpoint: Checkpoint, result: Validation) -> None:
        means = result.totals.means()
        is_best = self.best is None or means["top1"] > self.best.top1
        if is_best:
            self.best = Best(means["top1"], self.step)
            if self.checkpoints:
                self.checkpoints.save_best(replace(checkpoint, val_top1=means["top1"]))
        self._validated_step = self.step
        self.reporter.validated(result.totals, self.step, self._epoch_of(self.step - 1) + 1, is_best)
        self._check_patience()
        self._call_back("validation", means)

    def _check_patience(self) -> None:
        if self.settings.patience and self.best and self._ends_epoch():
            epochs_since_best = self._epoch_of(self.step - 1) - self._epoch_of(self.best.step - 1)
            if epochs_since_best >= self.settings.patience:
                self._agreed.stopped_by = "patience"

    def _call_back(self, kind: str, figures: dict[str, float]) -> None:
        def stop() -> None:
            self._agreed.stopped_by = self._agreed.stopped_by or "callback"

        def model() -> Model:
            return Model(self.model.symbol, self.engine.weights(), self.model.card)

        if self.team.is_chief:
            self.hooks.call_back(
                Event(kind, self.step, self._epoch_of(self.step - 1) + 1, figures, model, stop)
            )
        self._agreed.reach()

    def _with_advice(self, symptom: DivergedError) -> ZooError:
        if not self.checkpoints:
            return ZooError(f"{symptom}. Training has diverged. The chief's log says what to do.")
        last, best = self.checkpoints.folder / LAST, self.checkpoints.folder / BEST
        advice = "Start a new run with a lower lr, or with warmup_epochs or clip_norm."
        if last.exists():
            advice += f"\nThe last finite checkpoint is {last}, which may already have lost its accuracy."
        if self.best:
            advice += (
                f"\nThe best had {self.best.top1:.2%} at step {self.best.step:,}. "
                f"To start from it, use model=import model.path={best} and name the data=."
            )
        return ZooError(f"{symptom}. Training has diverged. {advice}")

    def _missed_validation(self) -> bool:
        """Whether an earlier process stopped between a checkpoint and its validation."""
        due = self.step > 0 and (self._ends_epoch() or self.reason_to_stop() is not None)
        return due and not self._is_validated()

    def _lost_its_best(self) -> bool:
        """Whether ``best`` was damaged, or was scored on another validation set."""
        return self.val_data is not None and not self.best and self._validated_step is not None

    def _is_validated(self) -> bool:
        return self.val_data is None or self._validated_step == self.step

    def _ends_epoch(self) -> bool:
        return self.step == self.train_data.steps_before(self._epoch_of(self.step))

    def _epoch_of(self, step: int) -> int:
        """The epoch of the step that follows ``step`` finished ones."""
        return bisect.bisect_right(range(step + 1), step, key=self.train_data.steps_before) - 1
