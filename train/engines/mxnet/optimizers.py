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
from train.engines.mxnet.squares import Squares
from train.engines.recipe import ADAM_EPSILON, LAMB_EPSILON, Rule, Update
from zoo.execution import InPlace
from zoo.runtime import Context, NDArray, mx


def _momentum(recipe: Recipe, _number: int) -> dict[str, float]:
    return {"momentum": recipe.momentum}


def _adam(recipe: Recipe, number: int) -> dict[str, float]:
    beta1, beta2 = recipe.betas
    of_variance = math.sqrt(1 - beta2**number)
    # MXNet's Adam adds epsilon before correcting the variance, and AdamW's paper after.
    epsilon = LAMB_EPSILON if recipe.optimizer == "lamb" else ADAM_EPSILON
    if recipe.optimizer != "adam":
        epsilon *= of_variance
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
    "lamb": ("adam_update", _adam),
}
# On the CPU, the multi-tensor operator makes each array cost as much as the largest.
_ARRAYS_A_CALL = {"cpu": 1, "gpu": 60}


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
    # Writes the weights, times a number, to what ``update`` then moves
    scale: InPlace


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
        # LAMB lets Adam move a scratch array, and then adds that to the weights at a rate for each layer.
        is_lamb = recipe.optimizer == "lamb"
        self._moved = Buckets(parameters.layout, parameters.context) if is_lamb else parameters.weights
        self._stretches = [] if recipe.optimizer == "lars" else self._find_stretches()
        if recipe.optimizer == "lars":
            self._own_rates = _OwnRates(parameters, parameters.gradients, self.slots["momentum"])
        if is_lamb:
            self._own_rates = _OwnRates(parameters, self._moved, None)
            measured = [*parameters.weights.named.values(), *self._moved.named.values()]
            self._squares = Squares(measured, parameters.context)

    def update(self, update: Update, trust: NDArray | None) -> None:
        """Queue one step. For LARS, ``trust`` holds a factor on each array's rate."""
        if trust is not None:
            self._own_rates.step(update.rate, trust, update.rescale, self._recipe.momentum)
            return
        correction, options = self._options(update.number)
        for rule, step, scale in self._stretches:
            rate, decay = update.rate * rule.lr_mult, rule.decay
            if self._recipe.optimizer == "lamb":
                scale(-decay)
                rate, decay = 1, 0
            elif decay and self._recipe.optimizer == "adamw":
                scale(1 - rate * decay)
                decay = 0
            step(rate * correction, decay, update.rescale, *options.values())
        if self._recipe.optimizer == "lamb":
            self._own_rates.step(update.rate, self._lamb_trust(), -1)

    def _lamb_trust(self) -> NDArray:
        """Make each array's step proportional to its weights. One without decay gets AdamW's step."""
        own, moved = self._squares.queue().reshape(2, -1)
        is_trusted = (own > 0) * (moved > 0) * (self._own_rates.decays > 0)
        return mx.nd.where(is_trusted, (own / moved).sqrt(), mx.nd.ones_like(own))

    def _find_stretches(self) -> list[_Stretch]:
        _, layout, rules, weights, gradients = self._parameters
        operator, _ = _OPERATORS[self._recipe.optimizer]
        _, options = self._options(1)
        stretches = []
        for (_, rule), neighbours in groupby(layout, lambda name: (layout[name].bucket, rules[name])):
            names = list(neighbours)
            ends = names[0], names[-1]
            arrays = [one.span(*ends) for one in (self._moved, gradients, *self.slots.values())]
            step = InPlace(operator, arrays, ("lr", "wd", "rescale_grad", *options))
            source = arrays[0] if self._moved is weights else weights.span(*ends)
            stretches.append(_Stretch(rule, step, InPlace("_mul_scalar", [source], ["scalar"], arrays[:1])))
        return stretches

    def _options(self, number: int) -> tuple[float, dict[str, float]]:
        """Give a factor on the rate, and the operator's further options."""
        _, options_of = _OPERATORS[self._recipe.optimizer]
        options = options_of(self._recipe, number)
        return options.pop(_ON_THE_RATE, 1), options


class _OwnRates:
    """SGD by the one operator that reads each array's rate from the device. Only momentum brings decay."""

    def __init__(self, parameters: Parameters, gradients: Buckets, momentum: Buckets | None) -> None:
        context, layout, rules, weights, _ = parameters
        self._multipliers = mx.nd.array([rule.lr_mult for rule in rules.values()], context)
        self._rates = mx.nd.zeros_like(self._multipliers)
        self.decays = mx.nd.array([rule.decay for rule in rules.values()], context)
        operator, options = "preloaded_multi_sgd_update", ["num_weights", "rescale_grad"]
        read, decays = [weights, gradients], mx.nd.zeros_like(self.decays)
        if momentum:
            operator, options = "preloaded_multi_sgd_mom_update", [*options, "momentum"]
            read, decays = [*read, momentum], self.decays
        all_names, size = list(layout), _ARRAYS_A_CALL[context.device_type]
        self._calls = []
        for start in range(0, len(all_names), size):
            names = all_names[start : start + size]
            own = slice(start, start + len(names))
            arrays = [one.named[name] for name in names for one in read]
            outputs = [weights.named[name] for name in names]
            call = InPlace(operator, [*arrays, self._rates[own], decays[own]], options, outputs)
            self._calls.append((len(names), call))

    def step(self, rate: float, trust: NDArray, rescale: float, *momentum: float) -> None:
        mx.nd.elemwise_mul(self._multipliers * rate, trust, out=self._rates)
        for count, call in self._calls:
            call(count, rescale, *momentum)
