"""Runs one node by itself."""

from collections.abc import Mapping, Sequence

from zoo.formats.layer import as_list
from zoo.formats.plain.layers import Array
from zoo.graph import symbol_of
from zoo.graph.node import Node, variable
from zoo.runtime import Symbol, mx


def outputs_of(node: Node, inputs: Sequence[Array]) -> list[Array]:
    feeds = {f"input{slot}": array for slot, array in enumerate(inputs)}
    alone = Node("alone", node.op, node.settings(), tuple((variable(name), 0) for name in feeds))
    symbol = symbol_of([(alone, slot) for slot in range(len(node.shapes))], [])
    return evaluated(symbol, feeds)


def evaluated(symbol: Symbol, feeds: Mapping[str, Array]) -> list[Array]:
    inputs = [mx.nd.array(feeds[name], dtype=feeds[name].dtype) for name in symbol.list_inputs()]
    return [one.asnumpy() for one in as_list(mx.nd.CachedOp(symbol)(*inputs))]
