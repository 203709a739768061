"""MXNet's update rules on PyTorch's fused kernels, with the same state, so that a run can change engines.

It calls the kernels itself: ``torch.optim`` would sort the tensors by device in each step, which takes as
long as a small model's update.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from train.config.settings import Recipe
from train.engines.recipe import ADAM_EPSILON, Rule, Update, is_adam, rule_for, state_slots
from train.engines.torch.guard import Verdict
from zoo.graph.node import Node

_FUSED_SGD = partial(torch._fused_sgd_, lr=-1.0, dampening=0, maximize=False, is_first_step=False)


@dataclass
class _Group:
    """Parameters that one kernel updates."""

    rule: Rule
    # Their places among all trainable arrays
    places: list[int]
    weights: list[Tensor]
    slots: list[list[Tensor]]
    # The kernel divides the gradients by it, and stores the result.
    divisor: Tensor
    # Whether LARS sets each one's rate
    is_trusted: bool


class Optimizer:
    def __init__(self, recipe: Recipe, variables: list[Node], weights: dict[str, Tensor]) -> None:
        self._recipe = recipe
        self.rules = [rule_for(recipe, variable, weights[variable.name].ndim) for variable in variables]
        names, slots = [variable.name for variable in variables], state_slots(recipe)
        self.state = {f"{slot}:{name}": torch.zeros_like(weights[name]) for name in names for slot in slots}
        alike = defaultdict(list)
        for place, rule in enumerate(self.rules):
            is_trusted = recipe.optimizer == "lars" and rule.is_matrix
            alike[rule.lr_mult, rule.decay, is_trusted].append(place)
        self._number = weights[names[0]].detach().new_ones(())
        self._groups = [
            _Group(
                self.rules[places[0]],
                places,
                [weights[names[place]] for place in places],
                [[self.state[f"{slot}:{names[place]}"] for place in places] for slot in slots],
                self._number.clone(),
                is_trusted,
            )
            for (_, _, is_trusted), places in alike.items()
        ]

    @torch.no_grad()
    def update(self, update: Update, verdict: Verdict | None) -> None:
        """Queue one step. The kernels leave all as it is if the verdict is against it."""
        failed = None if verdict is None else (~verdict.passed).float()
        for group in self._groups:
            rate, decay = update.rate * group.rule.lr_mult, group.rule.decay
            gradients: list[Any] = [weight.grad for weight in group.weights]
            rescale, clip = update.rescale, None if verdict is None else verdict.clip
            if group.is_trusted and verdict is not None:
                gradients = _lars_directions(group, gradients, rescale, verdict)
                rescale, clip, decay = 1, None, 0
            if is_adam(self._recipe):
                _multiply_gradients(group, rescale, clip)
                self._adam(group, gradients, rate, update.number, failed)
            else:
                _multiply_gradients(group, -rate * rescale, clip)
                self._sgd(group, gradients, -rate * decay, failed)

    def undoing_factors(self) -> dict[int, float]:
        """Give, by place, what takes each gradient back to how the backward pass left it.

        A rate of 0 has left nothing of a gradient, and that one is missing.
        """
        factors: dict[int, float] = {}
        for group in self._groups:
            factor = 1.0 if group.is_trusted else float(group.divisor)
            if math.isfinite(factor):
                factors |= dict.fromkeys(group.places, factor)
        return factors

    def _sgd(self, group: _Group, steps: list[Tensor], decay: float, failed: Tensor | None) -> None:
        """MXNet's momentum sums past steps, each at its own rate, and PyTorch's sums past gradients.

        So the rate has gone into the gradients and the decay, and the kernel adds the result to the weights.
        """
        momentum = self._recipe.momentum
        velocities: list[Any] = group.slots[0]
        is_nesterov = self._recipe.optimizer == "nesterov" and momentum > 0
        moves = torch._foreach_neg(group.weights) if is_nesterov and decay else None
        _FUSED_SGD(
            group.weights,
            steps,
            velocities if momentum else [],
            momentum=momentum,
            nesterov=is_nesterov,
            weight_decay=decay,
            grad_scale=group.divisor,
            found_inf=failed,
        )
        if moves:  # MXNet takes the momentum's decay term from the updated weights.
            torch._foreach_add_(moves, group.weights)
            torch._foreach_add_(velocities, moves, alpha=decay)

    def _adam(
        self, group: _Group, gradients: list[Tensor], rate: float, number: int, failed: Tensor | None
    ) -> None:
        beta1, beta2 = self._recipe.betas
        kernel, epsilon = torch._fused_adamw_, ADAM_EPSILON
        if self._recipe.optimizer == "adam":  # MXNet's adds epsilon before correcting the variance.
            kernel, epsilon = torch._fused_adam_, ADAM_EPSILON / math.sqrt(1 - beta2**number)
        means, variances = group.slots
        kernel(
            group.weights,
            gradients,
            means,
            variances,
            [],
            [self._number.fill_(number)] * len(gradients),
            lr=rate,
            beta1=beta1,
            beta2=beta2,
            weight_decay=group.rule.decay,
            eps=epsilon,
            amsgrad=False,
            maximize=False,
            grad_scale=group.divisor,
            found_inf=failed,
        )


def _multiply_gradients(group: _Group, factor: float, clip: Tensor | None) -> None:
    """Have the group's next kernel multiply its gradients by both."""
    group.divisor.fill_(1 / factor if abs(factor) > 1e-38 else math.inf)
    if clip is not None:
        group.divisor.div_(clip)


def _lars_directions(
    group: _Group, gradients: list[Tensor], rescale: float, verdict: Verdict
) -> list[Tensor]:
    """Give each layer's gradient with its decay, times its trust."""
    assert verdict.trust is not None
    directions = list(torch._foreach_mul(gradients, rescale))
    if verdict.clip is not None:
        torch._foreach_mul_(directions, verdict.clip)
    torch._foreach_add_(directions, group.weights, alpha=group.rule.decay)
    trust = verdict.trust.unbind()
    torch._foreach_mul_(directions, [trust[place] for place in group.places])
    return directions
