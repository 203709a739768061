"""One operator or variable of a graph."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from zoo.graph.operators import OPERATORS, UNKNOWN, Kind

Shape = tuple[int, ...]
# A node, and the number of one of its outputs
Port = tuple["Node", int]
_N = TypeVar("_N")


class UnsupportedError(Exception):
    """Completes the sentence "OPERATOR ...", as in "with a layout of NHWC"."""


@dataclass(frozen=True, eq=False)
class Node:
    """An operator, or a variable if ``op`` is "null". ``node["eps"]`` gives a setting, typed."""

    name: str
    op: str
    # The settings as MXNet writes them, and its notes, whose names start with two underscores
    attrs: dict[str, str]
    inputs: tuple[Port, ...] = field(repr=False)
    # Those of its outputs, if its graph was given the shape of its input
    shapes: tuple[Shape, ...] = ()
    # What a fused operator holds
    body: Port | None = field(default=None, repr=False)

    def __getitem__(self, setting: str) -> Any:
        """Give a setting's value, or else its default. One that has neither gives None."""
        declared = self.kind.settings[setting]
        is_type = isinstance(declared, type)
        text = self.attrs.get(setting, "None")
        if text == "None":
            return None if is_type else declared
        return _parsed(text, declared if is_type else type(declared))

    @property
    def kind(self) -> Kind:
        return OPERATORS.get(self.op, UNKNOWN)

    @property
    def is_variable(self) -> bool:
        return self.op == "null"

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def input_shapes(self) -> list[Shape]:
        return [source.shapes[output] for source, output in self.inputs]

    @property
    def rank(self) -> int:
        """The number of axes of its first input."""
        return len(self.input_shapes[0])

    @property
    def activation(self) -> str | None:
        """The function of an Activation or a LeakyReLU."""
        return self["act_type"] if "act_type" in self.kind.settings else None

    def input(self, slot: int) -> "Node":
        return self.inputs[slot][0]

    def sources(self) -> list["Node"]:
        return [source for source, _ in self.inputs]

    def axis(self, setting: str = "axis") -> int:
        """Give a setting that names an axis of the first input, counted from 0."""
        return self[setting] % self.rank

    def settings(self) -> dict[str, str]:
        """Give ``attrs`` without the notes."""
        return {key: text for key, text in self.attrs.items() if not key.startswith("__")}

    def multiplier(self, name: str) -> float:
        """Give a variable's ``lr_mult`` or ``wd_mult``."""
        return float(self.attrs.get(f"__{name}__", 1))

    def require(self, setting: str, *allowed: object) -> None:
        """Refuse to translate it unless the setting has one of these values."""
        if self[setting] not in allowed:
            raise UnsupportedError(f"with {setting}={self[setting]}")

    def changed(self, **settings: object) -> "Node":
        return replace(self, attrs=self.attrs | _as_text(settings))


def operator(name: str, op: str, /, *inputs: Node | Port, **settings: object) -> Node:
    """Make a node. An input that is a node stands for its first output."""
    ports = tuple((one, 0) if isinstance(one, Node) else one for one in inputs)
    return Node(name, op, _as_text(settings), ports)


def variable(name: str, **notes: object) -> Node:
    return Node(name, "null", {f"__{key}__": str(value) for key, value in notes.items()}, ())


def ancestors(nodes: Iterable[_N], sources_of: Callable[[_N], Iterable[_N]]) -> set[_N]:
    """Collect the nodes and all that they read, in a graph of any format."""
    found: set[_N] = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            waiting += sources_of(node)
    return found


def _as_text(settings: dict[str, object]) -> dict[str, str]:
    return {key: str(value) for key, value in settings.items()}


def _parsed(text: str, kind: type) -> Any:
    if kind is bool:
        return text.lower() in ("true", "1")
    if kind is tuple:
        return tuple(None if one == "None" else int(one) for one in re.findall(r"-?\d+|None", text))
    return int(float(text)) if kind is int else kind(text)
