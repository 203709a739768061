"""What a converter for one ONNX node works with."""

import re
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from zoo.formats import limits
from zoo.formats.onnx.values import Known, OnnxTensor, Value
from zoo.graph import INPUT, Arrays, Shape
from zoo.graph.batch_axis import checked_axis, differing_axes, free_shape
from zoo.graph.node import UnsupportedError
from zoo.runtime import Symbol, mx


@dataclass
class Variables:
    """The model's variables so far, with their values, and the names that are taken."""

    # (lr_mult, wd_mult) by name, if the zoo wrote the file
    multipliers: dict[str, list[float]] | None = None
    arrays: Arrays = field(default_factory=dict)
    _symbols: dict[str, Symbol] = field(default_factory=dict)
    _taken: set[str] = field(default_factory=lambda: {INPUT})

    def new_name(self, wanted: str) -> str:
        stem = name = re.sub(r"\.\.+", ".", re.sub(r"[^\w./:#+-]", "_", wanted)).strip("./") or "unnamed"
        while name in self._taken:
            name = f"{stem}_{len(self._taken)}" if name == stem else f"{name}_"
        self._taken.add(name)
        return name

    def has(self, name: str, array: NDArray[Any]) -> bool:
        return name in self.arrays and np.array_equal(self.arrays[name], array)

    def add(self, wanted: str, array: NDArray[Any], learns: bool, may_share: bool) -> Symbol:
        limits.check_tensor(wanted, array.shape)
        if (may_share or self.multipliers is not None) and self.has(wanted, array):
            return self._symbols[wanted]
        name = self.new_name(wanted)
        lr_mult, wd_mult = (self.multipliers or {}).get(wanted, (float(learns), 1))
        stated = {key: value for key, value in (("lr_mult", lr_mult), ("wd_mult", wd_mult)) if value != 1}
        self.arrays[name] = np.array(array, np.float32, order="C")
        self._symbols[name] = mx.sym.var(name, shape=array.shape, **stated)
        return self._symbols[name]


