"""A symbol as a list of operators with typed settings, for translation into another framework."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from zoo.card.class_names import listed
from zoo.errors import ZooError
from zoo.graph import Graph, Shape
from zoo.runtime import Symbol, explained, json_of

_T = TypeVar("_T")


class UnsupportedError(Exception):
    """Completes the sentence "OPERATOR ...", as in "with a layout of NHWC"."""


@dataclass(frozen=True)
class Operator:
    """``inputs`` and ``outputs`` name values. A variable's value has the variable's name."""

    name: str
    op: str
    attrs: dict[str, str]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # Those of the inputs, for the batch that the program was made with
    shapes: tuple[Shape, ...]

    @property
    def rank(self) -> int:
        return len(self.shapes[0])

    def text(self, key: str, default: str = "") -> str:
        value = self.attrs.get(key, "None")
        return default if value == "None" else value

    def flag(self, key: str, default: bool = False) -> bool:
        return self.text(key, str(default)).lower() in ("true", "1")

    def real(self, key: str, default: float = 0) -> float:
        return float(self.text(key, str(default)))

    def integer(self, key: str, default: int = 0) -> int:
        return int(self.real(key, default))

    def integers(self, key: str, default: tuple[int, ...] = ()) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"-?\d+", self.text(key)))) or default

    def bounds(self, key: str) -> list[int | None]:
        """A tuple that may hold None."""
        return [
            None if one == "None" else int(one) for one in re.findall(r"-?\d+|None", self.attrs.get(key, ""))
        ]

    def axis(self, key: str = "axis", default: int = 0) -> int:
        return self.integer(key, default) % self.rank

    def require(self, key: str, *allowed: str) -> None:
        """The first of ``allowed`` is MXNet's default."""
        if (value := self.text(key, allowed[0])).lower() not in map(str.lower, allowed):
            raise UnsupportedError(f"with {key}={value}")


@dataclass(frozen=True)
class Program:
    operators: tuple[Operator, ...]
    result: str
    shapes: dict[str, Shape]


def program_of(symbol: Symbol, input_shapes: Mapping[str, Shape]) -> Program:
    graph, internals = Graph(symbol), symbol.get_internals()
    with explained("The model does not fit its input", "Choose another input size."):
        sizes = internals.infer_shape_partial(**input_shapes)[1]
    names = _unique_names(graph)
    shapes, outputs = {}, defaultdict(list)
    for (index, slot, _), size in zip(json.loads(json_of(internals))["heads"], sizes, strict=True):
        outputs[graph.nodes[index]].append(name := names[index] + f":{slot}" * bool(slot))
        shapes[name] = tuple(map(int, size))
    operators = []
    for node in graph.operators:
        inputs = tuple(outputs[source][slot] for source, slot in node.inputs)
        given = tuple(shapes[name] for name in inputs)
        operators.append(Operator(node.name, node.op, node.attrs, inputs, tuple(outputs[node]), given))
    head, slot = graph.heads[0]
    return Program(tuple(operators), outputs[head][slot], shapes)


def translate_each(program: Program, translate: Callable[[Operator], _T], target: str) -> list[_T]:
    """Whatever ``translate`` lacks is listed in one error."""
    results, lacking = [], defaultdict(list)
    for operator in program.operators:
        try:
            results.append(translate(operator))
        except UnsupportedError as error:
            lacking[f"{operator.op} {error}".strip()].append(operator.name)
    if lacking:
        lines = "".join(f"\n  {what}: {listed(layers)}" for what, layers in lacking.items())
        raise ZooError(
            f"These operators have no translation to {target}:{lines}\n"
            "Rewrite them with other operators, or end the model before them with output=."
        )
    return results


def from_table(table: Mapping[str, _T], operator: Operator) -> _T:
    if operator.op not in table:
        raise UnsupportedError
    return table[operator.op]


def _unique_names(graph: Graph) -> list[str]:
    """MXNet lets layers share a name, with one another and with a variable."""
    taken, names = {node.name for node in graph.nodes if node.is_variable}, []
    for index, node in enumerate(graph.nodes):
        is_free = node.is_variable or (node.name and node.name not in taken)
        names.append(node.name if is_free else f"{node.name}#{index}")
        taken.add(names[-1])
    return names
