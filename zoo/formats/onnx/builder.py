"""Collects the nodes of an ONNX graph."""

from itertools import chain
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from zoo.formats.layer import as_list
from zoo.graph import Graph, Shape
from zoo.graph.batch_axis import differing_axes, free_shape
from zoo.graph.node import Node
from zoo.graph.translation import UniqueNames, value_names


class OnnxBuilder:
    def __init__(self, graph: Graph, for_other_batch: Graph) -> None:
        self.nodes: list[Any] = []
        self.names = value_names(graph)
        self.taken = UniqueNames(chain.from_iterable(self.names.values()))
        self._for_other_batch = dict(zip(graph.nodes, for_other_batch.nodes, strict=True))
        # The layer that is being written, which new values are named after
        self._layer = ""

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
        """Add a node. An input is a value's name, "" for none, or numbers: int64 if whole, else float32."""
        names = [one if isinstance(one, str) else self.constant(one) for one in inputs]
        count = attributes.get("num_outputs", 1)
        results = [self.taken.take(f"{self._layer}/{op}", first_number=1) for _ in range(count)]
        self.nodes.append(helper.make_node(op, names, results, name=results[0], **attributes))
        return results[0] if len(results) == 1 else results

    def constant(self, numbers: Any) -> str:
        array = np.asarray(numbers)
        dtype = "f4" if array.dtype.kind == "f" else "i8"
        return self.add("Constant", value=numpy_helper.from_array(array.astype(dtype)))

    def free_shape(self, node: Node, slot: int = 0) -> Shape:
        """Return the shape of a node's output, with -1 for the axis that grows with the batch."""
        shape, at_other_batch = node.shapes[slot], self._for_other_batch[node].shapes[slot]
        return free_shape(shape, differing_axes(shape, at_other_batch))
