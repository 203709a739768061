"""Sets a run up from a model, its data and the settings, and sums it up afterwards."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from train.batch_size import with_batch_size, with_scaled_rate
from train.checkpoints import Checkpoints
from train.cluster.membership import Seat, check_agreement
from train.engines.choice import allocating_for, choose_engine
from train.finetuning import graph_to_train
from train.hooks import Hooks, raising_hooks_own_errors
from train.identity import run_identity
from train.interrupts import DeferredSignals
from train.loop import Loop
from train.memory import check_room
from train.objective import Loss, objective_for
from train.precision import with_precision
from train.reporting.console import EarlyLines, logging_to, logging_to_file
from train.reporting.overview import log_plan, sum_up
from train.reporting.profile import Profile
from train.reporting.reporter import Reporter
from train.run_folder import begin_run, claim_run_folder
from train.settings import Settings
from train.starting import engine_at, starting_point
from zoo import Model, ZooError
from zoo.cluster.team import Team
from zoo.data import Augment, Loader
from zoo.data.sources import Source
from zoo.parallel import default_workers
from zoo.storage import writing_to

log = logging.getLogger(__name__)

_DECIDED_LATE = ("batch_size", "lr", "head_lr", "lr_batch_size")


@dataclass(frozen=True)
class Data:
    train: Source
    val: Source | None
    augment: Augment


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

    def start(self, team: Team) -> dict[str, Any]:
        _check_data(self.model, self.data, self.settings)
        engine = choose_engine(self.settings)
        with logging_to(early := EarlyLines()):
            if engine.reason:
                log.info(f"engine=auto takes {engine.title}, since {engine.reason}.")
            settings = replace(self.settings, engine=engine.name)
            settings = with_scaled_rate(with_batch_size(self.model, self.data.train, settings))
        decided = {key: getattr(settings, key) for key in _DECIDED_LATE}
        run = replace(self, settings=settings, config=self.config | decided)
        if not isinstance(team, Seat):
            return run.train(team, early)
        from train.engines.torch.processes import on_each_device

        return on_each_device(run, team.role, early)

    def train(self, team: Team, early: EarlyLines) -> dict[str, Any]:
        """Only the chief has a folder: it hands the other workers what they need of it."""
        model, data, settings, hooks = self.model, self.data, self.settings, self.hooks
        objective = objective_for(model, data.train, settings, data.augment.mixes, self.loss)
        to_train = Model(graph_to_train(model, settings), model.params, model.card)
        with logging_to(early):
            check_room(to_train, settings, len(data.train), team.size)
        train_data, val_data = loaders(model, data, settings, team)
        identity = run_identity(model, data.train, data.augment, settings, objective)
        val_identity = data.val.fingerprint() if data.val else None
        check_agreement(team, identity.facts(), val_identity, settings, hooks)
        settings = with_precision(settings, team)
        config = self.config | {"precision": settings.precision}
        with ExitStack() as stack:
            for loader in filter(None, (train_data, val_data)):
                stack.callback(loader.close)
            # The local launcher passes on a signal that its workers may have got as well.
            signals = stack.enter_context(DeferredSignals(patient=settings.dist.name == "local"))
            stack.enter_context(raising_hooks_own_errors())
            stack.enter_context(allocating_for(settings))
            folder = stack.enter_context(_own_folder(settings, model)) if team.is_chief else None
            keep = settings.keep_checkpoints
            store = (
                Checkpoints(folder / "checkpoints", model, identity, val_identity, keep) if folder else None
            )
            with logging_to(early):
                start, best = starting_point(store, to_train, settings, team)
                engine = engine_at(start, to_train, settings, data.train, objective, team)
                _check_epochs(start.step, train_data, settings)
                if folder:
                    begin_run(folder, config, start.step)

            start.epoch.keep_metrics(hooks.metrics)
            if folder:
                stack.enter_context(logging_to_file(folder / "train.log", start.step, early))
            reporter = stack.enter_context(closing(Reporter(folder, settings, start.step, start.epoch)))
            if folder and not start.step:
                reporter.board.hyperparameters(config)
                reporter.board.graph(model)
            loop = Loop(
                model,
                engine,
                train_data,
                val_data,
                settings,
                reporter,
                store,
                signals,
                team,
                start.step,
                best,
            )
            loop.hooks = hooks
            loop.profile = (
                stack.enter_context(closing(Profile(engine))) if settings.profile and folder else None
            )
            log_plan(loop, len(data.train), len(data.val or ()), to_train.num_parameters, folder)
            loop.run()
            model.params.update(loop.arrays()[0])
            summary = sum_up(loop, folder, self.sweep_dir or str(folder), self.from_python)
            if signals.received:
                team.leave()
            return summary


@contextmanager
def _own_folder(settings: Settings, model: Model) -> Iterator[Path]:
    with (
        claim_run_folder(settings, model.name) as folder,
        writing_to(folder, "Free some space and continue with resume=true."),
    ):
        yield folder


def _check_epochs(step: int, data: Loader, settings: Settings) -> None:
    if step > (last_step := data.steps_before(settings.epochs)):
        raise ZooError(
            f"The run is at step {step:,}, and epochs={settings.epochs} ends at step {last_step:,}. "
            "Raise epochs: the run's config.yaml has what it was given before."
        )


def _check_data(model: Model, data: Data, settings: Settings) -> None:
    for source in filter(None, (data.train, data.val)):
        source.check_labels(len(model.classes))
        if source.preprocessed != data.train.preprocessed:
            raise ZooError("One data set holds pixels and the other preprocessed floats. Pass both alike.")
    if settings.patience and not data.val:
        raise ZooError("patience needs validation data to judge by. Give some, or leave patience out.")


def loaders(model: Model, data: Data, settings: Settings, team: Team) -> tuple[Loader, Loader | None]:
    shared: dict[str, Any] = {
        "batch_size": settings.batch_size,
        "shape": model.input_shape,
        "preprocess": model.preprocess,
        "workers": settings.workers or default_workers(team.sharing_cores, len(settings.gpu_ids)),
        "part": (team.rank, team.size),
    }
    train_data = Loader(
        data.train,
        shuffle=True,
        augment=data.augment,
        last_batch=settings.last_batch,
        balanced=settings.balanced,
        bad_records="replace",
        max_bad_share=settings.max_bad_share,
        num_classes=len(model.classes),
        seed=settings.seed,
        **shared,
    )
    return train_data, Loader(data.val, bad_records="omit", max_bad_share=1, **shared) if data.val else None
