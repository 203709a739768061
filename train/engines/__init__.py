"""What the loop needs from a framework: one training step and one evaluation step.

Only NumPy arrays cross this boundary.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from zoo import ZooError
from zoo.data import Batch
from zoo.data.loader.order import shares
from zoo.graph import Arrays

# Waits until queued inference has finished, and returns its logits and its summed loss.
Queued = Callable[[], tuple[NDArray[np.float32], float]]
Evaluator = Callable[[Batch], Queued]
# Gives a step's figures for the curves. It may wait for the device, so an ordinary step does not call it.
Figures = Callable[[], dict[str, float]]


class DivergedError(ZooError):
    """Says what is not finite."""


class Forward(NamedTuple):
    """A step whose gradients are queued."""

    # From 0
    step: int
    logits: NDArray[np.float32]
    # Summed over this worker's part of the batch
    loss: float
    # Turns the gradients, as they lie on the device, into those of the mean loss.
    rescale: float


class OperatorTime(NamedTuple):
    name: str
    calls: int
    seconds: float


class Engine(Protocol):
    def describe(self) -> str:
        """Name the framework and the devices, for the log."""

    def compute_gradients(self, batch: Batch, step: int, total: int) -> Forward:
        """Queue the gradients of the mean loss over the ``total`` samples that all workers have in this step.

        Returns while the backward pass still runs.
        """

    def update(self, forward: Forward, lr: float) -> Figures:
        """Queue the update, without waiting for the gradients.

        If the gradients are not finite, the next ``compute_gradients``, ``wait`` or ``state`` says so.
        """

    def wait(self) -> None:
        """Wait until all that is queued has run."""

    def survives_overflow(self) -> bool:
        """Say whether ``update`` would skip a step that is not finite."""

    def first_non_finite(self, batch: Batch, step: int) -> str | None:
        """Repeat the forward pass, and say in which layer it goes wrong."""

    def evaluator(self, weights: Arrays) -> Evaluator:
        """Give a function that queues inference with exactly these weights."""

    def weights(self) -> Arrays:
        """Fetch the weights to validate and save: their EMA if there is one, with one set of statistics.

        The statistics cover this worker's devices. ``statistics.pooled`` adds the other workers'.
        """

    def gradients(self, forward: Forward) -> Arrays:
        """Fetch the gradients of the mean loss in the latest step, before any clipping."""

    def state(self) -> Arrays:
        """Fetch all else that a resumed run needs, as tensors named ``{slot}:{parameter}``."""

    def load_state(self, state: Arrays) -> None: ...

    def start_profile(self) -> None: ...

    def end_profile(self) -> list[OperatorTime]: ...


def split(batch: Batch, count: int) -> list[Batch]:
    """Cut a batch into that many parts, or as many as are not empty."""
    bounds = accumulate(filter(None, shares(len(batch.labels), count)), initial=0)
    return [Batch(batch.images[start:end], batch.labels[start:end]) for start, end in pairwise(bounds)]
