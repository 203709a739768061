"""MXNet's layers as ONNX nodes. Each entry takes the builder, the operator and its inputs' names."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from zoo.formats.onnx.builder import Builder
from zoo.graph.geometry import Window, normalized_axes, output_padding, softmax_axis, window_of
from zoo.graph.program import Operator, UnsupportedError

Writer = Callable[..., Any]
_LOWEST = float(np.finfo(np.float32).min)
_ACTIVATIONS = {
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "softrelu": "Softplus",
    "softsign": "Softsign",
}


def _convolution(graph: Builder, operator: Operator, *inputs: str) -> str:
    window, groups = window_of(operator), operator.integer("num_group", 1)
    options = {"kernel_shape": window.kernel, "strides": window.stride, "dilations": window.dilation}
    if operator.op == "Convolution":
        return graph.add("Conv", *inputs, pads=window.pad * 2, group=groups, **options)
    options["output_padding"] = output_padding(operator)
    return graph.add("ConvTranspose", *inputs, pads=window.pad * 2, group=groups, **options)


def _dense(graph: Builder, operator: Operator, x: str, weight: str, *bias: str) -> str:
    if operator.rank == 2 or operator.flag("flatten", True):
        return graph.add(
            "Gemm", x if operator.rank == 2 else graph.add("Flatten", x), weight, *bias, transB=1
        )
    rows = graph.add("Gemm", graph.add("Reshape", x, [-1, operator.shapes[0][-1]]), weight, *bias, transB=1)
    return graph.add("Reshape", rows, graph.free_shape(operator.outputs[0]))


def _on_axis(graph: Builder, x: str, rank: int, axis: int, place: int, layer: Callable[[str], str]) -> str:
    """Applies a layer that works on the axis ``place`` to another."""
    if axis == place:
        return layer(x)
    order = list(range(rank))
    order[axis], order[place] = place, axis
    return graph.add("Transpose", layer(graph.add("Transpose", x, perm=order)), perm=order)


def _batch_norm(graph: Builder, operator: Operator, x: str, *arrays: str) -> str:
    operator.require("output_mean_var", "False", "0")
    numbers = {"epsilon": operator.real("eps", 1e-3), "momentum": operator.real("momentum", 0.9)}
    axis = operator.axis(default=1)
    return _on_axis(
        graph, x, operator.rank, axis, 1, lambda x: graph.add("BatchNormalization", x, *arrays, **numbers)
    )


def _layer_norm(graph: Builder, operator: Operator, x: str, *arrays: str) -> str:
    operator.require("output_mean_var", "False", "0")
    rank, axis, epsilon = operator.rank, operator.axis(default=-1), operator.real("eps", 1e-5)
    return _on_axis(
        graph, x, rank, axis, rank - 1, lambda x: graph.add("LayerNormalization", x, *arrays, epsilon=epsilon)
    )


def _pooling(graph: Builder, operator: Operator, x: str) -> str:
    """ONNX's ceil_mode has changed meaning between runtimes, so the overhang is written as padding."""
    operator.require("pool_type", "max", "avg", "sum")
    kind, sizes = operator.text("pool_type", "max"), operator.shapes[0][2:]
    if operator.flag("global_pool"):
        operator.require("layout", "NCHW", "NCW", "NCDHW")
        if kind == "sum":
            return graph.add("ReduceSum", x, list(range(2, operator.rank)))
        return graph.add("GlobalMaxPool" if kind == "max" else "GlobalAveragePool", x)
    window = window_of(operator)
    before, over = list(window.pad), window.overhang(sizes)
    counts_padding = kind == "avg" and operator.flag("count_include_pad", True)
    if counts_padding and any(over) and any(before):  # The padding counts, and the overhang does not.
        x, before = _padded(graph, x, before, before, 0.0), [0] * len(before)
    after = [p + more for p, more in zip(before, over, strict=True)]
    return _pool(graph, x, kind, window, before, after, kind == "sum" or (counts_padding and not any(over)))


def _pool(
    graph: Builder,
    x: str,
    kind: str,
    window: Window,
    before: list[int],
    after: list[int],
    counts_padding: bool,
) -> str:
    """Runtimes refuse a last window that holds no pixel, so its result is padded on instead."""
    empty = [int(p >= k) for p, k in zip(after, window.kernel, strict=True)]
    after = [max(0, p - s * drops) for p, s, drops in zip(after, window.stride, empty, strict=True)]
    options = {"kernel_shape": window.kernel, "strides": window.stride, "pads": before + after}
    if kind == "max":
        x = graph.add("MaxPool", x, **options)
    else:
        x = graph.add("AveragePool", x, count_include_pad=int(counts_padding), **options)
    x = graph.add("Mul", x, float(math.prod(window.kernel))) if kind == "sum" else x
    return _padded(graph, x, [0] * len(empty), empty, _LOWEST if kind == "max" else 0.0) if any(empty) else x


def _padded(graph: Builder, x: str, before: list[int], after: list[int], value: float) -> str:
    return graph.add("Pad", x, [0, 0, *before, 0, 0, *after], value)


