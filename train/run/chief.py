"""What only the chief of a run does: it holds the folder, and writes the checkpoints, logs and curves."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from train.config.settings import Settings
from train.engines import DivergedError, Engine
from train.objective import Objective
from train.objective.findings import Best, Findings
from train.reporting.board import Board
from train.reporting.classes import ClassReport
from train.reporting.console import EarlyLines, logging_to_file
from train.reporting.history import History
from train.reporting.illustrator import Illustrator
from train.reporting.observers import Observer, Snapshot
from train.reporting.profile import Profile
from train.reporting.reporter import Reporter
from train.run.checkpoints import BEST, LAST, Checkpoint, Checkpoints
from train.run.data import Data
from train.run.folder import begin_run, claim_run_folder
from train.run.identity import Identity
from zoo import Model, ZooError
from zoo.system.outputs import CHECKPOINTS, CURVES, HISTORY_FILE
from zoo.system.storage import writing_to


class Chief:
    """Holds a run's folder and checkpoints. ``stack`` closes what it opens."""

    def __init__(
        self,
        stack: ExitStack,
        model: Model,
        data: Data,
        settings: Settings,
        identity: Identity,
        val_data: str | None,
    ) -> None:
        self._stack, self._model, self._settings = stack, model, settings
        self.validation_address = data.validation_address()
        self.classes = ClassReport(model.classes, data.train, settings)
        self.folder: Path = stack.enter_context(claim_run_folder(settings, model.name))
        stack.enter_context(writing_to(self.folder, elsewhere="", then="Then continue with resume=true."))
        self.checkpoints = Checkpoints(
            self.folder / CHECKPOINTS, model, identity, val_data, settings.keep_checkpoints
        )

    def begin(
        self,
        start: Checkpoint,
        config: dict[str, Any],
        early: EarlyLines,
        engine: Engine,
        objective: Objective,
    ) -> list[Observer]:
        """Start to write into the folder, dropping what was logged after ``start``. Returns the observers."""
        stack, folder = self._stack, self.folder
        begin_run(folder, self._settings, config, start.step, self.validation_address)
        stack.enter_context(logging_to_file(folder / "train.log", start.step, early))
        self.history = History(folder / HISTORY_FILE, start.step)
        board = stack.enter_context(closing(Board(folder / CURVES, start.step)))
        if not start.step:
            board.hyperparameters(config, objective.best_by)
            board.graph(self._model)
        self.reporter = Reporter(self.history, board, self._settings, objective.titles, start.epoch)
        observers = [
            _Saver(self.checkpoints, self.reporter),
            # Before the reporter, so that drawing the first batch counts as warming up
            Illustrator(board, engine, self._model.classes),
            self.reporter,
            self.classes,
        ]
        if self._settings.profile:
            observers.append(stack.enter_context(closing(Profile(engine))))
        return observers

    def advice_on(self, symptom: DivergedError, best: Best | None) -> ZooError:
        last = self.checkpoints.folder / LAST
        advice = "Start a new run with a lower lr, or with warmup_epochs or clip_norm."
        if last.exists():
            advice += f"\nThe last finite checkpoint is {last}, which may already have lost its accuracy."
        if best:
            advice += (
                f"\nThe best had {best.score:.2%} at step {best.step:,}. To start from it, "
                f"use model=import model.path={self.checkpoints.folder / BEST} and name the data=."
            )
        return ZooError(f"{symptom}. Training has diverged. {advice}")


class _Saver(Observer):
    """It comes before the reporter, whose record of a validation says that its checkpoint is there."""

    def __init__(self, checkpoints: Checkpoints, reporter: Reporter) -> None:
        self._checkpoints, self._reporter = checkpoints, reporter

    def time_to_save(self, snapshot: Snapshot) -> None:
        self._reporter.report_window()  # The logs must reach as far as the checkpoint does.
        self._checkpoints.save_last(self._checkpoint(snapshot, best=None))
        self._reporter.restart_clock()

    def validated(self, snapshot: Snapshot, findings: Findings, new_best: Best | None) -> None:
        if new_best:
            self._checkpoints.save_best(self._checkpoint(snapshot, new_best))

    def _checkpoint(self, snapshot: Snapshot, best: Best | None) -> Checkpoint:
        return Checkpoint(snapshot.weights, snapshot.state, snapshot.step, self._reporter.epoch, best)
