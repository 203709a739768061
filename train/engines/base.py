"""What every engine does alike: loss scaling, and the saved weights and state.

The host learns whether a step overflowed one step later, when that costs no waiting, and then adjusts the
loss scale.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from train.config.settings import Settings
from train.engines import DivergedError, Figures, Forward
from train.engines.loss_scale import LossScale
from train.engines.memory import advice_on_memory
from train.engines.statistics import mean_of, of_each_replica
from train.engines.updating import QueuedNorms, Tensor, Update, Updater
from train.objective import Objective
from zoo import Model, ZooError
from zoo.card import ImageShape
from zoo.cluster.team import Team
from zoo.data import Batch
from zoo.graph import Arrays, Graph
from zoo.graph.node import Node

# Each waits for its copy: of a pass's logits, and of its loss
Outputs = tuple[Callable[[], NDArray[Any]], Callable[[], NDArray[Any]]]


class Replica(Protocol):
    """One device's tensors."""

    tensors: dict[str, Tensor]
    optimizer_state: dict[str, Tensor]


class EngineBase(ABC):
    _replicas: Sequence[Replica]
    _updater: Updater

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
        self._unsettled: tuple[Forward, QueuedNorms] | None = None
        self._advice = advice_on_memory(settings)

    def update(self, forward: Forward, lr: float) -> Figures:
        step = forward.step
        known: dict[str, float] = {}
        if self._float16:
            known["loss_scale"] = self._scale.value
        number = step + 1 - self._scale.skipped_steps
        with self._explained(f"Step {step + 1}"):
            fetch_norms = self._updater.queue(Update(lr, forward.rescale, number))
        if fetch_norms is None:
            return lambda: known
        norms = cache(fetch_norms)
        self._unsettled = forward, norms

        def figures() -> dict[str, float]:
            with self._explained(f"Step {step + 1}"):
                total_norm = math.hypot(*(norm * forward.rescale for norm in norms().values()))
            if math.isfinite(total_norm):
                return known | {"gradient_norm": total_norm}
            return known

        return figures

    def wait(self) -> None:
        self._drain()
        self._settle()

    def survives_overflow(self) -> bool:
        return self._float16 and self._scale.can_shrink

    def weights(self) -> Arrays:
        self._drain()
        weights = {name: self._fetch(self._replicas[0].tensors[name]) for name in self._model.params}
        for name in self._statistics:  # Each replica saw other samples.
            weights[name] = mean_of([self._fetch(replica.tensors[name]) for replica in self._replicas])
        return weights | {name: self._fetch(tensor) for name, tensor in self._updater.ema.items()}

    def state(self) -> Arrays:
        self._settle()
        tensors = self._shared_state(self._replicas[0])
        if self._updater.ema or self._team.size * len(self._replicas) > 1:
            for index, replica in self._numbered_replicas():
                tensors |= {f"replica{index}:{name}": replica.tensors[name] for name in self._statistics}
        state = {name: self._fetch(tensor) for name, tensor in tensors.items()}
        if self._float16 or self._scale.skipped_steps:
            state |= self._scale.state()
        return state

    def load_state(self, state: Arrays) -> None:
        for replica in self._replicas:
            for name, tensor in self._shared_state(replica).items():
                if name not in state or state[name].shape != tuple(tensor.shape):
                    raise ZooError(f"The checkpoint's training state lacks {name}. Restore it from a copy.")
                self._assign(tensor, state[name])
        devices = self._team.size * len(self._replicas)
        for name in self._statistics:
            saved = of_each_replica(state, name)
            if not saved:
                continue
            if len(saved) != devices:
                saved = [mean_of(saved)] * devices
            for index, replica in self._numbered_replicas():
                self._assign(replica.tensors[name], saved[index])
        self._scale.load_state(state)

    @abstractmethod
    def _drain(self) -> None:
        """Wait until all that is queued has run."""

    @abstractmethod
    def _fetch(self, tensor: Tensor) -> NDArray[np.float32]:
        """Copy a tensor to NumPy."""

    @abstractmethod
    def _assign(self, tensor: Tensor, values: NDArray[np.float32]) -> None: ...

    @abstractmethod
    def _explained(self, what: str) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _prepare_for(self, shape: ImageShape) -> None:
        """Have training take images of another size, with the same weights."""

    def _follow_size(self, batch: Batch) -> None:
        """Set up again if ``sizes`` has moved on to another image size."""
        if not self._settings.sizes:
            return
        _, height, width, channels = batch.images.shape
        if (channels, height, width) != self._image_shape:
            self._image_shape = channels, height, width
            self._drain()
            with self._explained(f"Setting up for {height} px"):
                self._prepare_for(self._image_shape)

    def _fetch_outputs(self, outputs: list[Outputs], what: str) -> tuple[NDArray[np.float32], float]:
        """Wait for each pass's logits and loss, and join them."""
        with self._explained(what):
            logits = [fetch() for fetch, _ in outputs] or [np.empty((0, self._objective.classes), np.float32)]
            return np.concatenate(logits), sum(fetch().item() for _, fetch in outputs)

    def _loss_factor(self, share: float) -> Tensor:
        """Give ``share`` times any loss scale. Only the device knows yet if the latest step overflowed."""
        if_finite = if_overflowed = 1
        if self._float16 and self._unsettled:
            if_finite = self._scale.value_after(overflowed=False)
            if_overflowed = self._scale.value_after(overflowed=True)
        elif self._float16:
            if_finite = if_overflowed = self._scale.value
        return self._updater.choose(if_finite * share, if_overflowed * share)

    def _settle(self) -> None:
        """Adjust the loss scale to the latest step, or stop a run whose gradients are not finite."""
        if not self._unsettled:
            return
        forward, fetch_norms = self._unsettled
        step = forward.step + 1
        with self._explained(f"Step {step}"):
            norms = fetch_norms()
        broken = [one.name for one in self._trainable if not math.isfinite(norms[one.name])]
        if broken and not self.survives_overflow():
            raise DivergedError(f"The gradient of {broken[0]} is not finite at step {step}")
        if self._float16:
            self._scale.note(overflowed=bool(broken))
        self._unsettled = None

    def _seed_for(self, step: int) -> int:
        sequence = np.random.SeedSequence([self._settings.seed, step, self._team.rank])
        return int(sequence.generate_state(1)[0] >> 1)

    def _numbered_replicas(self) -> Iterator[tuple[int, Replica]]:
        return enumerate(self._replicas, self._team.rank * len(self._replicas))

    def _shared_state(self, replica: Replica) -> dict[str, Tensor]:
        """Name the state that is alike on all replicas."""
        state = dict(replica.optimizer_state)
        if self._updater.ema:  # The saved model then lacks the raw weights.
            state |= {f"weight:{one.name}": replica.tensors[one.name] for one in self._trainable}
        return state


def describe_layer(layer: Node, broken_weight: str | None) -> str:
    """Name a layer whose output is not finite."""
    if broken_weight:
        return f"{layer.name} ({layer.op}, whose {broken_weight} is not either)"
    return f"{layer.name} ({layer.op})"
