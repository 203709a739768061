"""What a converter for one ATen operator gets, besides the operator's own arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from zoo.formats.aten.net import Net
from zoo.formats.layer import Tensor
from zoo.graph import Shape
from zoo.runtime import Symbol


@dataclass(frozen=True)
class AtenCall:
    net: Net
    # The operator's name without its overload, and the operator itself
    op: str
    target: Any
    # The shape of each of its results
    shapes: list[Shape]
    # The innermost module that runs it: its path, and its class
    module: str
    kind: str

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def name(self) -> str | None:
        """The name for a layer, which is the path of its module."""
        return self.module or None


Result = Symbol | Tensor
# It takes an AtenCall, and then all of the operator's arguments in the order of its schema.
Converter = Callable[..., Result | list[Result]]