def _activation(graph: Builder, operator: Operator, x: str) -> str:
    operator.require("act_type", *_ACTIVATIONS)
    return graph.add(_ACTIVATIONS[operator.text("act_type")], x)


def _leaky(graph: Builder, operator: Operator, x: str, slope: str = "") -> str:
    operator.require("act_type", "leaky", "elu", "selu", "gelu", "prelu")
    kind = operator.text("act_type", "leaky")
    if kind in ("leaky", "elu"):
        return graph.add("Elu" if kind == "elu" else "LeakyRelu", x, alpha=operator.real("slope", 0.25))
    if kind != "prelu":
        return graph.add(kind.capitalize(), x)
    if len(operator.shapes[1]) == 1 and operator.rank > 2:
        slope = graph.add("Reshape", slope, [-1] + [1] * (operator.rank - 2))
    return graph.add("PRelu", x, slope)


def _dropout(graph: Builder, operator: Operator, x: str) -> str:
    """It does nothing at inference, but keeps its rate for whoever trains the file."""
    operator.require("mode", "training")
    return x if operator.integers("axes") else graph.add("Dropout", x, operator.real("p", 0.5))


def _softmax(graph: Builder, operator: Operator, x: str) -> str:
    if (temperature := operator.real("temperature", 1)) != 1:
        x = graph.add("Div", x, temperature)
    return graph.add(
        "LogSoftmax" if operator.op == "log_softmax" else "Softmax", x, axis=softmax_axis(operator)
    )


def _lrn(graph: Builder, operator: Operator, x: str) -> str:
    numbers = {"alpha": operator.real("alpha", 1e-4), "beta": operator.real("beta", 0.75)}
    return graph.add("LRN", x, size=operator.integer("nsize"), bias=operator.real("knorm", 2), **numbers)


def _instance_norm(graph: Builder, operator: Operator, *inputs: str) -> str:
    return graph.add("InstanceNormalization", *inputs, epsilon=operator.real("eps", 1e-3))


def _l2_normalization(graph: Builder, operator: Operator, x: str) -> str:
    squares = graph.add("ReduceSum", graph.add("Mul", x, x), normalized_axes(operator))
    return graph.add("Div", x, graph.add("Sqrt", graph.add("Add", squares, operator.real("eps", 1e-10))))


def _upsampling(graph: Builder, operator: Operator, x: str, *others: str) -> str:
    operator.require("sample_type", "nearest")
    if others:
        raise UnsupportedError("with several inputs")
    scales = [1.0, 1.0, *[operator.real("scale")] * 2]
    return graph.add(
        "Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


def _bilinear_resize(graph: Builder, operator: Operator, x: str, *_like: str) -> str:
    operator.require("mode", "size", "like")
    corners = "align_corners" if operator.flag("align_corners", True) else "half_pixel"
    sizes = graph.shapes[operator.outputs[0]][2:]
    return graph.add(
        "Resize", x, "", "", sizes, axes=[2, 3], mode="linear", coordinate_transformation_mode=corners
    )


def _adaptive_average(graph: Builder, operator: Operator, x: str) -> str:
    sizes, wanted = operator.shapes[0][2:], graph.shapes[operator.outputs[0]][2:]
    if wanted == (1, 1):
        return graph.add("GlobalAveragePool", x)
    for size, count in zip(sizes[::-1], wanted[::-1], strict=True):
        weights = np.zeros((size, count))
        for cell in range(count):
            weights[cell * size // count : -(-(cell + 1) * size // count), cell] = 1
        x = graph.add("Transpose", graph.add("MatMul", x, weights / weights.sum(axis=0)), perm=[0, 1, 3, 2])
    return x


def _spatial_transformer(graph: Builder, operator: Operator, x: str, affine: str) -> str:
    height, width = operator.integers("target_shape")
    points = [*np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height)), np.ones((height, width))]
    grid = graph.add("MatMul", graph.add("Reshape", affine, [-1, 2, 3]), np.reshape(points, (3, -1)))
    return _sample(graph, operator, x, graph.add("Reshape", grid, [-1, 2, height, width]))


def _sample(graph: Builder, _operator: Operator, x: str, grid: str) -> str:
    return graph.add("GridSample", x, graph.add("Transpose", grid, perm=[0, 2, 3, 1]), align_corners=1)


LAYERS: dict[str, Writer] = {
    "Activation": _activation,
    "BatchNorm": _batch_norm,
    "BilinearSampler": _sample,
    **dict.fromkeys(("Convolution", "Deconvolution"), _convolution),
    "Dropout": _dropout,
    "FullyConnected": _dense,
    "InstanceNorm": _instance_norm,
    "L2Normalization": _l2_normalization,
    "LayerNorm": _layer_norm,
    "LeakyReLU": _leaky,
    "LRN": _lrn,
    "Pooling": _pooling,
    "SpatialTransformer": _spatial_transformer,
    "UpSampling": _upsampling,
    "_contrib_AdaptiveAvgPooling2D": _adaptive_average,
    "_contrib_BilinearResize2D": _bilinear_resize,
    **dict.fromkeys(("softmax", "log_softmax", "SoftmaxActivation"), _softmax),
}
