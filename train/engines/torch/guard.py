"""Judges a step's gradients on the device, so that the host need not wait for them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from train.config.settings import Recipe
from train.engines.recipe import Rule


class Verdict(NamedTuple):
    # Each gradient's norm, as the backward pass left it
    norms: Tensor
    # Whether all are finite
    passed: Tensor
    # What to multiply the gradients by
    clip: Tensor | None
    # LARS's factor on each array's rate
    trust: Tensor | None


class Guard:
    def __init__(self, recipe: Recipe, weights: list[Tensor], rules: Sequence[Rule]) -> None:
        self._recipe, self._weights = recipe, weights
        self._decays = torch.tensor([rule.decay for rule in rules], device=weights[0].device)

    @torch.no_grad()
    def judge(self, gradients: list[Tensor], rescale: float) -> Verdict:
        """Queue the judging of gradients that have yet to be multiplied by ``rescale``."""
        norms = norms_of(gradients)
        sizes = norms * rescale
        clip = trust = None
        if self._recipe.clip_norm:
            clip = (self._recipe.clip_norm / torch.linalg.vector_norm(sizes)).clamp(max=1).float()
            sizes = sizes * clip
        if self._recipe.optimizer == "lars":
            trust = self._trust(sizes)
        return Verdict(norms, norms.isfinite().all(), clip, trust)

    def _trust(self, gradient_norms: Tensor) -> Tensor:
        """Make each layer's step proportional to its weights."""
        weight_norms = norms_of(self._weights)
        ratios = self._recipe.lars_trust * weight_norms / (gradient_norms + self._decays * weight_norms)
        return torch.where((weight_norms > 0) & (gradient_norms > 0), ratios, 1).float()


class Rollback:
    """Takes back what a step did to BatchNorm's statistics, if the device finds that it overflowed."""

    def __init__(self, statistics: list[Tensor]) -> None:
        self._statistics = statistics
        self._kept = torch.cat(statistics)
        self._pieces = list(self._kept.split([len(one) for one in statistics]))

    def remember(self) -> None:
        torch.cat(self._statistics, out=self._kept)

    def undo_unless(self, passed: Tensor) -> None:
        torch.where(passed, torch.cat(self._statistics), self._kept, out=self._kept)
        torch._foreach_copy_(self._statistics, self._pieces)


def norms_of(arrays: list[Tensor]) -> Tensor:
    """Give each array's norm. The CPU's sum in float32 loses digits on a large layer."""
    return torch.stack(torch._foreach_norm(arrays, 2, torch.float64 if arrays[0].is_cpu else None))
