"""Keeps what each validation decides, such as a multi-label model's thresholds, in the model's card."""

from dataclasses import dataclass

from train.objective.findings import Best, Findings
from train.reporting.observers import Observer, Snapshot
from train.run.checkpoints import Checkpoints
from zoo import Model


@dataclass
class CardKeeper(Observer):
    """Every worker has one. It must come before the observer that saves the best checkpoint."""

    model: Model
    # Only the chief's
    checkpoints: Checkpoints | None

    def validated(self, snapshot: Snapshot, findings: Findings, new_best: Best | None) -> None:
        before, self.model.card = self.model.card, findings.amended(self.model.card)
        if self.checkpoints and self.model.card != before:
            self.checkpoints.renew_last_card()
