"""MXNet's layers as ONNX nodes. Each entry takes the builder, the operator and its inputs' names."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from zoo.formats.onnx.builder import OnnxBuilder
from zoo.graph.geometry import kernel_of, normalized_axes, output_padding, softmax_axis_and_temperature
from zoo.graph.node import Node

Writer = Callable[..., Any]
_WITH_SLOPE = {"leaky": "LeakyRelu", "elu": "Elu"}
_LOWEST = float(np.finfo(np.float32).min)
ACTIVATIONS = {
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "softrelu": "Softplus",
    "softsign": "Softsign",
}


def _convolution(graph: OnnxBuilder, node: Node, *inputs: str) -> str:
    kernel, groups = kernel_of(node), node["num_group"]
    options = {"kernel_shape": kernel.size, "strides": kernel.stride, "dilations": kernel.dilation}
    if node.op == "Convolution":
        return graph.add("Conv", *inputs, pads=kernel.pad * 2, group=groups, **options)
    options["output_padding"] = output_padding(node)
    return graph.add("ConvTranspose", *inputs, pads=kernel.pad * 2, group=groups, **options)


def _dense(graph: OnnxBuilder, node: Node, x: str, weight: str, *bias: str) -> str:
    if node.rank != 2 and node["flatten"]:
        x = graph.add("Flatten", x)
    if node.rank == 2 or node["flatten"]:
        return graph.add("Gemm", x, weight, *bias, transB=1)
    rows = graph.add("Gemm", graph.add("Reshape", x, [-1, node.input_shapes[0][-1]]), weight, *bias, transB=1)
    return graph.add("Reshape", rows, graph.free_shape(node))


def _normalization(graph: OnnxBuilder, node: Node, x: str, *parameters: str) -> str:
    """Write a BatchNorm or a LayerNorm, between transposes unless its axis is the one that ONNX's takes."""
    op, usual_axis, numbers = "LayerNormalization", node.rank - 1, {"epsilon": node["eps"]}
    if node.op == "BatchNorm":
        op, usual_axis, numbers["momentum"] = "BatchNormalization", 1, node["momentum"]
    if node.axis() == usual_axis:
        return graph.add(op, x, *parameters, **numbers)
    order = list(range(node.rank))
    order[node.axis()], order[usual_axis] = usual_axis, node.axis()
    x = graph.add(op, graph.add("Transpose", x, perm=order), *parameters, **numbers)
    return graph.add("Transpose", x, perm=order)


def _pooling(graph: OnnxBuilder, node: Node, x: str) -> str:
    """Write a pool with its overhang as padding, since ceil_mode has changed meaning between runtimes."""
    kind, sizes = node["pool_type"], node.input_shapes[0][2:]
    if node["global_pool"]:
        if kind == "sum":
            return graph.add("ReduceSum", x, list(range(2, node.rank)))
        return graph.add("GlobalMaxPool" if kind == "max" else "GlobalAveragePool", x)
    kernel = kernel_of(node)
    before, over = list(kernel.pad), kernel.overhang(sizes)
    counts_padding = kind == "avg" and node["count_include_pad"]
    if counts_padding and any(over):  # The padding counts, and the overhang does not.
        x, before = _padded(graph, x, before, before, 0.0), [0] * len(before)
    after = [p + more for p, more in zip(before, over, strict=True)]
    counts_padding = kind == "sum" or (counts_padding and not any(over))
    # Runtimes refuse a last kernel that covers no pixel, so its output is padded on instead.
    empty = [int(p >= k) for p, k in zip(after, kernel.size, strict=True)]
    after = [max(0, p - s * drops) for p, s, drops in zip(after, kernel.stride, empty, strict=True)]
    options = {"kernel_shape": kernel.size, "strides": kernel.stride, "pads": before + after}
    if kind == "max":
        return _padded(graph, graph.add("MaxPool", x, **options), [0] * len(empty), empty, _LOWEST)
    x = graph.add("AveragePool", x, count_include_pad=int(counts_padding), **options)
    if kind == "sum":
        x = graph.add("Mul", x, float(math.prod(kernel.size)))
    return _padded(graph, x, [0] * len(empty), empty, 0.0)


def _padded(graph: OnnxBuilder, x: str, before: list[int], after: list[int], value: float) -> str:
    if not any(before + after):
        return x
    return graph.add("Pad", x, [0, 0, *before, 0, 0, *after], value)


