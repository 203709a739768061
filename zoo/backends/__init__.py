"""Runs a graph on a device, for inference. A model holds one backend, and knows no framework.

A backend is one module with a function ``prepare(graph, params, gpu)``, which gives a ``Runner``.
"""

import importlib
import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from zoo.backends.placement import Placement
from zoo.graph import Arrays, Graph, Shape
from zoo.runtime import Symbol

# From a batch to the graph's outputs. It takes any number of images of one size, and has its own weights.
Runner = Callable[[NDArray[np.float32]], list[NDArray[np.float32]]]


class Backend:
    """Runs a symbol, and sets it up again only for another size of image. Safe from any thread."""

    def __init__(self, symbol: Symbol, placement: Placement) -> None:
        self._symbol, self._gpu, self._lock = symbol, placement.gpu, threading.Lock()
        self._prepare = importlib.import_module(f"{__name__}.on_{placement.framework}").prepare
        self._ready: tuple[Shape, Runner] | None = None

    def __call__(self, batch: NDArray[np.float32], params: Arrays) -> list[NDArray[np.float32]]:
        """Run it on a batch. ``params`` must hold the same values in every call."""
        size = batch.shape[1:]
        with self._lock:
            if not self._ready or self._ready[0] != size:
                self._ready = size, self._prepare(Graph(self._symbol, (1, *size)), params, self._gpu)
            try:
                return self._ready[1](batch)
            except BaseException:
                self._ready = None  # MXNet keeps an error with the tensors that it touched.
                raise


class Remembered:
    """The last backend of a model. A copy starts without one."""

    def __init__(self) -> None:
        self._last: tuple[object, Backend] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Remembered, ()

    def get(self, key: tuple[object, ...], make: Callable[[], Backend]) -> Backend:
        last = self._last
        if not last or last[0] != key:
            last = self._last = None  # Frees the old one first.
            last = self._last = key, make()
        return last[1]
