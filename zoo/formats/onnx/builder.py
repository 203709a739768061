"""Collects the nodes of an ONNX graph."""

from itertools import chain, count
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from zoo.graph import Graph, Shape
from zoo.graph.node import Node, UnsupportedError
from zoo.graph.translation import value_names


class OnnxBuilder:
    def __init__(self, graph: Graph, for_other_batch: Graph) -> None:
        self.nodes: list[Any] = []
        self.names = value_names(graph)
        self.taken = set(chain.from_iterable(self.names.values()))
        self._for_other_batch = dict(zip(graph.nodes, for_other_batch.nodes, strict=True))
        # Names the values that are added
        self._layer = ""

    def write(self, node: Node, writer: Any) -> None:
        """Add an operator by its writer, and give its values the names that they have in the symbol."""
        self._layer, first = self.names[node][0], len(self.nodes)
        results = writer(self, node, *(self.names[source][slot] for source, slot in node.inputs))
        for result, name in zip(
            results if isinstance(results, list) else [results], self.names[node], strict=True
        ):
            if not any(result in added.output for added in self.nodes[first:]):
                result = self.add("Identity", result)
            for added in self.nodes[first:]:
                added.output[:] = [name if one == result else one for one in added.output]
                added.name = name if added.name == result else added.name

    def add(self, op: str, *inputs: Any, **attributes: Any) -> Any:
        """Add a node. An input is a value's name, "" for none, or numbers: int64 if whole, else float32."""
        names = [one if isinstance(one, str) else self.constant(one) for one in inputs]
        results = [self._new_name(op) for _ in range(attributes.get("num_outputs", 1))]
        self.nodes.append(helper.make_node(op, names, results, name=results[0], **attributes))
        return results[0] if len(results) == 1 else results

    def constant(self, numbers: Any) -> str:
        array = np.asarray(numbers)
        return self.add(
            "Constant", value=numpy_helper.from_array(array.astype("f4" if array.dtype.kind == "f" else "i8"))
        )

    def free_shape(self, node: Node, slot: int = 0) -> Shape:
        """Give the shape of a node's output, with -1 for the axis that grows with the batch."""
        sizes = zip(node.shapes[slot], self._for_other_batch[node].shapes[slot], strict=True)
        shape = tuple(size if size == other else -1 for size, other in sizes)
        if shape.count(-1) > 1:
            raise UnsupportedError("with the batch on two axes")
        return shape

    def _new_name(self, op: str) -> str:
        first = f"{self._layer}/{op}"
        names = chain([first], (f"{first}_{number}" for number in count(1)))
        name = next(name for name in names if name not in self.taken)
        self.taken.add(name)
        return name
