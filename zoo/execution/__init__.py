"""Runs a symbol over named tensors: hybridized, or one operator at a time."""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from zoo.graph import Arrays, Graph
from zoo.graph.node import Node
from zoo.runtime import Context, NDArray, Symbol, mx, operator_named

Runner = Callable[[Mapping[str, NDArray]], list[NDArray]]
_SMALLEST_FLOAT = 2e-38


def hybridized(symbol: Symbol, tensors: Mapping[str, NDArray], bulk: bool = True) -> Runner:
    """Compile as ``hybridize(static_alloc=True, static_shape=True)`` does.

    The result takes the inputs that ``tensors`` lacks. It calls the CachedOp itself, since a
    SymbolBlock looks up every parameter in Python on every call. Without ``bulk``, each operator is
    a task of its own, which the profiler can time.
    """
    names = symbol.list_inputs()
    flags = {
        "static_alloc": True,
        "static_shape": True,
        "data_indices": [index for index, name in enumerate(names) if name not in tensors],
        "param_indices": [index for index, name in enumerate(names) if name in tensors],
    }
    if not bulk:
        flags |= {"forward_bulk_size": 0, "backward_bulk_size": 0}
    compiled = mx.nd.CachedOp(symbol, list(flags.items()))

    def run(inputs: Mapping[str, NDArray]) -> list[NDArray]:
        variables = {**inputs, **tensors}
        return _as_list(compiled(*(variables[name] for name in names)))

    return run


def imperative(symbol: Symbol, tensors: Mapping[str, NDArray]) -> Runner:
    """Call each operator from Python: slower, but an error points at its layer."""
    graph = Graph(symbol)

    def run(inputs: Mapping[str, NDArray]) -> list[NDArray]:
        values = dict(node_by_node(graph, {**tensors, **inputs}))
        return [values[node][output] for node, output in graph.heads]

    return run


def node_by_node(graph: Graph, variables: Mapping[str, NDArray]) -> Iterator[tuple[Node, list[NDArray]]]:
    """Run a graph, giving each node with its outputs, which are held only until their last reader has run."""
    last_reader = {source: node for node in graph.nodes for source, _ in node.inputs}
    values: dict[Node, list[NDArray]] = {}
    for node in graph.nodes:
        if node.is_variable:
            values[node] = [variables[node.name]]
        else:
            operands = [values[source][output] for source, output in node.inputs]
            values[node] = _as_list(operator_named(mx.nd, node.op)(*operands, **node.settings()))
        yield node, values[node]
        for source in {source for source, _ in node.inputs if last_reader[source] is node}:
            del values[source]


class InPlace:
    """An operator that is run again and again on the same tensors. By default it writes to the first.

    ``mx.nd`` spends longer on packing the arguments for each call than a small layer's update takes.
    """

    def __init__(
        self, op: str, tensors: Sequence[NDArray], options: Sequence[str], outputs: Sequence[NDArray] = ()
    ) -> None:
        outputs = outputs or tensors[:1]
        self._tensors = [*tensors, *outputs]  # The tensors must outlive their handles.
        operator = ctypes.c_void_p()
        mx.base.check_call(mx.base._LIB.NNGetOpHandle(op.encode(), ctypes.byref(operator)))
        inputs, self._output = mx.base.c_handle_array(tensors), mx.base.c_handle_array(outputs)
        output = ctypes.cast(self._output, ctypes.POINTER(ctypes.c_void_p))
        self._values = ctypes.c_char_p * len(options)
        keys = self._values(*map(str.encode, options))
        written = ctypes.byref(ctypes.c_int(len(outputs))), ctypes.byref(output)
        self._invoke = partial(
            mx.base._LIB.MXImperativeInvoke, operator, len(tensors), inputs, *written, len(options), keys
        )

    def __call__(self, *values: float) -> None:
        """Queue it, with one value for each option."""
        # MXNet refuses to parse a number below float32's normal range.
        texts = (b"%.17g" % value if abs(value) > _SMALLEST_FLOAT else b"0" for value in values)
        mx.base.check_call(self._invoke(self._values(*texts)))


def upload(values: np.ndarray[Any, Any], context: Context) -> NDArray:
    """Copy uint8 values, or others as float32, to a device without waiting for its queue.

    ``mx.nd.array`` waits its turn in the engine even for a new tensor, which nothing else can be using.
    """
    values = _as_mxnet_takes(values)
    host = context if context.device_type == "cpu" else mx.cpu()
    tensor = mx.nd.empty(values.shape, host, values.dtype.type)
    _fill(tensor, values)
    return tensor.as_in_context(context)


def upload_all(params: Arrays, context: Context) -> dict[str, NDArray]:
    return {name: upload(values, context) for name, values in params.items()}


class PinnedUploads:
    """Uploads batches through page-locked memory, from which a GPU copies while it computes.

    The buffers are kept, since freeing such memory stops the GPU.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._buffers: dict[tuple[object, ...], Iterator[NDArray]] = {}

    def __call__(self, values: np.ndarray[Any, Any]) -> NDArray:
        values = _as_mxnet_takes(values)
        shape, dtype = values.shape, values.dtype.type
        if (shape, dtype) not in self._buffers:
            pinned = mx.cpu_pinned(self._context.device_id)
            self._buffers[shape, dtype] = cycle([mx.nd.empty(shape, pinned, dtype) for _ in range(2)])
        buffer = next(self._buffers[shape, dtype])
        # The buffer's last copy may still be under way.
        mx.base.check_call(mx.base._LIB.MXNDArrayWaitToWrite(buffer.handle))
        _fill(buffer, values)
        return buffer.copyto(self._context)


def uploader_to(context: Context) -> Callable[[np.ndarray[Any, Any]], NDArray]:
    """Give the function that takes batch after batch to a device."""
    return partial(upload, context=context) if context.device_type == "cpu" else PinnedUploads(context)


def _as_mxnet_takes(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return np.ascontiguousarray(values, np.uint8 if values.dtype == np.uint8 else np.float32)


def _fill(tensor: NDArray, values: np.ndarray[Any, Any]) -> None:
    address = ctypes.c_void_p()
    mx.base.check_call(mx.base._LIB.MXNDArrayGetData(tensor.handle, ctypes.byref(address)))
    ctypes.memmove(address, values.ctypes.data, values.nbytes)


def _as_list(outputs: Any) -> list[NDArray]:
    return outputs if isinstance(outputs, list) else [outputs]
