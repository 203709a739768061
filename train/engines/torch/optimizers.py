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
from train.engines.updating import ADAM_EPSILON, LAMB_EPSILON, GradientCheck, Rule, Update, rule_for
from zoo.graph.node import Node

_FUSED_SGD = partial(torch._fused_sgd_, lr=-1.0, dampening=0, maximize=False, is_first_step=False)


@dataclass
class _ParameterGroup:
    """Parameters that one kernel updates."""

    rule: Rule
    # Their places among all trainable weights
    places: list[int]
    weights: list[Tensor]
    slots: list[list[Tensor]]
    # The kernel divides the gradients by it, and stores the result.
    divisor: Tensor
    # Whether LARS sets each one's learning rate
    is_trusted: bool


class _GroupStep(NamedTuple):
    """What a rule needs for one group. It must read no value of a tensor, which would wait for the device."""

    # Times ``rescale`` and ``clip``, they are those of the mean loss. A rule leaves them as they are, or
    # has a fused kernel divide them by the group's ``divisor``.
    gradients: list[Tensor]
    learning_rate: float
    weight_decay: float
    rescale: float
    clip: Tensor | None
    # From 1
    number: int
    # 1 if the gradients are not finite. The weights and the slots must then stay as they are.
    failed: Tensor | None


class TorchOptimizer:
    def __init__(self, recipe: Recipe, variables: list[Node], weights: dict[str, Tensor]) -> None:
        self._recipe = recipe
        self.rules = [rule_for(recipe, variable, weights[variable.name].ndim) for variable in variables]
        names, slots = [variable.name for variable in variables], OPTIMIZERS[recipe.optimizer].slots
        self.state = {f"{slot}:{name}": torch.zeros_like(weights[name]) for name in names for slot in slots}
        alike = defaultdict(list)
        for place, rule in enumerate(self.rules):
            is_trusted = recipe.optimizer == "lars" and rule.is_matrix
            alike[rule.lr_mult, rule.weight_decay, is_trusted].append(place)
        self._groups = [
            _ParameterGroup(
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
    def update(self, update: Update, check: GradientCheck) -> None:
        """Queue one step. The kernels change nothing if the gradients are not finite."""
        failed = None
        if check.is_finite is not None:
            failed = (~check.is_finite).float()
        for group in self._groups:
            gradients: list[Any] = [weight.grad for weight in group.weights]
            learning_rate, weight_decay = update.learning_rate * group.rule.lr_mult, group.rule.weight_decay
            rescale, clip = update.rescale, check.clip
            if group.is_trusted:
                gradients = _lars_directions(group, gradients, rescale, check)
                weight_decay, rescale, clip = 0, 1, None
            step = _GroupStep(gradients, learning_rate, weight_decay, rescale, clip, update.number, failed)
            _RULES[self._recipe.optimizer](self._recipe, group, step)

    def undoing_factors(self) -> dict[int, float]:
        """Give, by place, what takes each gradient back to how the backward pass left it.

        A learning rate of 0 has left nothing of a gradient, and that one is missing.
        """
        factors: dict[int, float] = {}
        for group in self._groups:
            factor = 1.0 if group.is_trusted else float(group.divisor)
            if math.isfinite(factor):
                factors |= dict.fromkeys(group.places, factor)
        return factors


@torch.no_grad()
def norms_of(tensors: list[Any]) -> Tensor:
    """Give each tensor's norm. The CPU's sum in float32 loses digits on a large layer."""
    return torch.stack(torch._foreach_norm(tensors, 2, torch.float64 if tensors[0].is_cpu else None))


def _sgd(recipe: Recipe, group: _ParameterGroup, step: _GroupStep) -> None:
    """Take a step of SGD with momentum.

    MXNet's momentum sums past steps, each at its own learning rate, and PyTorch's sums past gradients. So the
    learning rate goes into the gradients and the weight decay, and the kernel adds the result to the weights.
    """
    _multiply_gradients(group, -step.learning_rate * step.rescale, step.clip)
    velocities: list[Any] = group.slots[0]
    is_nesterov = recipe.optimizer == "nesterov" and recipe.momentum > 0
    weight_decay = -step.learning_rate * step.weight_decay
    moves = None
    if is_nesterov and weight_decay:
        moves = torch._foreach_neg(group.weights)
    _FUSED_SGD(
        group.weights,
        step.gradients,
        velocities if recipe.momentum else [],
        momentum=recipe.momentum,
        nesterov=is_nesterov,
        weight_decay=weight_decay,
        grad_scale=group.divisor,
        found_inf=step.failed,
    )
    if moves:  # MXNet takes the momentum's weight decay from the updated weights.
        torch._foreach_add_(moves, group.weights)
        torch._foreach_add_(velocities, moves, alpha=weight_decay)


def _adam(recipe: Recipe, group: _ParameterGroup, step: _GroupStep) -> None:
    kernel, epsilon = torch._fused_adamw_, ADAM_EPSILON
    if recipe.optimizer == "adam":  # MXNet's adds epsilon before correcting the variance.
        kernel, epsilon = torch._fused_adam_, ADAM_EPSILON / math.sqrt(1 - recipe.betas[1] ** step.number)
    _run_adam(partial(kernel, group.weights, eps=epsilon), recipe, group, step)


def _lamb(recipe: Recipe, group: _ParameterGroup, step: _GroupStep) -> None:
    """Take AdamW's step, scaled to each layer's weights. A layer without weight decay gets it unscaled."""
    moves = list(torch._foreach_mul(group.weights, -step.weight_decay))
    kernel = partial(torch._fused_adamw_, moves, eps=LAMB_EPSILON)
    _run_adam(kernel, recipe, group, step._replace(learning_rate=1, weight_decay=0))
    learning_rates = group.divisor.new_full((len(moves),), step.learning_rate)
    if step.weight_decay:
        own, moved = norms_of(group.weights), norms_of(moves)
        learning_rates *= torch.where((own > 0) & (moved > 0), own / moved, 1)
    if step.failed is not None:
        learning_rates *= 1 - step.failed
    torch._foreach_mul_(moves, learning_rates.unbind())
    torch._foreach_add_(group.weights, moves)


def _run_adam(kernel: Callable[..., None], recipe: Recipe, group: _ParameterGroup, step: _GroupStep) -> None:
    """Run one of Adam's kernels, which has been given the tensors to move and its epsilon."""
    _multiply_gradients(group, step.rescale, step.clip)
    beta1, beta2 = recipe.betas
    means, variances = group.slots
    kernel(
        step.gradients,
        means,
        variances,
        [],
        [torch.full_like(group.divisor, step.number)] * len(means),
        lr=step.learning_rate,
        beta1=beta1,
        beta2=beta2,
        weight_decay=step.weight_decay,
        amsgrad=False,
        maximize=False,
        grad_scale=group.divisor,
        found_inf=step.failed,
    )


_RULES = {"sgd": _sgd, "nesterov": _sgd, "lars": _sgd, "adam": _adam, "adamw": _adam, "lamb": _lamb}


def _multiply_gradients(group: _ParameterGroup, factor: float, clip: Tensor | None) -> None:
    """Have the group's next kernel multiply its gradients by both."""
    group.divisor.fill_(1 / factor if abs(factor) > 1e-38 else math.inf)
    if clip is not None:
        group.divisor.div_(clip)


def _lars_directions(
    group: _ParameterGroup, gradients: list[Tensor], rescale: float, check: GradientCheck
) -> list[Tensor]:
    """Give each layer's gradient with its weight decay, times its trust."""
    directions = list(torch._foreach_mul(gradients, rescale))
    if check.clip is not None:
        torch._foreach_mul_(directions, check.clip)
    torch._foreach_add_(directions, group.weights, alpha=group.rule.weight_decay)
    trust = check.trust.unbind()
    torch._foreach_mul_(directions, [trust[place] for place in group.places])
    return directions
