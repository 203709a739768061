"""One pass over the validation set."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from train.cluster.interrupts import DeferredSignals
from train.engines import Evaluator, Queued
from train.objective import Objective
from train.objective.findings import Findings
from train.objective.totals import Totals
from train.reporting.console import progress_bar
from train.reporting.hooks import Hooks
from zoo import ZooError
from zoo.cluster.team import Team
from zoo.data import Batch, Loader


@dataclass(frozen=True)
class Validator:
    data: Loader
    objective: Objective
    hooks: Hooks
    team: Team
    signals: DeferredSignals

    def run(self, evaluate: Evaluator) -> Findings | None:
        """Score the whole set, over all workers. It gives None if any of them gets a signal."""
        findings = self._score_own_share(evaluate)
        if not all(self.team.gather(findings is not None)) or not findings:
            return None
        findings.totals.unreadable = len(self.data.skipped)
        findings.pool(self.team)
        if not findings.totals.samples:
            raise ZooError("No validation image can be decoded. Copy or pack the set again.")
        return findings

    def _score_own_share(self, evaluate: Evaluator) -> Findings | None:
        findings = self.objective.new_findings()
        bar = progress_bar("validation", len(self.data), shown=self.team.is_chief)
        with bar, closing(self.data.epoch(0)) as batches:
            for batch, fetch in _one_ahead(
                (batch, evaluate(batch)) for batch in batches if len(batch.labels)
            ):
                if self.signals.received:
                    return None
                logits, loss = fetch()
                scores, own = (
                    self.objective.score(logits, batch.labels),
                    self.hooks.measure(logits, batch.labels),
                )
                findings.add(batch, logits, Totals(len(batch.labels), loss, scores, own))
                self.team.note_progress()
                bar.update()
        return findings


def _one_ahead(queued: Iterator[tuple[Batch, Queued]]) -> Iterator[tuple[Batch, Queued]]:
    """Give each batch only once the next is queued, which keeps the devices busy."""
    previous = next(queued, None)
    while previous:
        following = next(queued, None)
        yield previous
        previous = following
