"""A symbol as a ``torch.nn.Module``."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zoo.errors import ZooError
from zoo.formats.torch.layers import LAYERS, TAKE_MODE, Function
from zoo.formats.torch.tensors import TENSORS
from zoo.graph import Arrays, Graph, Shape
from zoo.graph.program import Operator, Program, from_table, program_of, translate_each
from zoo.runtime import Symbol

TRANSLATORS = LAYERS | TENSORS
# The gradients of these do not need their output, so a ReLU may overwrite it.
_OVERWRITABLE = ("BatchNorm", "Convolution", "FullyConnected", "elemwise_add", "broadcast_add")


class _Step(NamedTuple):
    function: Function
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    takes_mode: bool
    # The values that no later step reads
    drops: tuple[str, ...]


class SymbolModule(nn.Module):
    """Its parameters and buffers have the names of the symbol's arrays."""

    def __init__(self, symbol: Symbol, arrays: Arrays, input_shapes: Mapping[str, Shape]) -> None:
        super().__init__()
        self._program, self._inputs = program_of(symbol, input_shapes), tuple(input_shapes)
        self._steps = _steps(self._program)
        trainable, statistics = (
            {node.name for node in Graph(symbol).trainable()},
            symbol.list_auxiliary_states(),
        )
        self._paths = tuple(
            (name, tuple(name.split("."))) for name in symbol.list_inputs() if name not in input_shapes
        )
        for name, path in self._paths:
            tensor = torch.tensor(arrays[name], dtype=torch.float32)
            self._register(
                name, path, tensor if name in statistics else nn.Parameter(tensor, name in trainable)
            )

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.run(inputs, None)

    def run(self, inputs: tuple[Tensor, ...], watch: Callable[[int, Tensor], None] | None) -> Tensor:
        """``watch`` gets each operator's place in ``operators``, and its output while that is intact."""
        values = dict(zip(self._inputs, inputs, strict=True))
        for name, path in self._paths:
            found: Any = self
            for part in path:
                found = getattr(found, part)
            values[name] = found
        for place, (function, names, outputs, takes_mode, drops) in enumerate(self._steps):
            operands = [values[name] for name in names]
            result = function(*operands, self.training) if takes_mode else function(*operands)
            if len(outputs) == 1:
                values[outputs[0]] = result
            else:
                values.update(zip(outputs, result, strict=True))
            if watch:
                watch(place, values[outputs[0]])
            for name in drops:
                del values[name]
        return values[self._program.result]

    @property
    def operators(self) -> tuple[Operator, ...]:
        return self._program.operators

    def extra_repr(self) -> str:
        counts = Counter(operator.op for operator in self.operators)
        return ", ".join(f"{count} {op}" for op, count in counts.most_common())

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_steps": ()}  # Closures cannot be pickled.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._steps = _steps(self._program)

    def _register(self, name: str, path: tuple[str, ...], tensor: Tensor) -> None:
        """PyTorch keeps the dot for submodules, so each one in a name becomes such."""
        owner: nn.Module = self
        try:
            for part in path[:-1]:
                if part not in owner._modules:
                    owner.add_module(part, nn.Module())
                owner = owner.get_submodule(part)
            if isinstance(tensor, nn.Parameter):
                owner.register_parameter(path[-1], tensor)
            else:
                owner.register_buffer(path[-1], tensor)
        except KeyError as error:
            raise ZooError(f"PyTorch cannot name an array {name!r}: {error.args[0]}. Rename it.") from error


def _steps(program: Program) -> tuple[_Step, ...]:
    functions = translate_each(program, lambda one: from_table(TRANSLATORS, one)(one), "PyTorch")
    readers = Counter(name for operator in program.operators for name in operator.inputs) + Counter(
        [program.result]
    )
    spare = {
        one.outputs[0]
        for one in program.operators
        if one.op in _OVERWRITABLE and readers[one.outputs[0]] == 1
    }
    steps = []
    for operator, function in zip(program.operators, functions, strict=True):
        readers.subtract(operator.inputs)
        drops = tuple(name for name in dict.fromkeys(operator.inputs) if not readers[name])
        function = torch.relu_ if function is torch.relu and operator.inputs[0] in spare else function
        steps.append(_Step(function, operator.inputs, operator.outputs, operator.op in TAKE_MODE, drops))
    return tuple(steps)
