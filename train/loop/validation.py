"""One pass over the validation set."""

from contextlib import closing
from dataclasses import dataclass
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
from zoo.tasks.metrics import Metrics


@dataclass(frozen=True)
class Validator:
    data: Loader
    model: Model
    hooks: Hooks
    team: Team
    signals: DeferredSignals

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
        metrics.tune()
        evaluation = metrics.evaluation({})
        figures = {"loss": sum(losses) / len(metrics)}
        figures |= {name: getattr(evaluation, name) for name in task.titles}
        if self.hooks.metrics:
            figures |= self.hooks.measure(*self._in_order(metrics))
        return Validation(figures, metrics, evaluation, sum(unreadable))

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
                metrics.add(samples, logits, batch.labels, keeps_logits=bool(self.hooks.metrics))
                self.team.note_progress()
                bar.update()
        return total_loss

    @staticmethod
    def _in_order(metrics: Metrics) -> tuple[NDArray[np.float32], NDArray[Any]]:
        """Give the logits and the labels in the order of the set, however the workers shared it."""
        order = np.argsort(metrics.columns["samples"])
        return metrics.columns["logits"][order], metrics.columns["labels"][order]
