"""What the exporters share: a name for each value, and one error for all that a format lacks."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TypeVar

from zoo.card.class_names import listed
from zoo.errors import ZooError
from zoo.graph import Graph
from zoo.graph.node import Node, UnsupportedError

_T = TypeVar("_T")


def value_names(graph: Graph) -> dict[Node, list[str]]:
    """Name each node's outputs after it. MXNet lets layers share a name, also with a variable."""
    taken = {node.name for node in graph.nodes if node.is_variable}
    names = {}
    for index, node in enumerate(graph.nodes):
        is_free = node.is_variable or (node.name and node.name not in taken)
        name = node.name if is_free else f"{node.name}#{index}"
        taken.add(name)
        names[node] = [name, *(f"{name}:{slot}" for slot in range(1, len(node.shapes)))]
    return names


class Lacking:
    """Collects all that a format cannot express, for one error."""

    def __init__(self) -> None:
        self._layers: dict[str, list[str]] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._layers)

    def note(self, what: str, layer: str) -> None:
        self._layers[what].append(layer)

    def refuse(self, target: str, remedy: str, shown: int = 5) -> None:
        if self._layers:
            lines = "".join(f"\n  {what}: {listed(layers, shown)}" for what, layers in self._layers.items())
            raise ZooError(f"These operators have no translation to {target}:{lines}\n{remedy}")


def translate_each(
    graph: Graph, table: Mapping[str, _T], use: Callable[[Node, _T], None], target: str
) -> None:
    """Call ``use`` with each operator and its entry in the table. All that is lacking goes in one error."""
    lacking = Lacking()
    for node in graph.operators:
        if node.op not in table:
            lacking.note(node.op, node.name)
            continue
        try:
            use(node, table[node.op])
        except UnsupportedError as error:
            lacking.note(f"{node.op} {error}", node.name)
    lacking.refuse(target, "Rewrite them with other operators, or end the model before them with output=.")
