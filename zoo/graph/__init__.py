"""The one form of a graph: an MXNet symbol as typed nodes, to inspect, cut and rewrite."""

import json
from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from zoo.errors import ZooError, suggest
from zoo.graph.node import Node, Port
from zoo.graph.node import Shape as Shape
from zoo.runtime import Symbol, explained, json_of, mx

# A graph's weights and statistics, by the names of their variables
Arrays = dict[str, NDArray[Any]]
INPUT = "data"


class Graph:
    """Given the shape of a batch, or that of each input by name, its nodes know their shapes."""

    def __init__(self, symbol: Symbol, input_shapes: Shape | Mapping[str, Shape] | None = None) -> None:
        self.symbol = symbol
        self.input_shapes = {INPUT: input_shapes} if isinstance(input_shapes, tuple) else input_shapes

    @cached_property
    def nodes(self) -> list[Node]:
        """In running order."""
        entries = self._content["nodes"]
        shapes: list[list[Shape]] = [[] for _ in entries]
        if self.input_shapes:
            internals = self.symbol.get_internals()
            for index, shape in zip(_owners(internals), _infer(internals, self.input_shapes)[1], strict=True):
                shapes[index].append(tuple(map(int, shape)))
        nodes: list[Node] = []
        for entry, own in zip(entries, shapes, strict=True):
            inputs = tuple((nodes[index], output) for index, output, *_ in entry["inputs"])
            nodes.append(Node(entry["name"], entry["op"], entry.get("attrs", {}), inputs, tuple(own)))
        return nodes

    @property
    def heads(self) -> list[Port]:
        return [(self.nodes[index], output) for index, output, *_ in self._content["heads"]]

    @cached_property
    def _content(self) -> dict[str, Any]:
        return json.loads(json_of(self.symbol))

    @property
    def operators(self) -> list[Node]:
        return [node for node in self.nodes if not node.is_variable]

    def readers(self) -> Counter[Node]:
        """Count how often each node is read. Being an output of the graph counts."""
        ports = [*self.heads, *(port for node in self.nodes for port in node.inputs)]
        return Counter(node for node, _ in ports)

    def descendants(self, names: Container[str]) -> list[Node]:
        """List the variables of these names and every node that depends on them, in running order."""
        found: dict[Node, None] = {}
        for node in self.nodes:
            is_named = node.is_variable and node.name in names
            if is_named or any(source in found for source in node.sources()):
                found[node] = None
        return list(found)

    def computed_from_images(self) -> set[Node]:
        return set(self.descendants({INPUT}))

    def trainable(self) -> list[Node]:
        """List the variables that training changes by gradient."""
        fixed = {INPUT, *self.symbol.list_auxiliary_states(), *self.fixed_gammas()}
        return [
            node
            for node in self.nodes
            if node.is_variable and node.name not in fixed and node.multiplier("lr_mult") != 0
        ]

    def fixed_gammas(self) -> list[str]:
        """Name the arrays in whose place BatchNorm takes ones."""
        return [node.input(1).name for node in self.nodes if node.op == "BatchNorm" and node["fix_gamma"]]

    def output(self, node: Node, index: int = 0) -> Symbol:
        """Cut the graph after ``node``."""
        return self.outputs()[node][index]

    def outputs(self) -> dict[Node, list[Symbol]]:
        internals = self.symbol.get_internals()
        by_node: dict[Node, list[Symbol]] = {node: [] for node in self.nodes}
        for position, index in enumerate(_owners(internals)):
            by_node[self.nodes[index]].append(internals[position])
        return by_node

    def rewritten(self, rule: Callable[[Node, Node], Node], keep_shapes: bool = False) -> "Graph":
        """Give a graph in which ``rule(original, copy)`` takes each node's place.

        A copy reads the new nodes, which need not know their shapes. ``keep_shapes`` writes each array's
        shape into its variable, for a rule through whose nodes MXNet cannot infer it.
        """
        new: dict[Node, Node] = {}
        has_changed = False
        for node in self.nodes:
            copy = replace(node, inputs=tuple((new[source], slot) for source, slot in node.inputs))
            if keep_shapes and node.is_variable and node.name != INPUT:
                copy = copy.changed(__shape__=node.shape)
            new[node] = rule(node, copy)
            has_changed = has_changed or new[node] is not copy
        if not has_changed:
            return self
        heads = [(new[node], slot) for node, slot in self.heads]
        return Graph(symbol_of(heads, list(new.values())), self.input_shapes)

    def layer(self, name: str) -> Node:
        by_name = {node.name: node for node in self.operators}
        if name not in by_name:
            raise ZooError(f"The model has no layer {name!r}. {suggest(str(name), by_name)}")
        return by_name[name]


