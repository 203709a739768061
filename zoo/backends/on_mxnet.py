"""Runs a model on MXNet: on the CPU, or on a GPU that its CUDA build can drive."""

import threading

import numpy as np
from numpy.typing import NDArray

from zoo.execution import Runner, hybridized, upload
from zoo.execution.inference import for_inference
from zoo.graph import INPUT, Arrays, Shape
from zoo.runtime import Symbol, mx
from zoo.runtime.devices import gpu_contexts
from zoo.runtime.threads import dismiss_idle_threads


class Compiled:
    """Runs a symbol on MXNet, and sets it up again only for another size of image. Safe from any thread."""

    def __init__(self, symbol: Symbol, gpu: int | None = None) -> None:
        self._symbol, self._lock, self._on_cpu = symbol, threading.Lock(), gpu is None
        self._context = mx.cpu() if gpu is None else gpu_contexts([gpu])[0]
        self._runner: tuple[Shape, Runner] | None = None

    def __call__(self, batch: NDArray[np.float32], params: Arrays) -> NDArray[np.float32]:
        """``params`` must hold the same values in every call."""
        with self._lock:
            if not self._runner or self._runner[0] != batch.shape[1:]:
                symbol, params = for_inference(self._symbol, params, batch.shape[1:], self._on_cpu)
                arrays = {name: upload(array, self._context) for name, array in params.items()}
                self._runner = batch.shape[1:], hybridized(symbol, arrays)
                dismiss_idle_threads()
            try:
                return self._runner[1]({INPUT: upload(batch, self._context)})[0].asnumpy()
            except BaseException:
                self._runner = None  # MXNet keeps an error with the arrays that it touched.
                raise
