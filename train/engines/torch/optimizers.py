"""MXNet's update rules on PyTorch's fused kernels, with the same state, so that a run can change engines.

It calls the kernels itself: ``torch.optim`` would sort the tensors by device in each step, which takes as
long as a small model's update.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from train.config.settings import OPTIMIZERS, Recipe
from train.engines.recipe import ADAM_EPSILON, LAMB_EPSILON, Rule, Update, rule_for
from train.engines.torch.guard import Verdict, norms_of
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


class _Step(NamedTuple):
    """What a rule needs for one group. It must read no value of a tensor, which would wait for the device."""

    # Times ``rescale`` and ``clip``, they are those of the mean loss. A rule leaves them as they are, or
    # has a fused kernel divide them by the group's ``divisor``.
    gradients: list[Tensor]
    rate: float
    decay: float
    rescale: float
    clip: Tensor | None
    # From 1
    number: int
    # 1 if the gradients are not finite. The weights and the slots must then stay as they are.
    failed: Tensor | None


class Optimizer:
    def __init__(self, recipe: Recipe, variables: list[Node], weights: dict[str, Tensor]) -> None:
        self._recipe = recipe
        self.rules = [rule_for(recipe, variable, weights[variable.name].ndim) for variable in variables]
        names, slots = [variable.name for variable in variables], OPTIMIZERS[recipe.optimizer].slots
        self.state = {f"{slot}:{name}": torch.zeros_like(weights[name]) for name in names for slot in slots}
        alike = defaultdict(list)
        for place, rule in enumerate(self.rules):
            is_trusted = recipe.optimizer == "lars" and rule.is_matrix
            alike[rule.lr_mult, rule.decay, is_trusted].append(place)
        self._groups = [
            _Group(
                self.rules[places[0]],
                places,
                [weights[names[place]] for place in places],
                [[self.state[f"{slot}:{names[place]}"] for place in places] for slot in slots],
                weights[names[0]].detach().new_ones(()),
                is_trusted,
            )
            for (_, _, is_trusted), places in alike.items()
        ]

    @torch.no_grad()
    def update(self, update: Update, verdict: Verdict | None) -> None:
        """Queue one step. The kernels leave all as it is if the verdict is against it."""
        failed = None if verdict is None else (~verdict.passed).float()
        for group in self._groups:
            gradients: list[Any] = [weight.grad for weight in group.weights]
            rate, clip = update.rate * group.rule.lr_mult, None if verdict is None else verdict.clip
            step = _Step(gradients, rate, group.rule.decay, update.rescale, clip, update.number, failed)
            if group.is_trusted and verdict is not None:
                directions = _lars_directions(group, gradients, update.rescale, verdict)
                step = step._replace(gradients=directions, decay=0, rescale=1, clip=None)
            _RULES[self._recipe.optimizer](self._recipe, group, step)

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


def _sgd(recipe: Recipe, group: _Group, step: _Step) -> None:
    """Take a step of SGD with momentum.

    MXNet's momentum sums past steps, each at its own rate, and PyTorch's sums past gradients. So the rate
    goes into the gradients and the decay, and the kernel adds the result to the weights.
    """
    _multiply_gradients(group, -step.rate * step.rescale, step.clip)
    velocities: list[Any] = group.slots[0]
    is_nesterov, decay = recipe.optimizer == "nesterov" and recipe.momentum > 0, -step.rate * step.decay
    moves = torch._foreach_neg(group.weights) if is_nesterov and decay else None
    _FUSED_SGD(
        group.weights,
        step.gradients,
        velocities if recipe.momentum else [],
        momentum=recipe.momentum,
        nesterov=is_nesterov,
        weight_decay=decay,
        grad_scale=group.divisor,
        found_inf=step.failed,
    )
    if moves:  # MXNet takes the momentum's decay term from the updated weights.
        torch._foreach_add_(moves, group.weights)
        torch._foreach_add_(velocities, moves, alpha=decay)


def _adam(recipe: Recipe, group: _Group, step: _Step) -> None:
    kernel, epsilon = torch._fused_adamw_, ADAM_EPSILON
    if recipe.optimizer == "adam":  # MXNet's adds epsilon before correcting the variance.
        kernel, epsilon = torch._fused_adam_, ADAM_EPSILON / math.sqrt(1 - recipe.betas[1] ** step.number)
    _run_adam(partial(kernel, group.weights, eps=epsilon), recipe, group, step)


def _lamb(recipe: Recipe, group: _Group, step: _Step) -> None:
    """Take AdamW's step, scaled to each array's own length. One without decay gets it unscaled."""
    moves = list(torch._foreach_mul(group.weights, -step.decay))
    kernel = partial(torch._fused_adamw_, moves, eps=LAMB_EPSILON)
    _run_adam(kernel, recipe, group, step._replace(rate=1, decay=0))
    rates = group.divisor.new_full((len(moves),), step.rate)
    if step.decay:
        own, moved = norms_of(group.weights), norms_of(moves)
        rates *= torch.where((own > 0) & (moved > 0), own / moved, 1)
    if step.failed is not None:
        rates *= 1 - step.failed
    torch._foreach_mul_(moves, rates.unbind())
    torch._foreach_add_(group.weights, moves)


def _run_adam(kernel: Callable[..., None], recipe: Recipe, group: _Group, step: _Step) -> None:
    """Run one of Adam's kernels, which has been given the arrays to move and its epsilon."""
    _multiply_gradients(group, step.rescale, step.clip)
    beta1, beta2 = recipe.betas
    means, variances = group.slots
    kernel(
        step.gradients,
        means,
        variances,
        [],
        [torch.full_like(group.divisor, step.number)] * len(means),
        lr=step.rate,
        beta1=beta1,
        beta2=beta2,
        weight_decay=step.decay,
        amsgrad=False,
        maximize=False,
        grad_scale=group.divisor,
        found_inf=step.failed,
    )


_RULES = {"sgd": _sgd, "nesterov": _sgd, "lars": _sgd, "adam": _adam, "adamw": _adam, "lamb": _lamb}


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