def _leaky(graph: OnnxBuilder, node: Node, x: str, slope: str = "") -> str:
    kind = node["act_type"]
    if kind in _WITH_SLOPE:
        return graph.add(_WITH_SLOPE[kind], x, alpha=node["slope"])
    if kind != "prelu":
        return graph.add(kind.capitalize(), x)
    if len(node.input_shapes[1]) == 1 and node.rank > 2:
        slope = graph.add("Reshape", slope, [-1] + [1] * (node.rank - 2))
    return graph.add("PRelu", x, slope)


def _dropout(graph: OnnxBuilder, node: Node, x: str) -> str:
    """Write a dropout, which does nothing at inference, but keeps its rate for whoever trains the file."""
    if node["axes"]:
        return x
    return graph.add("Dropout", x, node["p"])


def _softmax(graph: OnnxBuilder, node: Node, x: str) -> str:
    axis, temperature = softmax_axis_and_temperature(node)
    if temperature != 1:
        x = graph.add("Div", x, temperature)
    return graph.add("LogSoftmax" if node.op == "log_softmax" else "Softmax", x, axis=axis)


def _lrn(graph: OnnxBuilder, node: Node, x: str) -> str:
    numbers = {"alpha": node["alpha"], "beta": node["beta"]}
    return graph.add("LRN", x, size=node["nsize"], bias=node["knorm"], **numbers)


def _instance_norm(graph: OnnxBuilder, node: Node, *inputs: str) -> str:
    return graph.add("InstanceNormalization", *inputs, epsilon=node["eps"])


def _l2_normalization(graph: OnnxBuilder, node: Node, x: str) -> str:
    squares = graph.add("ReduceSum", graph.add("Mul", x, x), normalized_axes(node))
    return graph.add("Div", x, graph.add("Sqrt", graph.add("Add", squares, node["eps"])))


def _upsampling(graph: OnnxBuilder, node: Node, x: str) -> str:
    scales = [1.0, 1.0, *[float(node["scale"])] * 2]
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return graph.add("Resize", x, "", scales, **modes)


def _bilinear_resize(graph: OnnxBuilder, node: Node, x: str, *_like: str) -> str:
    corners = "align_corners" if node["align_corners"] else "half_pixel"
    modes = {"coordinate_transformation_mode": corners, "mode": "linear"}
    return graph.add("Resize", x, "", "", node.shape[2:], axes=[2, 3], **modes)


def _adaptive_average(graph: OnnxBuilder, node: Node, x: str) -> str:
    sizes, wanted = node.input_shapes[0][2:], node.shape[2:]
    if wanted == (1, 1):
        return graph.add("GlobalAveragePool", x)
    for size, count in zip(sizes[::-1], wanted[::-1], strict=True):
        weights = np.zeros((size, count))
        for cell in range(count):
            weights[cell * size // count : -(-(cell + 1) * size // count), cell] = 1
        x = graph.add("Transpose", graph.add("MatMul", x, weights / weights.sum(axis=0)), perm=[0, 1, 3, 2])
    return x


def _spatial_transformer(graph: OnnxBuilder, node: Node, x: str, affine: str) -> str:
    height, width = node["target_shape"]
    points = [*np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height)), np.ones((height, width))]
    grid = graph.add("MatMul", graph.add("Reshape", affine, [-1, 2, 3]), np.reshape(points, (3, -1)))
    return _sample(graph, node, x, graph.add("Reshape", grid, [-1, 2, height, width]))


def _sample(graph: OnnxBuilder, _node: Node, x: str, grid: str) -> str:
    return graph.add("GridSample", x, graph.add("Transpose", grid, perm=[0, 2, 3, 1]), align_corners=1)


LAYERS: dict[str, Writer] = {
    "Activation": lambda graph, node, x: graph.add(ACTIVATIONS[node["act_type"]], x),
    "BatchNorm": _normalization,
    "BilinearSampler": _sample,
    **dict.fromkeys(("Convolution", "Deconvolution"), _convolution),
    "Dropout": _dropout,
    "FullyConnected": _dense,
    "InstanceNorm": _instance_norm,
    "L2Normalization": _l2_normalization,
    "LayerNorm": _normalization,
    "LeakyReLU": _leaky,
    "LRN": _lrn,
    "Pooling": _pooling,
    "SpatialTransformer": _spatial_transformer,
    "UpSampling": _upsampling,
    "_contrib_AdaptiveAvgPooling2D": _adaptive_average,
    "_contrib_BilinearResize2D": _bilinear_resize,
    **dict.fromkeys(("softmax", "log_softmax", "SoftmaxActivation"), _softmax),
}
