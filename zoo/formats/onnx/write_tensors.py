"""MXNet's arithmetic and shape operators as ONNX nodes."""

from typing import Any

import numpy as np
from onnx import numpy_helper

from zoo.formats.onnx.builder import Builder
from zoo.formats.onnx.write_layers import Writer
from zoo.graph.geometry import matched_axes, permutation, reduced_axes, slices
from zoo.graph.program import Operator, UnsupportedError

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


def _with_scalar(graph: Builder, operator: Operator, x: str) -> str:
    kind, number = operator.op.split("_")[1], operator.real("scalar")
    return (
        graph.add(_WITH_SCALAR[kind], x, number)
        if kind in _WITH_SCALAR
        else graph.add(_WITH_SCALAR[kind[1:]], number, x)
    )


def _reduction(graph: Builder, operator: Operator, x: str) -> str:
    if not (axes := reduced_axes(operator)):
        return x
    keeps = operator.flag("keepdims")
    x = graph.add(f"Reduce{operator.op.capitalize()}", x, axes, keepdims=int(keeps))
    return x if keeps or len(axes) < operator.rank else graph.add("Reshape", x, [1])


def _hard_sigmoid(graph: Builder, operator: Operator, x: str) -> str:
    return graph.add("HardSigmoid", x, alpha=operator.real("alpha", 0.2), beta=operator.real("beta", 0.5))


def _cast(_graph: Builder, operator: Operator, x: str) -> str:
    operator.require("dtype", "float32")
    return x


def _filled(graph: Builder, operator: Operator, x: str) -> str:
    value = numpy_helper.from_array(np.array([operator.op == "ones_like"], np.float32))
    return graph.add("ConstantOfShape", graph.add("Shape", x), value=value)


def _reshape(graph: Builder, operator: Operator, x: str, *_like: str) -> str:
    return graph.add("Reshape", x, graph.free_shape(operator.outputs[0]))


def _split(graph: Builder, operator: Operator, x: str) -> Any:
    count, axis = len(operator.outputs), operator.axis(default=1)
    parts = graph.add("Split", x, axis=axis, num_outputs=count) if count > 1 else [x]
    return [graph.add("Squeeze", part, [axis]) for part in parts] if operator.flag("squeeze_axis") else parts


def _slice(graph: Builder, operator: Operator, x: str) -> str:
    parts = slices(operator)
    starts, ends = (
        [one.start or 0 for one in parts],
        [_TO_THE_END if one.stop is None else one.stop for one in parts],
    )
    return graph.add("Slice", x, starts, ends, list(range(len(parts))), [one.step or 1 for one in parts])


def _slice_like(graph: Builder, operator: Operator, x: str, _like: str) -> str:
    ends = [_TO_THE_END if size == -1 else size for size in graph.free_shape(operator.outputs[0])]
    return graph.add("Slice", x, [0] * len(ends), ends)


def _reverse(graph: Builder, operator: Operator, x: str) -> str:
    axes = operator.integers("axis")
    return graph.add("Slice", x, [-1] * len(axes), [-_TO_THE_END] * len(axes), axes, [-1] * len(axes))


def _broadcast_like(graph: Builder, operator: Operator, x: str, like: str) -> str:
    axes = matched_axes(operator)
    sizes = [
        graph.add("Shape", like, start=axes[axis], end=axes[axis] + 1) if axis in axes else [1]
        for axis in range(operator.rank)
    ]
    return graph.add("Expand", x, graph.add("Concat", *sizes, axis=0))


def _pad(graph: Builder, operator: Operator, x: str) -> str:
    widths = operator.integers("pad_width")
    return graph.add(
        "Pad", x, widths[::2] + widths[1::2], operator.real("constant_value"), mode=operator.text("mode")
    )


def _batch_dot(graph: Builder, operator: Operator, *factors: str) -> str:
    order = [*range(operator.rank - 2), operator.rank - 1, operator.rank - 2]
    pairs = zip(factors, ("transpose_a", "transpose_b"), strict=True)
    return graph.add(
        "MatMul", *(graph.add("Transpose", x, perm=order) if operator.flag(key) else x for x, key in pairs)
    )


def _squeeze(graph: Builder, operator: Operator, x: str) -> str:
    if not operator.integers("axis"):
        raise UnsupportedError("without an axis")
    return _reshape(graph, operator, x)


TENSORS: dict[str, Writer] = {
    **dict.fromkeys(_PLAIN, lambda graph, operator, *inputs: graph.add(_PLAIN[operator.op], *inputs)),
    **{f"_{kind}_scalar": _with_scalar for kind in (*_WITH_SCALAR, "rminus", "rdiv", "rpower")},
    **dict.fromkeys(("mean", "sum", "max", "min"), _reduction),
    **dict.fromkeys(("ones_like", "zeros_like"), _filled),
    **dict.fromkeys(("Reshape", "reshape_like", "expand_dims"), _reshape),
    **dict.fromkeys(("slice", "slice_axis"), _slice),
    **dict.fromkeys(
        ("transpose", "SwapAxis"),
        lambda graph, operator, x: graph.add("Transpose", x, perm=permutation(operator)),
    ),
    "Cast": _cast,
    "Concat": lambda graph, operator, *parts: graph.add("Concat", *parts, axis=operator.axis("dim", 1)),
    "Pad": _pad,
    "SliceChannel": _split,
    "batch_dot": _batch_dot,
    "broadcast_like": _broadcast_like,
    "clip": lambda graph, operator, x: graph.add("Clip", x, operator.real("a_min"), operator.real("a_max")),
    "hard_sigmoid": _hard_sigmoid,
    "log1p": lambda graph, _, x: graph.add("Log", graph.add("Add", x, 1.0)),
    "reverse": _reverse,
    "rsqrt": lambda graph, _, x: graph.add("Reciprocal", graph.add("Sqrt", x)),
    "slice_like": _slice_like,
    "square": lambda graph, _, x: graph.add("Mul", x, x),
    "squeeze": _squeeze,
}
