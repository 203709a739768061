"""The update on MXNet. The first replica checks the gradients for all, and holds the EMA."""

from collections.abc import Sequence

import numpy as np

from train.config.settings import Settings
from train.engines.mxnet.replica import MXNetReplica
from train.engines.mxnet.squares import Squares
from train.engines.updating import GradientCheck, QueuedNorms, Update, Updater, ema_share
from zoo.execution import InPlace
from zoo.execution.buckets import Buckets
from zoo.runtime import NDArray, mx


class MXNetUpdater(Updater):
    def __init__(self, replicas: Sequence[MXNetReplica], settings: Settings) -> None:
        super().__init__(settings)
        self._replicas, self._first, self._context = replicas, replicas[0], replicas[0].context
        if self._needs_check:
            self._gradient_squares = Squares(self._first.gradients.named.values(), self._context)
            self._weight_squares = Squares(self._first.weights.named.values(), self._context)
            rules = self._first.optimizer.rules.values()
            self._weight_decays = mx.nd.array([rule.weight_decay for rule in rules], self._context)
            self._is_matrix = mx.nd.array([rule.is_matrix for rule in rules], self._context)
        # Each bucket of the EMA, and the call that moves it
        self._ema_moves: list[tuple[NDArray, InPlace]] = []
        if settings.ema_decay:
            self._start_ema()
        # Each buffer that a step changes, and its copy from before the step
        self._backups: list[tuple[NDArray, NDArray]] = []
        if self._may_overflow:
            self._allocate_backups()

    def back_up(self) -> None:
        for current, backup in self._backups:
            current.copyto(backup)
            # A compiled pass declares only that it reads the statistics. This write makes it wait.
            mx.nd.identity(current, out=current)

    def latest_clip(self) -> float:
        """Give the factor that clipped the latest gradients, or 1 if they were not finite."""
        if self._latest.clip is None:
            return 1
        return float(self._latest.clip.asscalar()) or 1

    def _apply(self, update: Update, check: GradientCheck) -> None:
        for replica in self._replicas:
            replica.optimizer.update(update, check)
        if self._settings.ema_decay:
            self._move_ema(ema_share(self._settings.ema_decay, update.number))
        if self._may_overflow:
            is_finite = {one.context: check.is_finite.as_in_context(one.context) for one in self._replicas}
            for current, backup in self._backups:
                mx.nd.where(is_finite[current.context], current, backup, out=current)

    def _measure_gradients(self) -> tuple[NDArray, NDArray]:
        squares = self._gradient_squares.queue()
        return squares, mx.nd.all_finite(squares)

    def _lars_trust(self, sizes: NDArray, rescale: float, clip: NDArray | None) -> NDArray:
        if clip is not None:
            sizes = sizes * clip.square()
        # The operator gives 1 for a weight of 0, so biases and norms get plain SGD.
        weight_squares = self._weight_squares.queue() * self._is_matrix
        options = {"eta": self._settings.lars_trust, "eps": 0, "rescale_grad": rescale}
        return mx.nd.multi_lars(sizes.ones_like(), weight_squares, sizes, self._weight_decays, **options)

    def _clip_factor(self, sizes: NDArray, rescale: float, limit: float) -> NDArray:
        total_norm = sizes.sum().sqrt() * rescale
        return mx.nd.minimum(limit / total_norm, 1)

    def _download_norms(self, sizes: NDArray) -> QueuedNorms:
        return lambda: dict(zip(self._first.gradients.named, np.sqrt(sizes.asnumpy()).tolist(), strict=True))

    def _scalar(self, number: float) -> NDArray:
        return mx.nd.full(1, number, self._context)

    def _where(self, condition: NDArray, if_true: NDArray, if_false: NDArray) -> NDArray:
        return mx.nd.where(condition, if_true, if_false)

    def _start_ema(self) -> None:
        for source in (self._first.weights, self._first.statistics):
            ema = Buckets(source.layout, self._context)
            self.ema |= ema.named
            for current, average in zip(source.flat, ema.flat, strict=True):
                current.copyto(average)
                self._ema_moves.append((average, InPlace("sgd_update", (average, current), ("lr", "wd"))))

    def _move_ema(self, share: float) -> None:
        if self._first.statistics.flat and self._context.device_type == "cpu":
            # BatchNorm's backward pass writes its statistics without telling MXNet's scheduler.
            mx.nd.waitall()
        for _, move in self._ema_moves:
            move(-share, -1)  # average += share * (current - average)

    def _allocate_backups(self) -> None:
        buffers = [average for average, _ in self._ema_moves]
        for replica in self._replicas:
            for buckets in (replica.weights, replica.statistics, *replica.optimizer.slots.values()):
                buffers += buckets.flat
        for buffer in buffers:
            row = buffer.reshape(1, -1)  # With one number as its condition, ``where`` chooses whole rows.
            self._backups.append((row, row.copy()))
