"""Draws a run in TensorBoard: its first batch, histograms, the confusion matrix and the worst mistakes."""

import math
import time
from collections.abc import Sequence

from train.engines import Engine, Forward
from train.objective.findings import Best, ClassFindings, Findings
from train.reporting.board import Board
from train.reporting.observers import Observer, Snapshot, Step
from train.reporting.pictures import confusion_picture, mistakes_picture

# Drawing would take longer than a small model's epoch.
_SECONDS_BETWEEN_PICTURES = 30


class Illustrator(Observer):
    def __init__(self, board: Board, engine: Engine, classes: Sequence[str]) -> None:
        self._board, self._engine, self._classes = board, engine, classes
        self._forward: Forward | None = None
        self._findings: Findings | None = None
        self._drawn_at = -math.inf

    def step_done(self, step: Step) -> None:
        self._forward = step.forward
        are_features = step.batch.images.shape[2:] == (1, 1)
        if step.position.step == 1 and not are_features:
            self._board.batch(step.batch.images, 1)

    def validated(self, snapshot: Snapshot, findings: Findings, new_best: Best | None) -> None:
        self._findings = findings

    def pause_ended(self, snapshot: Snapshot, is_last: bool) -> None:
        if not is_last and time.monotonic() - self._drawn_at < _SECONDS_BETWEEN_PICTURES:
            return
        board, step, findings = self._board, snapshot.step, self._findings
        board.histograms("weights", snapshot.weights, step)
        if self._forward:
            board.histograms("gradients", self._engine.gradients(self._forward), step)
        if isinstance(findings, ClassFindings):
            board.picture("val/confusion", confusion_picture(findings.pairs, self._classes), step)
            if findings.worst:
                board.picture("val/worst_mistakes", mistakes_picture(findings.worst, self._classes), step)
        self._drawn_at = time.monotonic()
