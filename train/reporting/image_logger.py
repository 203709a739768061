"""Draws a run in TensorBoard: its first batch, histograms, the confusion matrix and the worst mistakes."""

import math
import time

from train.engines import Engine, Forward
from train.reporting.board import Board
from train.reporting.observers import Best, Observer, Snapshot, Step, Validation
from train.reporting.pictures import confusion_picture, mistakes_picture
from zoo.data.samples import Dataset
from zoo.tasks.classification import ClassMetrics
from zoo.tasks.metrics import Metrics

# Drawing would take longer than a small model's epoch.
_SECONDS_BETWEEN_PICTURES = 30


class ImageLogger(Observer):
    def __init__(self, board: Board, engine: Engine, val: Dataset | None) -> None:
        self._board, self._engine, self._val = board, engine, val
        self._forward: Forward | None = None
        self._metrics: Metrics | None = None
        self._drawn_at = -math.inf

    def step_done(self, step: Step) -> None:
        self._forward = step.forward
        are_features = step.batch.images.shape[2:] == (1, 1)
        if step.position.step == 1 and not are_features:
            self._board.batch(step.batch.images, 1)

    def validated(self, snapshot: Snapshot, validation: Validation, new_best: Best | None) -> None:
        self._metrics = validation.metrics

    def pause_ended(self, snapshot: Snapshot, is_last: bool) -> None:
        if not is_last and time.monotonic() - self._drawn_at < _SECONDS_BETWEEN_PICTURES:
            return
        board, step, metrics = self._board, snapshot.step, self._metrics
        board.histograms("weights", snapshot.weights, step)
        if self._forward:
            board.histograms("gradients", self._engine.gradients(self._forward), step)
        if isinstance(metrics, ClassMetrics):
            board.picture("val/confusion", confusion_picture(metrics.pairs(), metrics.card.classes), step)
        if metrics and self._val:
            sheet = mistakes_picture(metrics, self._val)
            if sheet:
                board.picture("val/worst_mistakes", sheet, step)
        self._drawn_at = time.monotonic()
