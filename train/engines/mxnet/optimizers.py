"""MXNet's fused update operators, each run on a whole stretch of a bucket.

``gluon.Trainer`` keys its state by position and saves it as a pickle, and costs more Python per step
than a small model's arithmetic.
"""

import math
from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

from train.config.settings import OPTIMIZERS, Recipe
from train.engines.mxnet.squares import Squares
from train.engines.updating import ADAM_EPSILON, LAMB_EPSILON, GradientCheck, Rule, Update
from zoo.execution import InPlace
from zoo.execution.buckets import Buckets
from zoo.execution.training import DeviceModel
from zoo.runtime import NDArray, mx

# A factor on the learning rate, and an operator's options besides lr, wd and rescale_grad
_StepOptions = tuple[float, dict[str, float]]


def _momentum(recipe: Recipe, _number: int) -> _StepOptions:
    return 1, {"momentum": recipe.momentum}


def _adam(recipe: Recipe, number: int) -> _StepOptions:
    beta1, beta2 = recipe.betas
    variance_correction = math.sqrt(1 - beta2**number)
    epsilon = LAMB_EPSILON if recipe.optimizer == "lamb" else ADAM_EPSILON
    # MXNet's Adam adds epsilon before correcting the variance, and AdamW's paper after.
    if recipe.optimizer != "adam":
        epsilon *= variance_correction
    return variance_correction / (1 - beta1**number), {"beta1": beta1, "beta2": beta2, "epsilon": epsilon}


# For each optimizer but LARS: MXNet's operator, and the function that gives its options in an update
_OPERATORS = {
    "sgd": ("sgd_mom_update", _momentum),
    "nesterov": ("nag_mom_update", _momentum),
    "adam": ("adam_update", _adam),
    "adamw": ("adam_update", _adam),
    "lamb": ("adam_update", _adam),
}
# On the CPU, the multi-tensor operator makes each tensor cost as much as the largest.
_TENSORS_A_CALL = {"cpu": 1, "gpu": 60}


class _Stretch(NamedTuple):
    """Neighbours in a bucket that follow one rule."""

    rule: Rule
    update: InPlace
    # Writes the weights, times a number, to what ``update`` then moves
    scale: InPlace


class MXNetOptimizer:
    """Updates one replica's weights from its gradients."""

    def __init__(self, recipe: Recipe, model: DeviceModel, rules: Mapping[str, Rule]) -> None:
        layout, context = model.weights.layout, model.context
        self._recipe, self._gradients, self._context = recipe, model.gradients, context
        self.rules = {name: rules[name] for name in layout}
        self.slots = {slot: Buckets(layout, context) for slot in OPTIMIZERS[recipe.optimizer].slots}
        self.state: dict[str, NDArray] = {}
        for slot, buckets in self.slots.items():
            self.state |= {f"{slot}:{name}": tensor for name, tensor in buckets.named.items()}
        if recipe.optimizer == "lars":
            self._layerwise = _LayerwiseSgd(model, self.rules, model.gradients, self.slots["momentum"])
        elif recipe.optimizer == "lamb":
            # Adam moves a scratch tensor, which is then added to the weights at each layer's learning rate.
            moves = Buckets(layout, context)
            self._stretches = self._find_stretches(model.weights, moves)
            self._layerwise = _LayerwiseSgd(model, self.rules, moves, None)
            self._squares = Squares([*model.weights.named.values(), *moves.named.values()], context)
        else:
            self._stretches = self._find_stretches(model.weights, model.weights)

    def update(self, update: Update, check: GradientCheck) -> None:
        """Queue one step. The check may lie on another device."""
        optimizer = self._recipe.optimizer
        if check.clip is not None:
            clip = check.clip.as_in_context(self._context)
            for gradients in self._gradients.flat:
                mx.nd.broadcast_mul(gradients, clip, out=gradients)
        if optimizer == "lars":
            trust = check.trust.as_in_context(self._context)
            self._layerwise.step(update.learning_rate, trust, update.rescale, self._recipe.momentum)
            return
        _, options_of = _OPERATORS[optimizer]
        correction, options = options_of(self._recipe, update.number)
        for rule, step, scale in self._stretches:
            learning_rate, weight_decay = update.learning_rate * rule.lr_mult, rule.weight_decay
            if optimizer == "lamb":
                scale(-weight_decay)
                learning_rate, weight_decay = 1, 0
            elif optimizer == "adamw" and weight_decay:
                scale(1 - learning_rate * weight_decay)
                weight_decay = 0
            step(learning_rate * correction, weight_decay, update.rescale, *options.values())
        if optimizer == "lamb":
            self._layerwise.step(update.learning_rate, self._lamb_trust(), -1)

    def _lamb_trust(self) -> NDArray:
        """Make each layer's step proportional to its weights. One without weight decay gets AdamW's step."""
        weights, moves = self._squares.queue().reshape(2, -1)
        is_trusted = (weights > 0) * (moves > 0) * (self._layerwise.weight_decays > 0)
        return mx.nd.where(is_trusted, (weights / moves).sqrt(), mx.nd.ones_like(weights))

    def _find_stretches(self, weights: Buckets, moved: Buckets) -> list[_Stretch]:
        operator, options_of = _OPERATORS[self._recipe.optimizer]
        _, options = options_of(self._recipe, 1)
        layout, stretches = weights.layout, []
        for (_, rule), neighbours in groupby(layout, lambda name: (layout[name].bucket, self.rules[name])):
            names = list(neighbours)
            ends = names[0], names[-1]
            tensors = [one.span(*ends) for one in (moved, self._gradients, *self.slots.values())]
            step = InPlace(operator, tensors, ("lr", "wd", "rescale_grad", *options))
            source = tensors[0] if moved is weights else weights.span(*ends)
            stretches.append(_Stretch(rule, step, InPlace("_mul_scalar", [source], ["scalar"], tensors[:1])))
        return stretches


class _LayerwiseSgd:
    """SGD by the one operator that reads each weight's learning rate from the device.

    It applies weight decay only when it has momentum.
    """

    def __init__(
        self, model: DeviceModel, rules: dict[str, Rule], gradients: Buckets, momentum: Buckets | None
    ) -> None:
        self._multipliers = mx.nd.array([rule.lr_mult for rule in rules.values()], model.context)
        self._learning_rates = mx.nd.zeros_like(self._multipliers)
        self.weight_decays = mx.nd.array([rule.weight_decay for rule in rules.values()], model.context)
        operator, options = "preloaded_multi_sgd_update", ["num_weights", "rescale_grad"]
        read, weight_decays = [model.weights, gradients], mx.nd.zeros_like(self.weight_decays)
        if momentum:
            operator, options = "preloaded_multi_sgd_mom_update", [*options, "momentum"]
            read, weight_decays = [*read, momentum], self.weight_decays
        all_names, size = list(rules), _TENSORS_A_CALL[model.context.device_type]
        self._calls = []
        for start in range(0, len(all_names), size):
            names = all_names[start : start + size]
            part = slice(start, start + len(names))
            inputs = [one.named[name] for name in names for one in read]
            inputs += [self._learning_rates[part], weight_decays[part]]
            outputs = [model.weights.named[name] for name in names]
            self._calls.append((len(names), InPlace(operator, inputs, options, outputs)))

    def step(self, learning_rate: float, trust: NDArray, rescale: float, *momentum: float) -> None:
        mx.nd.elemwise_mul(self._multipliers * learning_rate, trust, out=self._learning_rates)
        for count, call in self._calls:
            call(count, rescale, *momentum)
