"""Starting values for a symbol's weights.

Gluon's SymbolBlock applies one rule to every weight, which gives BatchNorm a random variance. Here a
variable's own ``init`` wins, and otherwise its place in its operator decides, whatever its name.
"""

from collections.abc import Container
from typing import Any

import numpy as np

from zoo.errors import ZooError
from zoo.formats.caffe import fillers
from zoo.graph import Arrays, Graph, Shape, array_shapes
from zoo.runtime import Symbol, mx


def checked_seed(seed: Any) -> int | None:
    if seed is None:
        return None
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 1 << 31:
        raise ZooError(f"seed must be a whole number from 0 to 2**31 - 1, not {seed!r}.")
    return int(seed)


def initial_arrays(symbol: Symbol, input_shape: Shape, seed: int | None, skip: Container[str] = ()) -> Arrays:
    """Draw from MXNet's generator, seeding it first unless ``seed`` is None."""
    shapes = {
        name: shape for name, shape in array_shapes(symbol, (1, *input_shape))[0].items() if name not in skip
    }
    if seed is not None:
        mx.random.seed(checked_seed(seed))
    graph = Graph(symbol)
    rules = _rules(graph, shapes)
    stated = {node.name: node.attrs.get(fillers.ATTRIBUTE) for node in graph.nodes if node.is_variable}
    return {name: _start(name, shape, rules[name], stated[name]) for name, shape in shapes.items()}


def _start(name: str, shape: Shape, rule: Any, filler: str | None) -> Any:
    if filler:
        generator = np.random.default_rng(mx.nd.random.randint(0, 1 << 30, ctx=mx.cpu()).asscalar())
        return fillers.fill(filler, shape, generator).astype(np.float32)
    array = mx.nd.zeros(shape, mx.cpu())
    rule._init_weight(name, array)  # The public call picks a rule by the name's ending.
    return array.asnumpy()


def _rules(graph: Graph, shapes: dict[str, Shape]) -> dict[str, Any]:
    he_normal = mx.init.Xavier(rnd_type="gaussian", factor_type="in", magnitude=2)
    rules = {name: mx.init.Zero() for name in shapes}
    rules |= {name: he_normal for name, shape in shapes.items() if len(shape) > 1}
    for node in graph.operators:
        for slot in node.kind.ones:
            rules[node.input(slot).name] = mx.init.One()
    for node in graph.nodes:
        if node.is_variable and node.name in shapes and "__init__" in node.attrs:
            try:
                rules[node.name] = mx.init.create(node.attrs["__init__"])
            except (AssertionError, TypeError, ValueError) as error:
                raise ZooError(
                    f"MXNet does not know the initializer of {node.name}. Pass weights."
                ) from error
    return rules
