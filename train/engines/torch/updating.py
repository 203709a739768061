"""The update on PyTorch, whose fused kernels skip a step that overflowed by themselves."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from train.config.settings import Settings
from train.engines.torch.optimizers import TorchOptimizer, norms_of
from train.engines.updating import GradientCheck, QueuedNorms, Update, Updater, ema_share
from zoo.graph.node import Node
from zoo.runtime.pytorch import Device


class TorchUpdater(Updater):
    def __init__(
        self,
        tensors: dict[str, Any],
        trainable: list[Node],
        statistics: list[str],
        settings: Settings,
        device: Device,
    ) -> None:
        super().__init__(settings)
        self.tensors, self._device = tensors, device
        self._names = [variable.name for variable in trainable]
        self.weights: list[Tensor] = [tensors[name] for name in self._names]
        self.optimizer = TorchOptimizer(settings, trainable, tensors)
        self.optimizer_state = self.optimizer.state
        weight_decays = [rule.weight_decay for rule in self.optimizer.rules]
        self._weight_decays = torch.tensor(weight_decays, device=device.torch)
        # Most steps ask for the numbers of the step before.
        self._on_device = lru_cache(8)(partial(torch.full, (), dtype=torch.float32, device=device.torch))
        if settings.ema_decay:
            self.ema = {name: tensors[name].detach().clone() for name in [*self._names, *statistics]}
        # The forward pass changes BatchNorm's statistics before any gradient is known.
        self._backed_up = [tensors[name] for name in statistics if self._may_overflow]
        if self._backed_up:
            self._backup = torch.cat(self._backed_up)
            self._backup_pieces = list(self._backup.split([len(one) for one in self._backed_up]))

    def back_up(self) -> None:
        if self._backed_up:
            torch.cat(self._backed_up, out=self._backup)

    @torch.no_grad()
    def _apply(self, update: Update, check: GradientCheck) -> None:
        self.optimizer.update(update, check)
        if self._backed_up:
            torch.where(check.is_finite, torch.cat(self._backed_up), self._backup, out=self._backup)
            torch._foreach_copy_(self._backed_up, self._backup_pieces)
        if self._settings.ema_decay:
            self._move_ema(ema_share(self._settings.ema_decay, update.number))

    def _measure_gradients(self) -> tuple[Tensor, Tensor]:
        norms = norms_of([weight.grad for weight in self.weights])
        return norms, norms.isfinite().all()

    def _lars_trust(self, sizes: Tensor, rescale: float, clip: Tensor | None) -> Tensor:
        sizes = sizes * rescale
        if clip is not None:
            sizes = sizes * clip
        weight_norms = norms_of(self.weights)
        ratios = self._settings.lars_trust * weight_norms / (sizes + self._weight_decays * weight_norms)
        return torch.where((weight_norms > 0) & (sizes > 0), ratios, 1).float()

    def _clip_factor(self, sizes: Tensor, rescale: float, limit: float) -> Tensor:
        total_norm = torch.linalg.vector_norm(sizes * rescale)
        return (limit / total_norm).clamp(max=1).float()

    def _download_norms(self, sizes: Tensor) -> QueuedNorms:
        fetch = self._device.download(sizes)
        return lambda: dict(zip(self._names, fetch().tolist(), strict=True))

    def _scalar(self, number: float) -> Tensor:
        return self._on_device(number)

    def _where(self, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
        return torch.where(condition, if_true, if_false)

    def _move_ema(self, share: float) -> None:
        averages, current = list(self.ema.values()), [self.tensors[name] for name in self.ema]
        if not self._may_overflow:
            torch._foreach_lerp_(averages, current, share)
            return
        moves = list(torch._foreach_sub(current, averages))
        torch._foreach_mul_(moves, self.choose(share, 0))
        torch._foreach_add_(averages, moves)
