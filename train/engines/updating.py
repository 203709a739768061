"""The update rule that both engines follow: its numbers, clipping, and dropping a step that overflowed.

The device decides the last two by itself, so that the host need not wait for the gradients.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from train.config.settings import Recipe, Settings
from zoo.graph.node import Node

ADAM_EPSILON = 1e-8
LAMB_EPSILON = 1e-6
# A framework's own tensor, on the device
Tensor: TypeAlias = Any
# Waits for the norm of each gradient, and gives the norms by the name of the weight.
QueuedNorms = Callable[[], dict[str, float]]


class Rule(NamedTuple):
    """How one parameter is updated."""

    lr_mult: float
    weight_decay: float
    is_matrix: bool


class Update(NamedTuple):
    """The numbers of one step."""

    learning_rate: float
    # Turns the gradients into those of the mean loss.
    rescale: float
    # From 1. A step that overflowed does not count.
    number: int


class GradientCheck(NamedTuple):
    """What the device finds in a step's gradients. A field that the run does not need is None."""

    # Each gradient's norm, as the backward pass left it. MXNet keeps the squares of the norms.
    sizes: Tensor = None
    is_finite: Tensor = None
    # The factor that clips the gradients
    clip: Tensor = None
    # LARS's factor on each weight's learning rate
    trust: Tensor = None


def rule_for(recipe: Recipe, variable: Node, rank: int) -> Rule:
    weight_decay = recipe.weight_decay * variable.multiplier("wd_mult")
    if recipe.no_bias_decay and rank == 1:
        weight_decay = 0
    return Rule(variable.multiplier("lr_mult"), weight_decay, rank > 1)


def ema_share(ema_decay: float, number: int) -> float:
    """Give how far an update moves the EMA. The decay rises from 0.18, so a short run forgets its start."""
    return 1 - min(ema_decay, (1 + number) / (10 + number))


class Updater(ABC):
    """Queues the optimizer's steps, and keeps the exponential moving average (EMA) of the weights."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._may_overflow = settings.precision == "float16"
        self._needs_check = any([self._may_overflow, settings.clip_norm, settings.optimizer == "lars"])
        self._latest = GradientCheck()
        self.ema: dict[str, Tensor] = {}

    def queue(self, update: Update) -> QueuedNorms | None:
        """Queue one update. Only a run that checks its gradients gives their norms."""
        norms = None
        if self._needs_check:
            self._latest = self.clip_and_check_overflow(update.rescale)
            norms = self._download_norms(self._latest.sizes)
        self._apply(update, self._latest)
        return norms

    def clip_and_check_overflow(self, rescale: float) -> GradientCheck:
        """Queue the check of gradients that have yet to be multiplied by ``rescale``."""
        sizes, is_finite = self._measure_gradients()
        clip = trust = None
        if self._settings.clip_norm:
            clip = self._clip_factor(sizes, rescale, self._settings.clip_norm)
        if self._settings.optimizer == "lars":
            trust = self._lars_trust(sizes, rescale, clip)
        return GradientCheck(sizes, is_finite, clip, trust)

    def choose(self, if_finite: float, if_overflowed: float) -> Tensor:
        """Let the device pick one of two numbers, by how the latest step went."""
        if self._latest.is_finite is None or if_finite == if_overflowed:
            return self._scalar(if_finite)
        return self._where(self._latest.is_finite, self._scalar(if_finite), self._scalar(if_overflowed))

    @abstractmethod
    def back_up(self) -> None:
        """Queue a copy of what the coming step must restore if it overflows."""

    @abstractmethod
    def _apply(self, update: Update, check: GradientCheck) -> None:
        """Queue the change of the weights and of their EMA.

        A float16 step that overflowed must leave no trace, not even in BatchNorm's statistics.
        """

    @abstractmethod
    def _measure_gradients(self) -> tuple[Tensor, Tensor]:
        """Give the size of each gradient, and whether all sizes are finite."""

    @abstractmethod
    def _lars_trust(self, sizes: Tensor, rescale: float, clip: Tensor) -> Tensor:
        """Give the factors that make each layer's step proportional to its weights."""

    @abstractmethod
    def _clip_factor(self, sizes: Tensor, rescale: float, limit: float) -> Tensor:
        """Give the factor, at most 1, that keeps the norm of all gradients within ``limit``."""

    @abstractmethod
    def _download_norms(self, sizes: Tensor) -> QueuedNorms: ...

    @abstractmethod
    def _scalar(self, number: float) -> Tensor: ...

    @abstractmethod
    def _where(self, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor: ...
