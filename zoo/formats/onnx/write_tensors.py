"""MXNet's arithmetic and shape operators as ONNX nodes."""

from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from zoo.formats.onnx.builder import OnnxBuilder
from zoo.formats.onnx.write_layers import Writer
from zoo.graph.geometry import matched_axes, permutation, reduced_axes, slices
from zoo.graph.node import Node, UnsupportedError

_TO_THE_END = (1 << 63) - 1
_UNARY = (
    "abs",
    "ceil",
    "erf",
    "exp",
    "floor",
    "log",
    "reciprocal",
    "relu",
    "sigmoid",
    "softsign",
    "sqrt",
    "tanh",
)
_PLAIN = {
    **{name: name.capitalize() for name in _UNARY},
    **{
        f"{kind}_{name}": name.capitalize()
        for kind in ("elemwise", "broadcast")
        for name in ("add", "sub", "mul", "div")
    },
    **{
        f"{kind}_{name}": name[:3].capitalize()
        for kind in ("", "broadcast")
        for name in ("maximum", "minimum", "power")
    },
    **dict.fromkeys(("_copy", "BlockGrad"), "Identity"),
    "Flatten": "Flatten",
    "add_n": "Sum",
    "negative": "Neg",
}
_WITH_SCALAR = {
    "plus": "Add",
    "minus": "Sub",
    "mul": "Mul",
    "div": "Div",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
}


def _with_scalar(graph: OnnxBuilder, node: Node, x: str) -> str:
    kind, number = node.op.split("_")[1], node["scalar"]
    return (
        graph.add(_WITH_SCALAR[kind], x, number)
        if kind in _WITH_SCALAR
        else graph.add(_WITH_SCALAR[kind[1:]], number, x)
    )


def _reduction(graph: OnnxBuilder, node: Node, x: str) -> str:
    if not (axes := reduced_axes(node)):
        return x
    keeps = node["keepdims"]
    x = graph.add(f"Reduce{node.op.capitalize()}", x, axes, keepdims=int(keeps))
    return x if keeps or len(axes) < node.rank else graph.add("Reshape", x, [1])


def _hard_sigmoid(graph: OnnxBuilder, node: Node, x: str) -> str:
    return graph.add("HardSigmoid", x, alpha=node["alpha"], beta=node["beta"])


def _cast(graph: OnnxBuilder, node: Node, x: str) -> str:
    node.require("dtype", "float32")
    return graph.add("Cast", x, to=TensorProto.FLOAT)


def _filled(graph: OnnxBuilder, node: Node, x: str) -> str:
    value = numpy_helper.from_array(np.array([node.op == "ones_like"], np.float32))
    return graph.add("ConstantOfShape", graph.add("Shape", x), value=value)


def _reshape(graph: OnnxBuilder, node: Node, x: str, *_like: str) -> str:
    return graph.add("Reshape", x, graph.free_shape(node))


def _split(graph: OnnxBuilder, node: Node, x: str) -> Any:
    count, axis = len(node.shapes), node.axis()
    parts = graph.add("Split", x, axis=axis, num_outputs=count) if count > 1 else [x]
    return [graph.add("Squeeze", part, [axis]) for part in parts] if node["squeeze_axis"] else parts


def _slice(graph: OnnxBuilder, node: Node, x: str) -> str:
    parts = slices(node)
    starts, ends = (
        [one.start or 0 for one in parts],
        [_TO_THE_END if one.stop is None else one.stop for one in parts],
    )
    return graph.add("Slice", x, starts, ends, list(range(len(parts))), [one.step or 1 for one in parts])


def _slice_like(graph: OnnxBuilder, node: Node, x: str, _like: str) -> str:
    ends = [_TO_THE_END if size == -1 else size for size in graph.free_shape(node)]
    return graph.add("Slice", x, [0] * len(ends), ends)


def _reverse(graph: OnnxBuilder, node: Node, x: str) -> str:
    axes = node["axis"]
    return graph.add("Slice", x, [-1] * len(axes), [-_TO_THE_END] * len(axes), axes, [-1] * len(axes))


def _broadcast_like(graph: OnnxBuilder, node: Node, x: str, like: str) -> str:
    axes = matched_axes(node)
    sizes = [
        graph.add("Shape", like, start=axes[axis], end=axes[axis] + 1) if axis in axes else [1]
        for axis in range(node.rank)
    ]
    return graph.add("Expand", x, graph.add("Concat", *sizes, axis=0))


def _pad(graph: OnnxBuilder, node: Node, x: str) -> str:
    widths = node["pad_width"]
    return graph.add("Pad", x, widths[::2] + widths[1::2], node["constant_value"], mode=node["mode"])


def _batch_dot(graph: OnnxBuilder, node: Node, *factors: str) -> str:
    order = [*range(node.rank - 2), node.rank - 1, node.rank - 2]
    pairs = zip(factors, ("transpose_a", "transpose_b"), strict=True)
    return graph.add(
        "MatMul", *(graph.add("Transpose", x, perm=order) if node[key] else x for x, key in pairs)
    )


def _squeeze(graph: OnnxBuilder, node: Node, x: str) -> str:
    if not node["axis"]:
        raise UnsupportedError("without an axis")
    return _reshape(graph, node, x)


def _take(graph: OnnxBuilder, node: Node, x: str, indices: str) -> str:
    node.require("mode", "clip", "wrap")
    size, places = node.input_shapes[0][node.axis()], graph.add("Cast", indices, to=TensorProto.INT64)
    places = (
        graph.add("Mod", places, size) if node["mode"] == "wrap" else graph.add("Clip", places, 0, size - 1)
    )
    return graph.add("Gather", x, places, axis=node.axis())


TENSORS: dict[str, Writer] = {
    **dict.fromkeys(_PLAIN, lambda graph, node, *inputs: graph.add(_PLAIN[node.op], *inputs)),
    **{f"_{kind}_scalar": _with_scalar for kind in (*_WITH_SCALAR, "rminus", "rdiv", "rpower")},
    **dict.fromkeys(("mean", "sum", "max", "min"), _reduction),
    **dict.fromkeys(("ones_like", "zeros_like"), _filled),
    **dict.fromkeys(("Reshape", "reshape_like", "expand_dims"), _reshape),
    **dict.fromkeys(("slice", "slice_axis"), _slice),
    **dict.fromkeys(
        ("transpose", "SwapAxis"),
        lambda graph, node, x: graph.add("Transpose", x, perm=permutation(node)),
    ),
    "Cast": _cast,
    "Concat": lambda graph, node, *parts: graph.add("Concat", *parts, axis=node.axis("dim")),
    "Pad": _pad,
    "SliceChannel": _split,
    "batch_dot": _batch_dot,
    "broadcast_like": _broadcast_like,
    "clip": lambda graph, node, x: graph.add("Clip", x, node["a_min"], node["a_max"]),
    "hard_sigmoid": _hard_sigmoid,
    "log1p": lambda graph, _, x: graph.add("Log", graph.add("Add", x, 1.0)),
    "reverse": _reverse,
    "rsqrt": lambda graph, _, x: graph.add("Reciprocal", graph.add("Sqrt", x)),
    "slice_like": _slice_like,
    "square": lambda graph, _, x: graph.add("Mul", x, x),
    "squeeze": _squeeze,
    "take": _take,
}
