"""A symbol as plain nodes: inspect, cut and rewrite."""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from zoo.errors import ZooError, suggest
from zoo.runtime import Symbol, explained, json_of, mx

Shape = tuple[int, ...]
# A graph's weights and statistics, by the names of their variables
Arrays = dict[str, NDArray[Any]]
INPUT = "data"


@dataclass(frozen=True, eq=False)
class Node:
    """An operator, or a variable if ``op`` is "null". An input is a node and one of its outputs."""

    name: str
    op: str
    attrs: dict[str, str]
    inputs: tuple[tuple["Node", int], ...]

    @property
    def is_variable(self) -> bool:
        return self.op == "null"

    def input(self, slot: int) -> "Node":
        return self.inputs[slot][0]

    def flag(self, name: str, default: bool) -> bool:
        return self.attrs.get(name, str(default)).lower() in ("true", "1")

    def numbers(self, name: str) -> list[int]:
        return [int(one) for one in re.findall(r"-?\d+", self.attrs.get(name, ""))]

    def multiplier(self, name: str) -> float:
        """The variable's ``lr_mult`` or ``wd_mult``."""
        return float(self.attrs.get(f"__{name}__", 1))


class Graph:
    def __init__(self, symbol: Symbol) -> None:
        content = json.loads(json_of(symbol))
        self.symbol = symbol
        self.nodes: list[Node] = []
        for entry in content["nodes"]:
            inputs = tuple((self.nodes[node], output) for node, output, *_ in entry["inputs"])
            self.nodes.append(Node(entry["name"], entry["op"], entry.get("attrs", {}), inputs))
        self.heads = [(self.nodes[node], output) for node, output, *_ in content["heads"]]

    @property
    def operators(self) -> list[Node]:
        return [node for node in self.nodes if not node.is_variable]

    def readers(self) -> Counter[Node]:
        """How often each node is read. Being an output of the graph counts."""
        return Counter(
            node for node, _ in (*self.heads, *(one for node in self.nodes for one in node.inputs))
        )

    def trainable(self) -> list[Node]:
        """The variables that training changes by gradient."""
        fixed = {INPUT, *self.symbol.list_auxiliary_states()}
        fixed.update(
            node.input(1).name
            for node in self.nodes
            if node.op == "BatchNorm" and node.flag("fix_gamma", default=True)
        )
        return [
            node
            for node in self.nodes
            if node.is_variable and node.name not in fixed and node.multiplier("lr_mult") != 0
        ]

    def output(self, node: Node, index: int = 0) -> Symbol:
        """The graph cut after ``node``."""
        return self.outputs()[node][index]

    def outputs(self) -> dict[Node, list[Symbol]]:
        """The outputs of every node. MXNet lists internals in the order of the nodes."""
        internals = self.symbol.get_internals()
        by_node: dict[Node, list[Symbol]] = {node: [] for node in self.nodes}
        for position, (node, _, _) in enumerate(json.loads(json_of(internals))["heads"]):
            by_node[self.nodes[node]].append(internals[position])
        return by_node

    def rewritten(self, rule: Callable[[Node, Node], Node]) -> Symbol:
        """A copy in which ``rule(original, copy)`` takes each node's place. A copy reads the new nodes."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = rule(node, replace(node, inputs=tuple((new[one], slot) for one, slot in node.inputs)))
        return symbol_of([(new[node], slot) for node, slot in self.heads], list(new.values()))

    def layer(self, name: str) -> Node:
        by_name = {node.name: node for node in self.operators}
        if name not in by_name:
            raise ZooError(f"The model has no layer {name!r}. {suggest(name, by_name)}")
        return by_name[name]

    def output_shapes(self, batch_shape: Shape) -> dict[Node, Shape]:
        """The shape of each node's first output."""
        return {node: shape for (node, slot), shape in self.port_shapes(batch_shape).items() if not slot}

    def port_shapes(self, batch_shape: Shape) -> dict[tuple[Node, int], Shape]:
        """The shape of every output of every node."""
        ports = [(node, slot) for node, outputs in self.outputs().items() for slot in range(len(outputs))]
        return dict(zip(ports, _infer(self.symbol.get_internals(), batch_shape)[1], strict=True))


def array_shapes(symbol: Symbol, batch_shape: Shape) -> tuple[dict[str, Shape], list[Shape]]:
    """The shapes of the symbol's arrays by name, and of its outputs."""
    arguments, outputs, states = _infer(symbol, batch_shape)
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    shapes = dict(zip(names, arguments + states, strict=True))
    del shapes[INPUT]
    return shapes, outputs


def shape_of(layer: Symbol) -> Shape:
    """A layer's output shape, while a builder runs: its input variable then carries a shape."""
    shapes = layer.infer_shape_partial()[1]
    if not shapes or not shapes[0] or not all(shapes[0]):
        raise ZooError(
            f"The shape of {layer.name} is unknown or empty. Give its input a shape, or a larger one."
        )
    return shapes[0]


def without_input_shape(symbol: Symbol) -> Symbol:
    """Drop the shape a builder saw, so that the symbol binds at any batch size in plain MXNet."""
    return Graph(symbol).rewritten(
        lambda _, node: replace(node, attrs={}) if node.is_variable and node.name == INPUT else node
    )


def symbol_of(heads: list[tuple[Node, int]], nodes: list[Node]) -> Symbol:
    """``nodes`` is in running order, but may leave out what a rule added, which keeps recursion shallow."""
    places: dict[Node, int] = {}
    entries: list[dict[str, Any]] = []

    def place(node: Node) -> int:
        if node not in places:
            inputs = [[place(source), slot, 0] for source, slot in node.inputs]
            places[node] = len(entries)
            entries.append({"op": node.op, "name": node.name, "attrs": node.attrs, "inputs": inputs})
        return places[node]

    for node in nodes:
        place(node)
    content = {
        "nodes": entries,
        "arg_nodes": [index for node, index in places.items() if node.is_variable],
        "heads": [[place(node), slot, 0] for node, slot in heads],
        "attrs": {"mxnet_version": ["int", 10901]},  # Without it, MXNet upgrades the graph from 0.8.
    }
    return mx.sym.load_json(json.dumps(content, ensure_ascii=False))


def _infer(symbol: Symbol, batch_shape: Shape) -> Any:
    with explained(f"The model does not fit an input of {batch_shape[1:]}", "Choose another input size."):
        arguments, outputs, states = symbol.infer_shape_partial(**{INPUT: batch_shape})
    named = zip(symbol.list_arguments(), arguments, strict=True)
    unknown = [name for name, shape in named if not shape or not all(shape)]
    if unknown:
        raise ZooError(
            f"The shape of {', '.join(unknown[:5])} does not follow from an input of {batch_shape[1:]}. "
            "Use a larger input, or give the variable a shape."
        )
    return arguments, outputs, states
