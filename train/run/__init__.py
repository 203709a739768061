"""Sets a run up from a model, its data and the settings, and sums it up afterwards."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from train.cluster.agreement import check_agreement
from train.cluster.interrupts import DeferredSignals
from train.config.settings import Settings
from train.engines import DivergedError
from train.engines.choice import allocating_for
from train.engines.memory import check_room
from train.loop import Loop
from train.loop.epochs import TrainingData
from train.loop.progress import Progress
from train.loop.validation import Validator
from train.objective import Loss
from train.objective.choice import objective_for
from train.objective.teacher import Teacher
from train.reporting.console import EarlyLines, logging_to
from train.reporting.hooks import Callbacks, Hooks, Metrics, raising_hooks_own_errors
from train.run.batch_size import with_batch_size, with_scaled_rate
from train.run.card_keeper import CardKeeper
from train.run.chief import Chief
from train.run.data import Data, training_loader, validation_loader
from train.run.doubts import warn_of_doubts
from train.run.engine import engine_for
from train.run.finetuning import graph_to_train
from train.run.identity import run_identity
from train.run.kept_features import KeptFeatures, with_kept_views
from train.run.overview import log_plan, sum_up
from train.run.precision import with_precision
from train.run.sizes import check_sizes, resizing
from train.run.starting import engine_at, starting_point
from zoo import Model, ZooError
from zoo.cluster.team import Team
from zoo.errors import out_of_memory
from zoo.model import require_usable

log = logging.getLogger(__name__)

_DECIDED_LATE = ("batch_size", "lr", "head_lr", "lr_batch_size")


@dataclass(frozen=True)
class Run:
    model: Model
    data: Data
    settings: Settings
    # What config.yaml is to say
    config: dict[str, Any]
    loss: Loss | None = None
    hooks: Hooks = field(default_factory=Hooks)
    sweep_dir: str | None = None
    from_python: bool = False
    starts_trained: bool = False
    teacher: Model | None = None

    def with_late_settings(self) -> tuple["Run", EarlyLines]:
        """Decide the engine, the batch and the rate. The lines that say so are for the run's log."""
        self.data.check(self.model, self.settings)
        check_sizes(self.model, self.settings, self.data.train)
        require_usable(self.model)
        engine = engine_for(self.model, self.settings, has_own_loss=bool(self.loss))
        early = EarlyLines()
        with logging_to(early):
            if engine.reason:
                log.info(f"engine=auto takes {engine.title}, since {engine.reason}.")
            settings = replace(self.settings, engine=engine.name)
            settings = with_scaled_rate(with_batch_size(self.model, self.data.train, settings))
        decided = {key: getattr(settings, key) for key in _DECIDED_LATE}
        return replace(self, settings=settings, config=self.config | decided), early

    def train(self, team: Team, early: EarlyLines) -> dict[str, Any]:
        """Train as one of a team, and return the summary."""
        with ExitStack() as stack:
            loop, chief = self._set_up(stack, team, early)
            _run_with_advice(loop, chief)
            self.model.params.update(loop.snapshot().weights)
            summary = sum_up(loop, chief, list(self.hooks.metrics), self.sweep_dir, self.from_python)
            if loop.signals.received:
                team.leave()
            return summary

    def _set_up(self, stack: ExitStack, team: Team, early: EarlyLines) -> tuple[Loop, Chief | None]:
        """Build the loop. Only the chief has a folder, and hands the other workers what they need of it."""
        model, data, settings, hooks = self.model, self.data, self.settings, self.hooks
        teacher = self._seated_teacher()
        objective = objective_for(model.classes, data.train, settings, data.augment.mixes, self.loss, teacher)
        metrics = Metrics(hooks, objective, team)
        model.card = objective.starting_card(model.card)
        to_train = Model(graph_to_train(model, settings), model.params, model.card)
        settings = with_kept_views(to_train, data, settings, bool(teacher), team)
        kept = KeptFeatures(to_train, data, settings, team) if settings.kept_views else None
        with logging_to(early):
            if team.is_chief:
                warn_of_doubts(model, data, settings, self.starts_trained, self.from_python)
            check_room(kept.learning if kept else to_train, settings, len(data.train), team.size)
        train_data = self._training_data(settings, team, teacher, kept)
        val_data = validation_loader(model, data, settings, team)
        identity = run_identity(model, data.train, data.augment, settings, objective)
        val_identity = data.val.fingerprint() if data.val else None
        check_agreement(team, identity.facts(), val_identity, settings, list(hooks.metrics))
        settings = with_precision(settings, team)

        for loader in filter(None, (train_data, val_data)):
            stack.callback(loader.close)
        # The local launcher passes on a signal that its workers may have got as well.
        signals = stack.enter_context(DeferredSignals(patient=settings.dist.name == "local"))
        stack.enter_context(raising_hooks_own_errors())
        stack.enter_context(allocating_for(settings))
        chief = Chief(stack, model, data, settings, identity, val_identity) if team.is_chief else None
        checkpoints = chief.checkpoints if chief else None
        with logging_to(early):
            start, best = starting_point(checkpoints, to_train, settings, team)
            model.thresholds = start.thresholds or model.thresholds
            if kept:
                engine = kept.whole(engine_at(start, kept.learning, settings, True, objective, team))
            else:
                engine = engine_at(start, to_train, settings, data.train.preprocessed, objective, team)
            _check_epochs(start.step, train_data, settings)
            start.epoch.keep_metrics(hooks.metrics)
            config = self.config | {"precision": settings.precision}
            of_chief = chief.begin(start, config, early, engine, objective) if chief else []

        validated_step = team.from_chief(chief and chief.history.latest.get("val", {}).get("step"))
        progress = Progress(settings, train_data, bool(data.val), start.step, best, validated_step)
        callbacks = Callbacks(hooks, team, model, engine, progress.stop_for_callback)
        validator = Validator(val_data, objective, hooks, team, signals) if val_data else None
        loop = Loop(
            engine,
            objective,
            progress,
            validator,
            team,
            signals,
            [metrics, CardKeeper(model, checkpoints), *of_chief, callbacks],
        )
        if chief:
            log_plan(loop, model, len(data.train), len(data.val or ()), to_train.num_parameters, chief)
        if chief and self.teacher:
            log.info(f"teacher {self.teacher}, for {settings.teacher_weight:.0%} of the loss")
        if kept and not progress.reason_to_stop():
            kept.compute(is_stopped=lambda: bool(signals.received))
        return loop, chief

    def _training_data(
        self, settings: Settings, team: Team, teacher: Teacher | None, kept: KeptFeatures | None
    ) -> TrainingData:
        new_loader = partial(training_loader, self.model, self.data, settings, team, teacher)
        if settings.sizes:
            return resizing(new_loader, settings, self.model.input_shape)
        return kept.training_data(new_loader()) if kept else new_loader()

    def _seated_teacher(self) -> Teacher | None:
        """Put the teacher on this process's first device."""
        if not self.teacher:
            return None
        device = f"gpu:{self.settings.gpu_ids[0]}" if self.settings.gpu_ids else "cpu"
        return Teacher(self.teacher, self.model.card, self.data.train, device)


def _run_with_advice(loop: Loop, chief: Chief | None) -> None:
    try:
        with out_of_memory("Lower batch_size or workers."):
            loop.run()
    except DivergedError as symptom:
        if chief:
            raise chief.advice_on(symptom, loop.progress.best) from None
        raise ZooError(f"{symptom}. Training has diverged. The chief's log says what to do.") from None


def _check_epochs(step: int, data: TrainingData, settings: Settings) -> None:
    if step > (last_step := data.steps_before(settings.epochs)):
        raise ZooError(
            f"The run is at step {step:,}, and epochs={settings.epochs} ends at step {last_step:,}. "
            "Raise epochs: the run's config.yaml has what it was given before."
        )
