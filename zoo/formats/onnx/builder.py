"""Collects the nodes of an ONNX graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from zoo.formats.layer import as_list
from zoo.graph import INPUT, Graph, Shape
from zoo.graph.batch_axis import differing_axes, free_shape
from zoo.graph.node import Node
from zoo.graph.translation import UniqueNames, value_names


class OnnxBuilder:
    def __init__(self, graph: Graph, for_other_batch: Graph, opset: int, half: bool = False) -> None:
        """For a fixed batch size, the two graphs are the same."""
        self.opset = opset
        self.floats = np.dtype("f2" if half else "f4")
        # The weights that stay float32 in a graph of float16
        self.unrounded: set[str] = set()
        self.nodes: list[Any] = []
        self.names = value_names(graph)
        self.taken = UniqueNames(chain.from_iterable(self.names.values()))
        self._for_other_batch = dict(zip(graph.nodes, for_other_batch.nodes, strict=True))
        # The layer that is being written, which new values are named after
        self._layer = INPUT

    def write(self, node: Node, writer: Any) -> None:
        """Add an operator by its writer, and give its values the names that they have in the symbol."""
        self._layer, first = self.names[node][0], len(self.nodes)
        results = writer(self, node, *(self.names[source][slot] for source, slot in node.inputs))
        for result, name in zip(as_list(results), self.names[node], strict=True):
            if not any(result in added.output for added in self.nodes[first:]):
                result = self.add("Identity", result)
            for added in self.nodes[first:]:
                added.output[:] = [name if one == result else one for one in added.output]
                if added.name == result:
                    added.name = name

    def add(self, op: str, *inputs: Any, **attributes: Any) -> Any:
        """Add a node. An input is a value's name, "" for none, or numbers: int64 if whole, else floats.

        ``outputs=`` is no attribute, but the count of its outputs if it has several.
        """
        outputs = attributes.pop("outputs", 1)
        names = [one if isinstance(one, str) else self.constant(one) for one in inputs]
        results = [self.taken.take(f"{self._layer}/{op}", first_number=1) for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, names, results, name=results[0], **attributes))
        return results[0] if len(results) == 1 else results

    def add_reduction(self, op: str, x: str, axes: Any, **attributes: Any) -> str:
        """Add a reduction, whose axes were an attribute before they became an input."""
        first_with_input = 13 if op == "ReduceSum" else 18
        if self.opset < first_with_input:
            return self.add(op, x, axes=list(axes), **attributes)
        return self.add(op, x, axes, **attributes)

    def constant(self, numbers: Any, dtype: Any = None) -> str:
        array = np.asarray(numbers)
        usual = self.floats if array.dtype.kind == "f" else "i8"
        with np.errstate(over="ignore"):  # A bound or a mask past float16's range is as good as infinite.
            return self.add("Constant", value=numpy_helper.from_array(array.astype(dtype or usual)))

    def cast(self, x: str, dtype: Any) -> str:
        return self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def widened(self, x: str) -> str:
        """Give one of the graph's values as float32."""
        return x if self.floats == "f4" else self.cast(x, "f4")

    def narrowed(self, x: str) -> str:
        """Give a float32 value in the graph's own floats."""
        return x if self.floats == "f4" else self.cast(x, self.floats)

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """Write constants as float32, for steps on ``widened`` values that would overflow in float16."""
        before, self.floats = self.floats, np.dtype("f4")
        try:
            yield
        finally:
            self.floats = before

    def free_shape(self, node: Node, slot: int = 0) -> Shape:
        """Return the shape of a node's output, with -1 for the axis that grows with the batch."""
        shape, at_other_batch = node.shapes[slot], self._for_other_batch[node].shapes[slot]
        return free_shape(shape, differing_axes(shape, at_other_batch))
