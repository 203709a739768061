"""BatchNorm and its ReLU as one operator.

MXNet's fused operator gives wrong gradients, and no error, if oneDNN lays its input out differently in the
two passes. Nothing tells which layout it will choose, so the fused graph must first prove itself.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from zoo.execution import hybridized, upload
from zoo.execution.tuning.channels import is_on_channels
from zoo.graph import INPUT, Arrays, Graph, Shape
from zoo.graph.node import Node
from zoo.runtime import Context, Symbol, forget_queued_errors, mx
from zoo.runtime.devices import onednn_block

# Smaller feature maps stay in the cache, where a ReLU of its own costs next to nothing.
FEWEST_VALUES = 2_000_000
_WRITE_BLOCKS = ("Convolution", "elemwise_add", "Pooling")


def with_fused_relu(graph: Graph) -> Graph:
    """Fuse wherever the layout allows it. Without a proof, the result serves only for inference."""
    relus = set(_relus_to_fuse(graph))

    def fuse(original: Node, node: Node) -> Node:
        return replace(node.input(0), op="_contrib_BatchNormWithReLU") if original in relus else node

    return graph.rewritten(fuse)


def with_proven_fused_relu(graph: Graph, params: Arrays, batch_size: int, context: Context) -> Graph:
    """Fuse if that is worth it, and changes no bit of the gradients in a trial. The weights stay the same."""
    if batch_size * sum(math.prod(node.shape) for node in _relus_to_fuse(graph)) < FEWEST_VALUES:
        return graph
    fused = with_fused_relu(graph)
    trainable = [node.name for node in graph.trainable()]
    trial = params | {name: _noise(params[name].shape) for name in trainable}
    trial[INPUT] = _noise((min(2, batch_size), *(graph.input_shapes or {})[INPUT][1:]))
    try:
        expected, found = (_gradients(one.symbol, trial, trainable, context) for one in (graph, fused))
    except mx.base.MXNetError:  # As it does before some global pools
        forget_queued_errors()
        return graph
    return fused if all(map(np.array_equal, expected, found)) else graph


def _relus_to_fuse(graph: Graph) -> list[Node]:
    readers = graph.readers()
    relus = (node for node in graph.operators if node.activation == "relu")
    return [node for node in relus if readers[node.input(0)] == 1 and _can_take_relu(node.input(0))]


def _can_take_relu(node: Node) -> bool:
    if not onednn_block() or not is_on_channels(node) or node["use_global_stats"]:
        return False
    return len(node.shape) == 4 and not node.shape[1] % onednn_block() and node.input(0).op in _WRITE_BLOCKS


def _noise(shape: Shape) -> NDArray[np.float32]:
    """Make values for a trial. In a model's own weights, a gamma of zero may hide the gradients."""
    values = np.random.default_rng(0).standard_normal(10_007, np.float32) / math.sqrt(math.prod(shape[1:]))
    return np.resize(values, shape)


def _gradients(
    symbol: Symbol, trial: Arrays, trainable: list[str], context: Context
) -> list[NDArray[np.float32]]:
    tensors = {name: upload(trial[name], context) for name in symbol.list_inputs()}
    for name in trainable:
        tensors[name].attach_grad()
    mx.random.seed(0, context)
    with mx.autograd.record():
        output = hybridized(symbol, tensors)({})[0]
    output.backward(upload(_noise(output.shape), context))
    return [tensors[name].grad.asnumpy() for name in trainable]
