"""The layer that a Caffe or Darknet converter gets, and the tensors that pass between converters."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from zoo.errors import ZooError
from zoo.formats import limits
from zoo.graph import Arrays, Shape, shape_of
from zoo.runtime import Symbol, explained, mx

# Notes on an operator, for writing it back: its layer's place in the file, and its Caffe Scale's name
PLACE_NOTE, SCALE_NOTE = "__place__", "__scale__"


@dataclass(frozen=True, eq=False)
class Tensor:
    """A symbol and its shape. A scalar has the shape (), and a symbol of shape (1,)."""

    symbol: Symbol
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)


class StoredTensor(NamedTuple):
    """A tensor in the weights file, and the variable that it fills."""

    name: str
    shape: Shape


@dataclass
class SourceLayer:
    """A layer of the imported file. ``inputs`` are symbols, and ``shapes`` their shapes, batch first."""

    name: str
    shapes: list[Shape]
    inputs: list[Symbol] = field(init=False)
    stored: list[StoredTensor] = field(default_factory=list, init=False)
    # Edit the loaded weights, where the file stores something other than the variable's value.
    after_loading: list[Callable[[Arrays], None]] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.inputs = [mx.sym.var(f"input/{index}", shape=shape) for index, shape in enumerate(self.shapes)]

    @property
    def input(self) -> Symbol:
        if len(self.inputs) != 1:
            raise ZooError(f"it has {len(self.inputs)} inputs. Give it one.")
        return self.inputs[0]

    @property
    def shape(self) -> Shape:
        """The shape of the first input."""
        if not self.shapes:
            raise ZooError("it has no input. Give it one.")
        return self.shapes[0]

    @property
    def map_shape(self) -> Shape:
        """(channels, height, width) of the first input."""
        if len(self.shape) != 4:
            raise ZooError(f"it needs a feature map, but gets {self.shape[1:]}. Check its input.")
        return self.shape[1:]

    def weight(self, part: str, shape: Shape, **settings: Any) -> Symbol:
        """Make a variable for the layer's next tensor in the weights file. ``settings`` go to mx.sym.var."""
        name, shape = f"{self.name}_{part}", tuple(shape)
        limits.check_tensor(name, shape)
        self.stored.append(StoredTensor(name, shape))
        return mx.sym.var(name, shape=shape, **settings)


_L = TypeVar("_L", bound=SourceLayer)


def attach(layer: _L, convert: Callable[[_L], Any], inputs: list[Tensor]) -> list[Tensor]:
    """Convert a layer on stand-ins for its inputs, then join it to the real ones.

    Shapes are thus inferred for one layer at a time: quickly, and with errors that belong to it.
    """
    with explained("its settings do not fit its input", "Correct this layer, or the input's shape."):
        result = convert(layer)
        outputs = as_list(result)
        if not all(isinstance(output, mx.sym.Symbol) for output in outputs):
            raise ZooError(f"its converter returned {result!r}. Return a symbol, or a list of them.")
        shapes = [shape_of(output) for output in outputs]
        for shape in shapes:
            limits.check_tensor("its output", shape[1:])
        real = {stand_in.name: tensor.symbol for stand_in, tensor in zip(layer.inputs, inputs, strict=True)}
        return [Tensor(_joined(output, real), shape) for output, shape in zip(outputs, shapes, strict=True)]


def as_list(result: Any) -> list[Any]:
    """List the outputs of a converter, which returns either one or a list."""
    return result if isinstance(result, list) else [result]


def _joined(output: Symbol, real: dict[str, Symbol]) -> Symbol:
    if output.name in real:
        return real[output.name]
    used = output.list_inputs()
    return output(**{name: symbol for name, symbol in real.items() if name in used})
