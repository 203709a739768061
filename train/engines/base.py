"""What every engine does alike: loss scaling, the average, and the saved state.

The device decides by itself how far to clip a step and whether to drop it. The host learns of that a
step later, when it costs no waiting, and then settles its own books.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from train.config.settings import Settings
from train.engines import DivergedError, Figures, Forward
from train.engines.loss_scale import LossScale
from train.engines.recipe import Update
from train.engines.statistics import mean_of, of_each_replica
from train.objective import Objective
from zoo import Model, ZooError
from zoo.card import ImageShape
from zoo.cluster.team import Team
from zoo.data import Batch
from zoo.graph import Arrays, Graph
from zoo.graph.node import Node

# Waits for the norm of each gradient, and gives them by the name of the array.
QueuedNorms = Callable[[], dict[str, float]]


class Optimizer(Protocol):
    state: dict[str, Any]


class Replica(Protocol):
    """One device's arrays, of the framework's own type."""

    arrays: dict[str, Any]

    @property
    def optimizer(self) -> Optimizer: ...


@dataclass
class _Outcome:
    """What the device found in a step's gradients."""

    step: int
    rescale: float
    fetch_norms: QueuedNorms

    @cached_property
    def norms(self) -> dict[str, float]:
        return {name: norm * self.rescale for name, norm in self.fetch_norms().items()}

    @property
    def total_norm(self) -> float:
        return math.hypot(*self.norms.values())


class EngineBase(ABC):
    _replicas: Sequence[Replica]

    def __init__(self, model: Model, settings: Settings, objective: Objective, team: Team) -> None:
        self._model, self._settings, self._objective, self._team = model, settings, objective, team
        self._graph = Graph(model.symbol)
        self._trainable = self._graph.trainable()[::-1]  # The order in which gradients become ready
        if not self._trainable:
            raise ZooError(
                f"{model.name} has nothing to train. Freeze less, or give a layer an lr_mult above 0."
            )
        self._statistics: list[str] = model.symbol.list_auxiliary_states()
        self._on_cpu, self._float16 = not settings.gpu_ids, settings.precision == "float16"
        passes = team.size * settings.devices * settings.accumulate
        self._samples_of_a_pass = math.ceil(settings.batch_size / passes)
        self._work_of_a_pass = model.summary().macs * settings.batch_size // passes
        self._scale, self._image_shape = LossScale(), model.input_shape
        # The latest step, until the host has taken note of how it went
        self._unsettled: _Outcome | None = None
        self._average: dict[str, Any] = {}

    def update(self, forward: Forward, rate: float) -> Figures:
        step = forward.step
        known: dict[str, float] = {"loss_scale": self._scale.value} if self._float16 else {}
        number = step + 1 - self._scale.skipped_steps
        with self._explained(f"Step {step + 1}"):
            norms = self._queue_update(Update(rate, forward.rescale, number))
        if norms is None:
            return lambda: known
        outcome = self._unsettled = _Outcome(step, forward.rescale, norms)

        def figures() -> dict[str, float]:
            with self._explained(f"Step {step + 1}"):
                norm = outcome.total_norm
            return known | {"gradient_norm": norm} if math.isfinite(norm) else known

        return figures

    def wait(self) -> None:
        self._drain()
        self._settle()

    def survives_overflow(self) -> bool:
        return self._float16 and self._scale.can_shrink

    def weights(self) -> Arrays:
        self._drain()
        weights = {name: self._fetch(self._replicas[0].arrays[name]) for name in self._model.params}
        for name in self._statistics:  # Each replica saw other samples.
            weights[name] = mean_of([self._fetch(replica.arrays[name]) for replica in self._replicas])
        return weights | {name: self._fetch(array) for name, array in self._average.items()}

    def state(self) -> Arrays:
        self._settle()
        arrays = self._on_each_replica(self._replicas[0])
        if self._average or self._team.size * len(self._replicas) > 1:
            for index, replica in self._numbered_replicas():
                arrays |= {f"replica{index}:{name}": replica.arrays[name] for name in self._statistics}
        scale = self._scale.state() if self._float16 or self._scale.skipped_steps else {}
        return {name: self._fetch(array) for name, array in arrays.items()} | scale

    def load_state(self, state: Arrays) -> None:
        for replica in self._replicas:
            for name, array in self._on_each_replica(replica).items():
                if name not in state or state[name].shape != tuple(array.shape):
                    raise ZooError(f"The checkpoint's training state lacks {name}. Restore it from a copy.")
                self._assign(array, state[name])
        for name in self._statistics:
            saved = of_each_replica(state, name)
            is_alike = len(saved) == self._team.size * len(self._replicas)
            for index, replica in self._numbered_replicas() if saved else []:
                self._assign(replica.arrays[name], saved[index] if is_alike else mean_of(saved))
        self._scale.load_state(state)

    @abstractmethod
    def _queue_update(self, update: Update) -> QueuedNorms | None:
        """Queue the change of the weights and the average. Only a run that needs norms gives them.

        A float16 step that overflowed leaves no trace, not even in BatchNorm's statistics.
        """

    @abstractmethod
    def _drain(self) -> None:
        """Wait until all that is queued has run."""

    @abstractmethod
    def _fetch(self, array: Any) -> NDArray[np.float32]:
        """Copy an array to NumPy."""

    @abstractmethod
    def _assign(self, array: Any, values: NDArray[np.float32]) -> None: ...

    @abstractmethod
    def _explained(self, what: str) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _prepare_for(self, shape: ImageShape) -> None:
        """Have training take images of another size, with the same arrays."""

    def _follow_size(self, batch: Batch) -> None:
        """Notice when ``sizes`` has moved on."""
        if not self._settings.sizes:
            return
        _, height, width, channels = batch.images.shape
        if (channels, height, width) != self._image_shape:
            self._image_shape = channels, height, width
            self._drain()
            with self._explained(f"Setting up for {height} px"):
                self._prepare_for(self._image_shape)

    def _possible_scales(self) -> tuple[int, int]:
        """Give the loss scale if the latest step passed, and if it overflowed. The device knows which."""
        if not self._unsettled:
            return self._scale.value, self._scale.value
        return self._scale.value_after(overflowed=False), self._scale.value_after(overflowed=True)

    def _settle(self) -> None:
        """Take note of what the device found in the latest step, if that is still to do."""
        if not self._unsettled:
            return
        step = self._unsettled.step + 1
        with self._explained(f"Step {step}"):
            norms = self._unsettled.norms
        broken = [one.name for one in self._trainable if not math.isfinite(norms[one.name])]
        if broken and not self.survives_overflow():
            raise DivergedError(f"The gradient of {broken[0]} is not finite at step {step}")
        if self._float16:
            self._scale.note(overflowed=bool(broken))
        self._unsettled = None

    def _seed_for(self, step: int) -> int:
        return int(
            np.random.SeedSequence([self._settings.seed, step, self._team.rank]).generate_state(1)[0] >> 1
        )

    def _numbered_replicas(self) -> Iterator[tuple[int, Replica]]:
        return enumerate(self._replicas, self._team.rank * len(self._replicas))

    def _on_each_replica(self, replica: Replica) -> dict[str, Any]:
        """Name the state that all replicas share. With an average, the saved model lacks the raw weights."""
        raw = {f"weight:{one.name}": replica.arrays[one.name] for one in self._trainable if self._average}
        return replica.optimizer.state | raw


def describe_layer(layer: Node, broken_array: str | None) -> str:
    """Name a layer whose output is not finite."""
    culprit = f", whose {broken_array} is not either" if broken_array else ""
    return f"{layer.name} ({layer.op}{culprit})"
