"""Constant folding: computes the nodes that do not depend on the images, such as those for a shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, helper, numpy_helper

from zoo.formats import limits
from zoo.formats.onnx.values import Known, OnnxTensor, Value
from zoo.graph.node import UnsupportedError

_NOT_CONSTANT = ("Random", "Multinomial", "Bernoulli")
# The input that gives the size of the result, for operators that can make a vast one from nothing
_SIZING_SLOT = {"ConstantOfShape": 0, "Expand": 1, "Tile": 1}
_READS_NO_NUMBERS = {"Shape": 0, "Size": 0, "CastLike": 1}


def is_standard(node: Any) -> bool:
    has_body = any(one.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS) for one in node.attribute)
    return node.domain in ("", "ai.onnx") and not has_body and not node.op_type.startswith(_NOT_CONSTANT)


def reads_numbers(node: Any, slot: int) -> bool:
    return _READS_NO_NUMBERS.get(node.op_type) != slot


def can_fold(node: Any, inputs: Sequence[Value | None]) -> bool:
    if node.op_type == "ConstantOfShape" and isinstance(inputs[0], Known) and inputs[0].shape_of:
        return False  # It is as large as a layer's output, and may go through more layers.
    return not any(
        isinstance(one, OnnxTensor) and reads_numbers(node, slot) for slot, one in enumerate(inputs)
    )


def fold(node: Any, inputs: Sequence[Value | None], opset: int) -> list[Known]:
    if node.op_type == "Constant" and node.attribute[0].name == "value":
        array = numpy_helper.to_array(helper.get_attribute_value(node.attribute[0]))
        return [Known((array, array))]
    first = _evaluate(node, inputs, 0, opset)
    is_fixed = all(one is None or (isinstance(one, Known) and one.is_fixed) for one in inputs)
    second = first if is_fixed else _evaluate(node, inputs, 1, opset)
    stored = next((one.stored for one in inputs if isinstance(one, Known) and one.stored), None)
    if stored and node.op_type == "Identity":  # PyTorch writes a weight that equals another in this way.
        stored = node.output[0]
    source, shape_of = next(iter(inputs), None), None
    if node.op_type == "Shape" and isinstance(source, OnnxTensor) and len(first[0]) == len(source.shape):
        shape_of = source
    pairs = zip(first, second, strict=True)
    return [Known(pair, stored if pair[0].dtype.kind == "f" else None, shape_of) for pair in pairs]


def _evaluate(node: Any, inputs: Sequence[Value | None], probe: int, opset: int) -> list[Any]:
    from onnx.reference import ReferenceEvaluator  # Slow to import, and many files have nothing to fold

    arrays = {}
    for name, value in zip(node.input, inputs, strict=True):
        if isinstance(value, Known):
            arrays[name] = value.arrays[probe]
        elif value:
            arrays[name] = np.broadcast_to(np.float32(0), value.shapes[probe])
    if node.op_type in _SIZING_SLOT:
        sizes: list[Any] = arrays[node.input[_SIZING_SLOT[node.op_type]]].ravel().tolist()
        limits.check_tensor(node.output[0], tuple(max(1, size) for size in sizes))
    fed = [helper.make_empty_tensor_value_info(name) for name in arrays]
    fetched = [helper.make_empty_tensor_value_info(name) for name in node.output]
    try:
        evaluator = ReferenceEvaluator(helper.make_graph([node], "fold", fed, fetched), opsets={"": opset})
        with np.errstate(all="ignore"):
            return [np.asarray(one) for one in evaluator.run(None, arrays)]
    except Exception as error:
        reason = str(error).partition("\n")[0][:200]
        raise UnsupportedError(f"that cannot be computed ({reason})") from error
