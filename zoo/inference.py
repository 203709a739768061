"""The fastest form of a graph for inference, and a model's memory of it."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from zoo.execution import Runner, hybridized, upload
from zoo.formats.params import Arrays
from zoo.graph import INPUT, Shape
from zoo.placement import Placement
from zoo.precision import in_float16
from zoo.rewrites import tuned_for_cpu
from zoo.runtime import Symbol, mx
from zoo.runtime.devices import gpu_contexts, onednn_block
from zoo.runtime.frameworks import PYTORCH
from zoo.runtime.threads import dismiss_idle_threads
from zoo.tuning.fused_relu import with_fused_relu_for_inference
from zoo.tuning.fusing import with_batch_norm_folded, with_layers_in_convolution
from zoo.tuning.widening import widened

# From a batch and the model's arrays to the output
Backend = Callable[[NDArray[np.float32], Arrays], NDArray[np.float32]]


def for_inference(
    symbol: Symbol, params: Arrays, input_shape: Shape, on_cpu: bool = True, float16: bool = False
) -> tuple[Symbol, Arrays]:
    """The same function for inputs of this shape, with arrays of its own."""
    if on_cpu and not float16 and onednn_block():
        symbol, params = with_batch_norm_folded(symbol, params)
        wide = widened(symbol, input_shape, onednn_block())
        symbol = with_fused_relu_for_inference(tuned_for_cpu(wide.symbol, input_shape), input_shape)
        symbol = with_layers_in_convolution(symbol, onednn_block())
        params = wide.with_pieces(wide.arrays(params))
    arrays = {name: params[name] for name in symbol.list_inputs() if name != INPUT}
    return in_float16(symbol) if float16 else symbol, arrays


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


def backend_for(symbol: Symbol, placement: Placement) -> Backend:
    if placement.framework != PYTORCH:
        return Compiled(symbol, placement.gpu)
    from zoo.torch_inference import OnPyTorch

    return OnPyTorch(symbol, placement.gpu)


class Remembered:
    """The last backend of a model. If its arrays may be edited in place, each use reads them all."""

    def __init__(self) -> None:
        # Here, and not in the model, so that a shallow copy of the model shares it as it does the arrays
        self.may_be_edited = True
        self._last: tuple[Symbol, object, Backend] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Remembered, ()

    def forget(self) -> None:
        """Free the backend, and its memory on the device."""
        self._last = None

    def get(self, symbol: Symbol, params: Arrays, purpose: object, make: Callable[[], Backend]) -> Backend:
        key, last = (purpose, _checksums(params) if self.may_be_edited else None), self._last
        if not last or last[0] is not symbol or last[1] != key:
            last = self._last = None  # Frees the old one first.
            last = self._last = symbol, key, make()
        return last[2]


def _checksums(params: dict[str, Any]) -> list[object]:
    return [
        (name, array.shape, array.dtype, xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).data))
        if isinstance(array, np.ndarray)
        else object()
        for name, array in params.items()
    ]
