"""A symbol as a ``torch.nn.Module``."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from zoo.errors import ZooError
from zoo.formats.torch.fusions import fusions_in
from zoo.formats.torch.layers import LAYERS, Function
from zoo.formats.torch.tensors import TENSORS
from zoo.graph import Arrays, Graph, Shape
from zoo.graph.node import Node
from zoo.graph.translation import translate_each, value_names

TRANSLATORS = LAYERS | TENSORS


class Kernels(NamedTuple):
    """The functions that run a graph. The defaults can be traced, and suit every device."""

    translators: Mapping[str, Callable[[Node], Function]] = TRANSLATORS
    attention: Function = functional.scaled_dot_product_attention


class _Instruction(NamedTuple):
    # The index of its operator among the graph's
    place: int
    function: Function
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    takes_mode: bool
    # The values that no later step reads
    drops: tuple[str, ...]


class SymbolModule(nn.Module):
    """Its parameters and buffers have the names of the symbol's variables."""

    _kernels = Kernels()

    def __init__(self, graph: Graph, arrays: Arrays) -> None:
        super().__init__()
        self._graph, self._inputs = graph, tuple(graph.input_shapes or ())
        self._steps, self._results = _steps(graph, self._kernels)
        trainable = {node.name for node in graph.trainable()}
        statistics = graph.symbol.list_auxiliary_states()
        names = [name for name in graph.symbol.list_inputs() if name not in self._inputs]
        self._paths = tuple((name, tuple(name.split("."))) for name in names)
        for name, path in self._paths:
            tensor = torch.tensor(arrays[name], dtype=torch.float32)
            if name not in statistics:
                tensor = nn.Parameter(tensor, name in trainable)
            self._register(name, path, tensor)

    def forward(self, *inputs: Tensor) -> Any:
        """Give the graph's output, or a tuple if it has several."""
        outputs = self.run(inputs, None)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, inputs: tuple[Tensor, ...], watch: Callable[[int, Tensor], None] | None) -> list[Tensor]:
        """Run the graph. ``watch`` gets each operator's place, and its output while that is intact."""
        values = dict(zip(self._inputs, inputs, strict=True))
        for name, path in self._paths:
            found: Any = self
            for part in path:
                found = getattr(found, part)
            values[name] = found
        for place, function, names, outputs, takes_mode, drops in self._steps:
            operands: list[Any] = [values[name] for name in names]
            if takes_mode:
                operands.append(self.training)
            result = function(*operands)
            if len(outputs) == 1:
                values[outputs[0]] = result
            else:
                values.update(zip(outputs, result, strict=True))
            if watch:
                watch(place, values[outputs[0]])
            for name in drops:
                del values[name]
        return [values[name] for name in self._results]

    def resize(self, image_shape: Shape) -> None:
        """Translate the graph again for images of another size. The weights stay."""
        self._graph = Graph(self._graph.symbol, (2, *image_shape))
        self._steps, _ = _steps(self._graph, self._kernels)

    def use(self, kernels: Kernels) -> None:
        """Translate the graph again with other kernels."""
        self._kernels = kernels
        self._steps, _ = _steps(self._graph, kernels)

    @property
    def operators(self) -> list[Node]:
        return self._graph.operators

    def extra_repr(self) -> str:
        counts = Counter(node.op for node in self.operators)
        return ", ".join(f"{count} {op}" for op, count in counts.most_common())

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the closures, which cannot be pickled, and the nodes, which link too deeply for that."""
        graph = Graph(self._graph.symbol, self._graph.input_shapes)
        return {**super().__getstate__(), "_steps": (), "_graph": graph}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._steps, _ = _steps(self._graph, self._kernels)

    def _register(self, name: str, path: tuple[str, ...], tensor: Tensor) -> None:
        """Add a tensor. PyTorch keeps the dot for submodules, so each part of its name becomes one."""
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
            raise ZooError(
                f"PyTorch cannot name a parameter {name!r}: {error.args[0]}. Rename it."
            ) from error


def check_translatable(graph: Graph) -> None:
    """Raise if PyTorch lacks one of the graph's operators or settings."""
    _steps(graph, Kernels())


def _steps(graph: Graph, kernels: Kernels) -> tuple[tuple[_Instruction, ...], tuple[str, ...]]:
    """Translate each operator, and name the values that are the results."""
    names, readers = value_names(graph), graph.readers()
    results = tuple(names[head][slot] for head, slot in graph.heads)
    fusions = fusions_in(graph, kernels.attention)
    absorbed = {inner for fusion in fusions.values() for inner in fusion.absorbed}
    places = {node: place for place, node in enumerate(graph.operators) if node not in absorbed}
    ports = {node: fusions[node].inputs if node in fusions else node.inputs for node in places}
    reads_left = Counter(names[source][slot] for read in ports.values() for source, slot in read)
    reads_left.update(results)
    steps = []

    def add(node: Node, translator: Callable[[Node], Function]) -> None:
        if node in absorbed:
            return
        function = fusions[node].function if node in fusions else translator(node)
        if function is torch.relu and node.input(0).kind.spares_output and readers[node.input(0)] == 1:
            function = torch.relu_
        inputs = tuple(names[source][slot] for source, slot in ports[node])
        reads_left.subtract(inputs)
        drops = tuple(name for name in dict.fromkeys(inputs) if not reads_left[name])
        takes_mode = node.kind.differs_in_training
        steps.append(_Instruction(places[node], function, inputs, tuple(names[node]), takes_mode, drops))

    translate_each(graph, kernels.translators, add, "PyTorch")
    return tuple(steps), results
