"""The update of all replicas: clipping, the optimizer, the average, and dropping a step that overflowed."""

from collections.abc import Sequence

import numpy as np

from train.config.settings import Settings
from train.engines.base import QueuedNorms
from train.engines.mxnet.buckets import Buckets
from train.engines.mxnet.guard import Guard, Rollback, Verdict
from train.engines.mxnet.replica import Replica
from train.engines.recipe import Update, average_share, needs_norms
from zoo.execution import InPlace
from zoo.runtime import NDArray, mx


class Updater:
    def __init__(self, replicas: Sequence[Replica], settings: Settings) -> None:
        self._replicas, self._first, self._decay = replicas, replicas[0], settings.ema_decay
        self._guard = Guard(settings, self._first.parameters) if needs_norms(settings) else None
        self._verdict: Verdict | None = None
        self.average: dict[str, NDArray] = {}
        self._averages: list[Buckets] = []
        self._averaging: list[InPlace] = []
        if self._decay:
            self._start_average()
        self._rollbacks = {}
        if settings.precision == "float16":
            self._rollbacks = {replica: Rollback(self._changed_on(replica)) for replica in replicas}

    def remember(self) -> None:
        """Queue a copy of all that the coming step will change."""
        for rollback in self._rollbacks.values():
            rollback.remember()

    def choose(self, if_passed: float, if_overflowed: float) -> NDArray:
        """Let the device pick a number by how the latest step went."""
        first, second = (mx.nd.full(1, one, self._first.context) for one in (if_passed, if_overflowed))
        return first if self._verdict is None else mx.nd.where(self._verdict.passed, first, second)

    def queue(self, update: Update) -> QueuedNorms | None:
        if not self._guard:
            for replica in self._replicas:
                replica.optimizer.update(update, None)
            self._update_average(update.number)
            return None
        verdict = self._verdict = self._guard.judge(update.rescale)
        verdicts = {replica: verdict.on(replica.context) for replica in self._replicas}
        for replica, own in verdicts.items():
            if own.clip is not None:
                for gradients in replica.gradients.flat:
                    mx.nd.broadcast_mul(gradients, own.clip, out=gradients)
            replica.optimizer.update(update, own.trust)
        self._update_average(update.number)
        for replica, rollback in self._rollbacks.items():
            rollback.undo_unless(verdicts[replica].passed)
        names = self._first.gradients.named
        return lambda: dict(zip(names, np.sqrt(verdict.squares.asnumpy()).tolist(), strict=True))

    def latest_clip(self) -> float:
        """Give what the latest update multiplied the gradients by. It is 0 only if they were not finite."""
        if self._verdict is None or self._verdict.clip is None:
            return 1
        return float(self._verdict.clip.asscalar()) or 1

    def _start_average(self) -> None:
        for source in self._first.buckets:
            average = Buckets(source.layout, self._first.context)
            for followed, following in zip(source.flat, average.flat, strict=True):
                followed.copyto(following)
                self._averaging.append(InPlace("sgd_update", (following, followed), ("lr", "wd")))
            self._averages.append(average)
            self.average |= average.named

    def _update_average(self, number: int) -> None:
        if not self._decay:
            return
        _, statistics = self._first.buckets
        if statistics.flat and self._first.context.device_type == "cpu":
            # BatchNorm's backward pass writes its statistics without telling MXNet's scheduler.
            mx.nd.waitall()
        for move in self._averaging:
            move(-average_share(self._decay, number), -1)  # average += share * (source - average)

    def _changed_on(self, replica: Replica) -> list[NDArray]:
        changed = [*replica.buckets, *replica.optimizer.slots.values()]
        if replica is self._first:
            changed += self._averages
        return [buffer for buckets in changed for buffer in buckets.flat]