class OnnxCall:
    """One node for its converter, which builds on placeholders so that shapes are inferred node by node."""

    def __init__(
        self, node: Any, inputs: list[Value | None], opset: int, variables: Variables, fixed_batch: int | None
    ) -> None:
        self.op, self.inputs, self.opset, self.fixed_batch = node.op_type, inputs, opset, fixed_batch
        self.output_count = len(node.output)
        self.name = variables.new_name(node.name or node.output[0])
        self._attributes = {one.name: helper.get_attribute_value(one) for one in node.attribute}
        self._variables = variables
        self._real: dict[str, OnnxTensor] = {}
        self._is_shared = False
        self._is_learned = any(isinstance(one, OnnxTensor) and one.is_learned for one in inputs)

    def attribute(self, name: str, default: Any = None) -> Any:
        """Read an attribute. Each can be read once. One that is never read refuses the node."""
        value = self._attributes.pop(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def require(self, name: str, *allowed: Any) -> Any:
        """Read an attribute that must have one of these values. The first is the default."""
        if (value := self.attribute(name, allowed[0])) not in allowed:
            raise UnsupportedError(f"with {name}={value}")
        return value

    def given(self, slot: int) -> Value | None:
        return self.inputs[slot] if slot < len(self.inputs) else None

    def tensor(self, slot: int = 0) -> OnnxTensor:
        if not isinstance(value := self.given(slot), OnnxTensor):
            raise UnsupportedError(f"with a constant as input {slot}")
        return value

    def known(self, slot: int) -> Known:
        if not isinstance(value := self.given(slot), Known):
            raise UnsupportedError(f"whose input {slot} is not a constant")
        return value

    def setting(self, name: str, slot: int, default: Any = None) -> Any:
        """Read a setting as Python numbers: an attribute in earlier opsets, and an input in later ones."""
        if self.given(slot):
            return self.known(slot).fixed().tolist()
        return self.attribute(name, default)

    @property
    def x(self) -> Symbol:
        return self.symbol(self.tensor())

    @property
    def shape(self) -> Shape:
        return self.tensor().shape

    @property
    def images(self) -> Symbol:
        """The first input, for a layer that takes (batch, channels, ...)."""
        if any(self.tensor().batch_axes):
            raise UnsupportedError("whose first axis is not the batch")
        return self.x

    def axis(self, axis: int, tensor: OnnxTensor | None = None) -> int:
        """Count an axis from the front, and refuse the batch axis."""
        tensor = tensor or self.tensor()
        return checked_axis(axis, len(tensor.shape), tensor.batch_axes)

    def symbol(self, tensor: OnnxTensor) -> Symbol:
        name = f"input/{len(self._real)}"
        self._real[name] = tensor
        return mx.sym.var(name)

    def weight(self, slot: int, part: str, array: NDArray[Any] | None = None, learns: bool = True) -> Symbol:
        """Make a variable for a constant input, or for ``array`` in its place."""
        known = self.given(slot)
        stored = known.stored if isinstance(known, Known) else None
        if array is None:
            array = self.known(slot).for_one_image()
        array = np.atleast_1d(array)
        self._is_learned |= learns
        name = stored or f"{self.name}_{part}"
        # Exporters store vectors once that are equal by chance. A matrix is truly shared, with its bias.
        self._is_shared |= array.ndim > 1 and self._variables.has(name, array)
        variable = self._variables.add(name, array, learns, may_share=self._is_shared)
        return self.symbol(OnnxTensor(variable, (array.shape, array.shape)))

    def constant(self, part: str, array: NDArray[Any]) -> Symbol:
        return self.weight(len(self.inputs), part, array, learns=False)

    def operand(self, slot: int) -> Symbol:
        """Return an input as a symbol.

        An initializer trains, unless it is one number, or comes before any layer as a mean pixel does.
        """
        if isinstance(value := self.inputs[slot], OnnxTensor):
            return self.symbol(value)
        known = self.known(slot)
        is_weight = self._variables.multipliers is not None or (self._is_learned and known.arrays[0].size > 1)
        array = self._once_for_all_images(known.for_one_image())
        return self.weight(slot, f"operand{slot}", array, learns=bool(known.stored) and is_weight)

    def _once_for_all_images(self, array: NDArray[Any]) -> NDArray[Any]:
        """Undo the repeats of a constant, such as a class token, for each image of a fixed batch."""
        tensor = next((one for one in self.inputs if isinstance(one, OnnxTensor)), None)
        if not tensor or not tensor.batch_axes or array.ndim != len(tensor.shape):
            return array
        once = array.take([0], tensor.batch_axes[0])
        return once if (array == once).all() else array

    def reshaped(self, x: Symbol, shapes: Sequence[Sequence[int]]) -> Symbol:
        """Reshape to a shape that is given for both batch sizes."""
        first, second = map(tuple, shapes)
        if not first or not all(first):
            raise UnsupportedError(f"to the shape {first}")
        return mx.sym.reshape(x, free_shape(first, differing_axes(first, second)))

    def finish(self, outputs: list[Symbol]) -> list[OnnxTensor]:
        if self._attributes:
            raise UnsupportedError(f"with {', '.join(self._attributes)}")
        names = [self.name, *(self._variables.new_name(f"{self.name}_{n}") for n in range(1, len(outputs)))]
        return [self._joined(output, name) for output, name in zip(outputs, names, strict=True)]

    def _joined(self, output: Symbol, name: str) -> OnnxTensor:
        if output.name in self._real:
            output = mx.sym.identity(output)
        used = {key: self._real[key] for key in output.list_inputs()}
        with redirect_stdout(None):  # MXNet prints the shapes before it raises.
            feeds = [{key: one.shapes[probe] for key, one in used.items()} for probe in (0, 1)]
            inferred = [output.infer_shape(**shapes) for shapes in feeds]
        first, second = (tuple(map(int, outputs[0])) for _, outputs, _ in inferred)
        limits.check_tensor(name, first[1:] or first)
        has_batch = any(one.batch_axes for one in used.values())
        if len(differing_axes(first, second)) != has_batch:
            raise UnsupportedError("that mixes the images of a batch")
        symbol = output(name=name, **{key: one.symbol for key, one in used.items()})
        return OnnxTensor(symbol, (first, second), self._is_learned)
