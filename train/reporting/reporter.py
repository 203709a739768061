"""Sums finished steps into log lines, curves and the run's summary."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from train.engines import Figures
from train.meters import Stopwatch, Totals
from train.reporting.board import Board
from train.reporting.console import PROGRESS, progress_bar
from train.reporting.history import History
from train.reporting.pictures import confusion_picture, mistakes_picture
from train.settings import Settings
from train.validation import Validation
from zoo.formats.params import Arrays

log = logging.getLogger(__name__)

# A slow run reports this often, whatever its log_interval.
_LONGEST_SILENCE_SECONDS = 60
# Drawing would take longer than a small model's epoch.
_SECONDS_BETWEEN_PICTURES = 30


@dataclass(frozen=True)
class Position:
    """A step's place in the run. All count from 1."""

    step: int
    epoch: int
    batch: int
    batches: int
    rate: float
    engine_figures: Figures

    def figures(self) -> dict[str, float]:
        """Give the rate and the engine's figures, for which the device must finish the step."""
        return {"lr": self.rate, **self.engine_figures()}


class Reporter:
    def __init__(
        self, folder: Path | None, settings: Settings, resumed_step: int, epoch_so_far: Totals
    ) -> None:
        """Without a folder, as on any worker but the chief, it keeps the sums and writes nothing."""
        self._settings, self._is_chief = settings, folder is not None
        self._history = History(folder and folder / "metrics.jsonl", resumed_step)
        self.board = Board(folder and folder / "tensorboard", resumed_step)
        self._window, self.epoch, self._run, self._warm_up = Totals(), epoch_so_far, Totals(), Totals()
        self._drawn_at = -math.inf
        self._position: Position | None = None
        self._clock = Stopwatch()
        self._bar: Any = None

    def start_epoch(self, epoch: int, batches: int, done: int) -> None:
        self.epoch = self.epoch if done else Totals()
        self._bar = progress_bar(f"epoch {epoch}/{self._settings.epochs}", batches, done, self._is_chief)
        self.restart_clock()

    def restart_clock(self) -> None:
        """Leave the time since the last step out of the throughput: it was not spent training."""
        self._clock.lap()

    def step_done(self, position: Position, scores: Totals) -> None:
        scores.timed_samples, scores.seconds = scores.samples, self._clock.lap()
        if self._position is None:  # The first step compiles the graph and starts the loader.
            self._warm_up, scores = scores, replace(scores, timed_samples=0, seconds=0, waiting=0)
        self._position = position
        for totals in (self._window, self.epoch, self._run):
            totals.add(scores)
        if not self._bar.disable:
            self._bar.set_postfix_str(_describe(self.epoch), refresh=False)
            self._bar.update()
        if (
            position.step % self._settings.log_interval == 0
            or self._window.seconds > _LONGEST_SILENCE_SECONDS
        ):
            self.flush()

    def flush(self) -> None:
        """Report the steps since the last report."""
        window, at = self._window, self._position
        if not at or not window.samples:
            return
        self._window = Totals()
        self._record("train", {**window.means(), **at.figures(), **window.speed()}, at.step, at.epoch)
        where = f"epoch {at.epoch}/{self._settings.epochs}  batch {at.batch}/{at.batches}"
        log.info(f"{where}  {_describe(window)}  lr {at.rate:.3g}", extra={"step": at.step, **PROGRESS})

    def end_epoch(self) -> None:
        self.flush()
        self._bar.close()
        if (at := self._position) and self.epoch.samples:
            self._history.append("epoch", {"step": at.step, "epoch": at.epoch, **self.epoch.means()})
            log.info(
                f"epoch {at.epoch}/{self._settings.epochs}  train  {_describe(self.epoch)}",
                extra={"step": at.step},
            )

    def validated(self, totals: Totals, step: int, epoch: int, is_best: bool) -> None:
        self._record("val", totals.means(), step, epoch, samples=totals.samples, unreadable=totals.unreadable)
        figures = f"{_describe(totals)}  top-5 {totals.means()['top5']:.2%}  on {totals.samples:,} samples"
        figures += f", WITHOUT {totals.unreadable:,} that cannot be decoded" * bool(totals.unreadable)
        log.info(
            f"epoch {epoch}/{self._settings.epochs}  val    {figures}{'  (best)' * is_best}",
            extra={"step": step},
        )

    def draw(
        self,
        step: int,
        arrays: Callable[[], dict[str, Arrays]],
        validation: Validation | None,
        classes: Sequence[str],
        is_last: bool,
    ) -> None:
        """Histograms of each group of arrays, the confusion matrix and the worst mistakes."""
        if not is_last and time.monotonic() - self._drawn_at < _SECONDS_BETWEEN_PICTURES:
            return
        for group, named in arrays().items():
            self.board.histograms(group, named, step)
        if validation and validation.pairs:
            self.board.picture("val/confusion", confusion_picture(validation.pairs, classes), step)
        if validation and validation.worst:
            self.board.picture("val/worst_mistakes", mistakes_picture(validation.worst, classes), step)
        self._drawn_at = time.monotonic()

    @property
    def validated_step(self) -> int | None:
        return self._history.latest.get("val", {}).get("step")

    def figures(self, metrics: Sequence[str], validates: bool) -> dict[str, Any]:
        """The latest results. A resumed run that had nothing left to do reports the logged ones."""
        train, epoch, val = (self._history.latest.get(split, {}) for split in ("train", "epoch", "val"))
        val = val if validates else {}
        speed = self._run.speed() or self._warm_up.speed() or train
        return {
            **{f"train_{name}": (epoch or train).get(name) for name in ("loss", "top1", *metrics)},
            **{f"val_{name}": val.get(name) for name in ("loss", "top1", "top5", *metrics)},
            **{f"val_{name}": val.get(name, 0) for name in ("samples", "unreadable")},
            **{name: speed.get(name) for name in ("samples_per_second", "data_wait")},
        }

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self.board.close()

    def _record(self, split: str, values: dict[str, float], step: int, epoch: int, **more: float) -> None:
        self._history.append(split, {"step": step, "epoch": epoch, **values, **more})
        self.board.scalars(split, values, step)


def _describe(totals: Totals) -> str:
    means, speed = totals.means(), totals.speed().get("samples_per_second")
    text = f"loss {means['loss']:.4f}  accuracy {means['top1']:.2%}" if means else ""
    text += "".join(f"  {name} {means[name]:.4g}" for name in totals.own)
    return f"{text}  {speed:,.{int(speed < 100)}f} samples/s" if speed else text
