"""MXNet's fused update operators, each run on a whole stretch of a bucket.

``gluon.Trainer`` keys its state by position and saves it as a pickle, and costs more Python per step
than a small model's arithmetic.
"""

import math
from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

from train.config.settings import OPTIMIZERS, Recipe
from train.engines.mxnet.buckets import Buckets, Layout
from train.engines.recipe import ADAM_EPSILON, Rule, Update
from zoo.execution import InPlace
from zoo.runtime import Context, NDArray, mx


def _momentum(recipe: Recipe, _number: int) -> dict[str, float]:
    return {"momentum": recipe.momentum}


def _adam(recipe: Recipe, number: int) -> dict[str, float]:
    beta1, beta2 = recipe.betas
    of_variance = math.sqrt(1 - beta2**number)
    # MXNet's Adam adds epsilon before correcting the variance, and AdamW's paper after.
    epsilon = ADAM_EPSILON * (of_variance if recipe.optimizer == "adamw" else 1)
    return {
        "beta1": beta1,
        "beta2": beta2,
        "epsilon": epsilon,
        _ON_THE_RATE: of_variance / (1 - beta1**number),
    }


_ON_THE_RATE = "a factor on the rate"
# For each optimizer but LARS: MXNet's operator, and from the recipe and the update's number to its options
# besides lr, wd and rescale_grad
_OPERATORS = {
    "sgd": ("sgd_mom_update", _momentum),
    "nesterov": ("nag_mom_update", _momentum),
    "adam": ("adam_update", _adam),
    "adamw": ("adam_update", _adam),
}
# On the CPU, the multi-tensor operator makes each array cost as much as the largest.
_LARS_ARRAYS_A_CALL = {"cpu": 1, "gpu": 60}


class Parameters(NamedTuple):
    """One device's trainable arrays. The rules are in the order of the layout."""

    context: Context
    layout: Layout
    rules: Mapping[str, Rule]
    weights: Buckets
    gradients: Buckets


class _Stretch(NamedTuple):
    """Neighbours in a bucket that follow one rule."""

    rule: Rule
    update: InPlace
    shrink: InPlace


class Optimizer:
    """Updates one replica's weights from its gradients."""

    def __init__(self, recipe: Recipe, parameters: Parameters) -> None:
        self._recipe, self._parameters = recipe, parameters
        self.slots = {
            slot: Buckets(parameters.layout, parameters.context)
            for slot in OPTIMIZERS[recipe.optimizer].slots
        }
        self.state: dict[str, NDArray] = {
            f"{slot}:{name}": array
            for slot, buckets in self.slots.items()
            for name, array in buckets.named.items()
        }
        if recipe.optimizer == "lars":
            self._prepare_lars()
        else:
            self._stretches = self._find_stretches()

    def update(self, update: Update, trust: NDArray | None) -> None:
        """Queue one step. For LARS, ``trust`` holds a factor on each array's rate."""
        if trust is not None:
            self._update_by_lars(update, trust)
            return
        correction, options = self._options(update.number)
        for rule, step, shrink in self._stretches:
            rate, decay = update.rate * rule.lr_mult, rule.decay
            if decay and self._recipe.optimizer == "adamw":
                shrink(1 - rate * decay)
                decay = 0
            step(rate * correction, decay, update.rescale, *options.values())

    def _find_stretches(self) -> list[_Stretch]:
        _, layout, rules, weights, gradients = self._parameters
        operator, _ = _OPERATORS[self._recipe.optimizer]
        _, options = self._options(1)
        stretches = []
        for (_, rule), neighbours in groupby(layout, lambda name: (layout[name].bucket, rules[name])):
            names = list(neighbours)
            arrays = [one.span(names[0], names[-1]) for one in (weights, gradients, *self.slots.values())]
            step = InPlace(operator, arrays, ("lr", "wd", "rescale_grad", *options))
            stretches.append(_Stretch(rule, step, InPlace("_mul_scalar", arrays[:1], ["scalar"])))
        return stretches

    def _options(self, number: int) -> tuple[float, dict[str, float]]:
        """Give a factor on the rate, and the operator's further options."""
        _, options_of = _OPERATORS[self._recipe.optimizer]
        options = options_of(self._recipe, number)
        return options.pop(_ON_THE_RATE, 1), options

    def _prepare_lars(self) -> None:
        """Bind the one operator that reads each array's rate from the device."""
        context, layout, rules, weights, gradients = self._parameters
        self._multipliers = mx.nd.array([rule.lr_mult for rule in rules.values()], context)
        self._rates = mx.nd.zeros_like(self._multipliers)
        decays = mx.nd.array([rule.decay for rule in rules.values()], context)
        all_names, size = list(layout), _LARS_ARRAYS_A_CALL[context.device_type]
        self._lars_calls = []
        for start in range(0, len(all_names), size):
            names = all_names[start : start + size]
            own = slice(start, start + len(names))
            arrays = [one.named[name] for name in names for one in (weights, gradients, *self.slots.values())]
            call = InPlace(
                "preloaded_multi_sgd_mom_update",
                [*arrays, self._rates[own], decays[own]],
                ("num_weights", "momentum", "rescale_grad"),
                outputs=[weights.named[name] for name in names],
            )
            self._lars_calls.append((len(names), call))

    def _update_by_lars(self, update: Update, trust: NDArray) -> None:
        mx.nd.elemwise_mul(self._multipliers * update.rate, trust, out=self._rates)
        for count, call in self._lars_calls:
            call(count, self._recipe.momentum, update.rescale)
