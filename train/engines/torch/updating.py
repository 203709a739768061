"""The update of one device: clipping, the optimizer, the average, and dropping a step that overflowed."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from train.config.settings import Settings
from train.engines.base import QueuedNorms
from train.engines.recipe import Update, average_share, needs_norms
from train.engines.torch.guard import Guard, Rollback, Verdict
from train.engines.torch.optimizers import Optimizer
from zoo.graph.node import Node
from zoo.runtime.pytorch import Device


class Updater:
    def __init__(
        self,
        arrays: dict[str, Any],
        trainable: list[Node],
        statistics: list[str],
        settings: Settings,
        device: Device,
    ) -> None:
        self.arrays, self._device, self._decay = arrays, device, settings.ema_decay
        self._names = [variable.name for variable in trainable]
        self.weights: list[Tensor] = [arrays[name] for name in self._names]
        self.optimizer = Optimizer(settings, trainable, arrays)
        self._guard = Guard(settings, self.weights, self.optimizer.rules) if needs_norms(settings) else None
        self._verdict: Verdict | None = None
        # Most steps ask for the numbers of the step before.
        self._on_device = lru_cache(8)(partial(torch.full, (), dtype=torch.float32, device=device.torch))
        self._may_drop_steps = settings.precision == "float16"
        self._rollback = None
        if self._may_drop_steps and statistics:
            self._rollback = Rollback([arrays[name] for name in statistics])
        self.average: dict[str, Tensor] = {}
        if self._decay:
            self.average = {name: arrays[name].detach().clone() for name in [*self._names, *statistics]}

    def remember(self) -> None:
        """Queue a copy of what the coming forward pass will change."""
        if self._rollback:
            self._rollback.remember()

    def choose(self, if_passed: float, if_overflowed: float) -> Tensor:
        """Let the device pick a number by how the latest step went."""
        first = self._on_device(if_passed)
        if self._verdict is None or if_passed == if_overflowed:
            return first
        return torch.where(self._verdict.passed, first, self._on_device(if_overflowed))

    @torch.no_grad()
    def queue(self, update: Update) -> QueuedNorms | None:
        if not self._guard:
            self.optimizer.update(update, None)
            self._update_average(update.number)
            return None
        gradients: list[Any] = [weight.grad for weight in self.weights]
        verdict = self._verdict = self._guard.judge(gradients, update.rescale)
        fetch = self._device.download(verdict.norms)
        self.optimizer.update(update, verdict)
        if self._rollback:
            self._rollback.undo_unless(verdict.passed)
        self._update_average(update.number)
        return lambda: dict(zip(self._names, fetch().tolist(), strict=True))

    def _update_average(self, number: int) -> None:
        if not self._decay:
            return
        share = average_share(self._decay, number)
        averages, sources = list(self.average.values()), [self.arrays[name] for name in self.average]
        if not self._may_drop_steps:
            torch._foreach_lerp_(averages, sources, share)
            return
        moves = list(torch._foreach_sub(sources, averages))
        torch._foreach_mul_(moves, self.choose(share, 0))
        torch._foreach_add_(averages, moves)