def array_shapes(symbol: Symbol, batch_shape: Shape) -> tuple[dict[str, Shape], list[Shape]]:
    """Give the shapes of the symbol's arrays by name, and of its outputs."""
    arguments, outputs, states = _infer(symbol, {INPUT: batch_shape})
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    shapes = dict(zip(names, arguments + states, strict=True))
    del shapes[INPUT]
    return shapes, outputs


def shape_of(layer: Symbol) -> Shape:
    """Give a layer's output shape, while a builder runs: its input variable then carries a shape."""
    shapes = layer.infer_shape_partial()[1]
    if not shapes or not shapes[0] or not all(shapes[0]):
        raise ZooError(
            f"The shape of {layer.name} is unknown or empty. Give its input a shape, or a larger one."
        )
    return shapes[0]


def without_input_shape(symbol: Symbol) -> Symbol:
    """Drop the shape a builder saw, so that the symbol binds at any batch size in plain MXNet."""

    def bare(_original: Node, node: Node) -> Node:
        return replace(node, attrs={}) if node.is_variable and node.name == INPUT else node

    return Graph(symbol).rewritten(bare).symbol


def symbol_of(heads: list[Port], nodes: list[Node]) -> Symbol:
    """Make a symbol. ``nodes`` lists most of them in running order, which keeps recursion shallow."""
    return mx.sym.load_json(json.dumps(_as_json(heads, nodes), ensure_ascii=False))


def _as_json(heads: list[Port], nodes: list[Node]) -> dict[str, Any]:
    places: dict[Node, int] = {}
    entries: list[dict[str, Any]] = []

    def place(node: Node) -> int:
        if node not in places:
            inputs = [[place(source), slot, 0] for source, slot in node.inputs]
            places[node] = len(entries)
            entries.append({"op": node.op, "name": node.name, "attrs": node.attrs, "inputs": inputs})
            if node.body:
                entries[-1]["subgraphs"] = [_as_json([node.body], [])]
        return places[node]

    for node in nodes:
        place(node)
    return {
        "heads": [[place(node), slot, 0] for node, slot in heads],
        "nodes": entries,
        "arg_nodes": [index for node, index in places.items() if node.is_variable],
        "attrs": {"mxnet_version": ["int", 10901]},  # Without it, MXNet upgrades the graph from 0.8.
    }


def _owners(internals: Symbol) -> list[int]:
    """Give, for each output of a symbol's internals, the place of its node among the symbol's nodes."""
    return [index for index, _, _ in json.loads(json_of(internals))["heads"]]


def _infer(symbol: Symbol, input_shapes: Mapping[str, Shape]) -> Any:
    size = next(iter(input_shapes.values()))[1:]
    remedy = "Use the input shape that it was made for, or correct that layer."
    with explained(f"The model does not fit an input of {size}", remedy):
        arguments, outputs, states = symbol.infer_shape_partial(**input_shapes)
    named = zip(symbol.list_arguments(), arguments, strict=True)
    unknown = [name for name, shape in named if not shape or not all(shape)]
    if unknown:
        raise ZooError(
            f"The shape of {', '.join(unknown[:5])} does not follow from an input of {size}. "
            "Use a larger input, or give the variable a shape."
        )
    return arguments, outputs, states
