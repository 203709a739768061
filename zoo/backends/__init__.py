"""Runs a graph on a device, for inference. A model holds one backend, and knows no framework."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from zoo.backends.on_mxnet import Compiled
from zoo.backends.placement import Placement
from zoo.graph import Arrays
from zoo.runtime import Symbol
from zoo.runtime.frameworks import PYTORCH

# From a batch and the model's arrays to the output
Backend = Callable[[NDArray[np.float32], Arrays], NDArray[np.float32]]


def backend_for(symbol: Symbol, placement: Placement) -> Backend:
    if placement.framework != PYTORCH:
        return Compiled(symbol, placement.gpu)
    from zoo.backends.on_pytorch import OnPyTorch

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
