"""One pass over the validation set."""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from train.cluster.interrupts import DeferredSignals
from train.engines import Evaluator
from train.reporting.console import progress_bar
from train.reporting.hooks import Hooks
from train.reporting.observers import Validation
from zoo import Model, ZooError
from zoo.cluster.team import Team
from zoo.data import Loader
from zoo.data.loader import numbered_batches
from zoo.data.loader.lookahead import one_ahead
from zoo.tasks import TASKS
from zoo.tasks.figures import Interval, interval_of_mean, wilson_interval
from zoo.tasks.metrics import Columns, Metrics
from zoo.tasks.task import Logits, LossOptions
from zoo.tasks.temperature import TEMPERATURES, fit_temperature, losses_at


@dataclass(frozen=True)
class Validator:
    data: Loader
    model: Model
    hooks: Hooks
    team: Team
    signals: DeferredSignals
    best_by: str
    calibrates: bool

    @np.errstate(invalid="ignore", over="ignore")  # A diverged model gets figures that are not finite.
    def run(self, evaluate: Evaluator) -> Validation | None:
        """Score the whole set, over all workers. It gives None if any of them gets a signal."""
        task = TASKS[self.model.task]
        own = task.new_metrics(self.model.card)
        own_loss = self._score_own_share(evaluate, own)
        losses, unreadable = zip(*self.team.gather([own_loss, len(self.data.skipped)]), strict=True)
        if None in losses:
            return None
        metrics = task.new_metrics(self.model.card)
        for columns in self.team.gather_arrays(own.columns):
            metrics.add_columns(columns)
        if not len(metrics):
            raise ZooError("No validation image can be decoded. Copy or pack the set again.")
        image_losses = self._calibrate(metrics)
        metrics.tune()
        evaluation = metrics.evaluation({})
        total_loss = float(image_losses.sum()) if metrics.card.temperature != 1 else sum(losses)
        figures = {"loss": total_loss / len(metrics)}
        figures |= {name: getattr(evaluation, name) for name in task.titles}
        intervals = {"loss": _interval_of_loss(image_losses)}
        for name, estimate in evaluation.estimates().items():
            if name in (*task.titles, self.best_by) and name not in self.hooks.metrics:
                figures[name], intervals[name] = estimate
        validation = Validation(figures, intervals, metrics, evaluation, sum(unreadable))
        if self.hooks.metrics:
            self._add_own_metrics(validation)
        return validation

    def _calibrate(self, metrics: Metrics) -> NDArray[Any]:
        """Put a temperature into the metrics' model card, and give each image's loss at it."""
        losses = metrics.columns["losses"]
        if not self.calibrates:
            metrics.card = replace(metrics.card, temperature=1.0)
            return losses[:, 0]
        label_shape = TASKS[self.model.task].label_shape(LossOptions(len(self.model.classes)))
        temperature = fit_temperature(losses, answers_per_image=math.prod(label_shape))
        metrics.card = replace(metrics.card, temperature=temperature)
        metrics.divide_logits(temperature)
        return losses_at(losses, temperature)

    def _score_own_share(self, evaluate: Evaluator, metrics: Metrics) -> float | None:
        """Add this worker's images to the metrics, and sum their loss. A signal makes it give None."""
        total_loss = 0.0
        bar = progress_bar("validation", len(self.data), shown=self.team.is_chief)
        with bar, closing(numbered_batches(self.data)) as batches:
            queued = ((samples, batch, evaluate(batch)) for samples, batch in batches if len(samples))
            for samples, batch, fetch in one_ahead(queued):
                if self.signals.received:
                    return None
                logits, loss = fetch()
                total_loss += loss
                metrics.add(samples, logits, batch.labels, self._further_columns(logits, batch.labels))
                self.team.note_progress()
                bar.update()
        return total_loss

    def _further_columns(self, logits: Logits, labels: NDArray[Any]) -> Columns:
        temperatures = TEMPERATURES if self.calibrates else [1.0]
        columns: Columns = {
            "losses": TASKS[self.model.task].losses_by_temperature(logits, labels, temperatures)
        }
        if self.hooks.metrics:
            columns |= {"logits": logits, "labels": labels}
        return columns

    def _add_own_metrics(self, validation: Validation) -> None:
        """Measure the user's metrics. One that gives a single number has no interval."""
        columns = validation.metrics.columns
        order = np.argsort(columns["samples"])  # That of the set, however the workers shared it
        for name, values in self.hooks.measure(columns["logits"][order], columns["labels"][order]).items():
            validation.figures[name] = float(values.mean())
            if values.ndim:
                validation.intervals[name] = _interval_of_own(values)


def _interval_of_loss(losses: NDArray[Any]) -> Interval:
    low, high = interval_of_mean(losses)
    return max(low, 0), high


def _interval_of_own(values: NDArray[np.float64]) -> Interval:
    if np.isin(values, (0, 1)).all():
        return wilson_interval(float(values.sum()), len(values))
    return interval_of_mean(values)
