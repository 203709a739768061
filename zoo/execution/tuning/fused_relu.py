"""BatchNorm and its ReLU as one operator.

MXNet's fused operator gives wrong gradients, and no error, if oneDNN lays its input out differently in the
two passes. Nothing tells which layout it will choose, so the fused graph must first prove itself.
"""

import math
from collections.abc import Container
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from zoo.execution import hybridized, upload
from zoo.execution.tuning.channels import is_on_channels
from zoo.graph import INPUT, Arrays, Graph, Node, Shape
from zoo.runtime import Context, Symbol, forget_queued_errors, mx
from zoo.runtime.devices import onednn_block

# Smaller maps stay in the cache, where a ReLU of its own costs next to nothing.
FEWEST_VALUES = 2_000_000
_WRITE_BLOCKS = ("Convolution", "elemwise_add", "Pooling")


def with_fused_relu(symbol: Symbol, arrays: Arrays, batch_shape: Shape, context: Context) -> Symbol:
    """The same function with the same arrays, or ``symbol`` itself."""
    graph = Graph(symbol)
    relus = _relus_to_fuse(graph, batch_shape[1:])
    if batch_shape[0] * sum(map(math.prod, relus.values())) < FEWEST_VALUES:
        return symbol
    fused = _fused(graph, relus)
    learning = [node.name for node in graph.trainable()]
    trial = (
        arrays
        | {name: _noise(arrays[name].shape) for name in learning}
        | {INPUT: _noise((min(2, batch_shape[0]), *batch_shape[1:]))}
    )
    try:
        expected, found = (_gradients(one, trial, learning, context) for one in (symbol, fused))
    except mx.base.MXNetError:  # As it does before some global pools
        forget_queued_errors()
        return symbol
    return fused if all(map(np.array_equal, expected, found)) else symbol


def with_fused_relu_for_inference(symbol: Symbol, input_shape: Shape) -> Symbol:
    graph = Graph(symbol)
    return _fused(graph, _relus_to_fuse(graph, input_shape))


def _relus_to_fuse(graph: Graph, input_shape: Shape) -> dict[Node, Shape]:
    shapes, readers = graph.output_shapes((1, *input_shape)), graph.readers()
    return {
        node: shapes[node]
        for node in graph.operators
        if node.attrs.get("act_type") == "relu"
        and readers[node.input(0)] == 1
        and _can_take_relu(node.input(0), shapes[node])
    }


def _fused(graph: Graph, relus: Container[Node]) -> Symbol:
    return graph.rewritten(
        lambda original, node: (
            replace(node.input(0), op="_contrib_BatchNormWithReLU") if original in relus else node
        )
    )


def _can_take_relu(node: Node, shape: Shape) -> bool:
    if not onednn_block() or not is_on_channels(node) or node.flag("use_global_stats", default=False):
        return False
    return len(shape) == 4 and not shape[1] % onednn_block() and node.input(0).op in _WRITE_BLOCKS


def _noise(shape: Shape) -> NDArray[np.float32]:
    """The model's own weights will not do: a gamma of zero hides every gradient behind it."""
    values = np.random.default_rng(0).standard_normal(10_007, np.float32) / math.sqrt(math.prod(shape[1:]))
    return np.resize(values, shape)


def _gradients(
    symbol: Symbol, trial: Arrays, learning: list[str], context: Context
) -> list[NDArray[np.float32]]:
    arrays = {name: upload(trial[name], context) for name in symbol.list_inputs()}
    for name in learning:
        arrays[name].attach_grad()
    mx.random.seed(0, context)
    with mx.autograd.record():
        output = hybridized(symbol, arrays)({})[0]
    output.backward(upload(_noise(output.shape), context))
    return [arrays[name].grad.asnumpy() for name in learning]
