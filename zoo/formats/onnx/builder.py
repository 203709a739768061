"""Collects the nodes of an ONNX graph."""

from itertools import count
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from zoo.graph import Shape
from zoo.graph.program import Operator, Program, UnsupportedError


class Builder:
    def __init__(self, program: Program, for_other_batch: Program) -> None:
        self.nodes: list[Any] = []
        self.shapes, self._other_shapes = program.shapes, for_other_batch.shapes
        self._taken = set(program.shapes)
        # Names the values that are added
        self.layer = ""

    def add(self, op: str, *inputs: Any, **attributes: Any) -> Any:
        """An input is a value's name, "" for none, or numbers: int64 if whole, else float32."""
        names = [one if isinstance(one, str) else self.constant(one) for one in inputs]
        results = [self.new_name(op) for _ in range(attributes.get("num_outputs", 1))]
        self.nodes.append(helper.make_node(op, names, results, name=results[0], **attributes))
        return results[0] if len(results) == 1 else results

    def constant(self, numbers: Any) -> str:
        array = np.asarray(numbers)
        return self.add(
            "Constant", value=numpy_helper.from_array(array.astype("f4" if array.dtype.kind == "f" else "i8"))
        )

    def new_name(self, kind: str) -> str:
        names = (f"{self.layer}/{kind}" + f"_{number}" * bool(number) for number in count())
        self._taken.add(name := next(name for name in names if name not in self._taken))
        return name

    def name_results(self, operator: Operator, results: list[str], first_node: int) -> None:
        """Gives a layer's values the names that they have in the symbol."""
        for result, name in zip(results, operator.outputs, strict=True):
            if not any(result in node.output for node in self.nodes[first_node:]):
                result = self.add("Identity", result)
            for node in self.nodes[first_node:]:
                node.output[:] = [name if one == result else one for one in node.output]
                node.name = name if node.name == result else node.name

    def free_shape(self, value: str) -> Shape:
        """A value's shape, with -1 for the axis that grows with the batch."""
        shape = tuple(
            a if a == b else -1 for a, b in zip(self.shapes[value], self._other_shapes[value], strict=True)
        )
        if shape.count(-1) > 1:
            raise UnsupportedError("with the batch on two axes")
        return shape
