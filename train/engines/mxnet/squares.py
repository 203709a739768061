"""Measures many tensors at once, on their device."""

from collections.abc import Collection

from zoo.execution import InPlace
from zoo.runtime import Context, NDArray, mx

# On the CPU, ``multi_sum_sq`` and ``norm`` are ten times slower than ``dot``, and off by 0.1 %.
_HAS_MULTI_SUM = {"cpu": False, "gpu": True}


class Squares:
    """The sum of squares of each of some tensors."""

    def __init__(self, tensors: Collection[NDArray], context: Context) -> None:
        self._sums = mx.nd.zeros(len(tensors), context)
        self._calls: list[tuple[InPlace, list[int]]] = []
        if _HAS_MULTI_SUM[context.device_type]:
            call = InPlace("multi_sum_sq", list(tensors), ["num_arrays"], [self._sums])
            self._calls.append((call, [len(tensors)]))
            return
        for index, tensor in enumerate(tensors):
            flat = tensor.reshape(-1)
            self._calls.append((InPlace("dot", (flat, flat), (), [self._sums[index : index + 1]]), []))

    def queue(self) -> NDArray:
        for call, options in self._calls:
            call(*options)
        return self._sums.copy()
