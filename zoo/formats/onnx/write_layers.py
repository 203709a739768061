"""MXNet's layers as ONNX nodes. Each entry takes the builder, the operator and its inputs' names."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zoo.formats.onnx.builder import OnnxBuilder
from zoo.formats.opencv import is_thin_depthwise
from zoo.graph.geometry import kernel_of, normalized_axes, output_padding, softmax_axis_and_temperature
from zoo.graph.node import Node

Writer = Callable[..., Any]
_WITH_SLOPE = {"leaky": "LeakyRelu", "elu": "Elu"}
# The first opset that has each as one operator
LAYER_NORM_OPSET, GRID_SAMPLE_OPSET, _GELU_OPSET = 17, 16, 20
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
        (x, *weights), pad = inputs, list(kernel.pad)
        if is_thin_depthwise(node.input_shapes[1], groups, node.input_shapes[0][2:]):
            x, pad = _padded(graph, x, pad, pad, 0.0), [0, 0]
        return graph.add("Conv", x, *weights, pads=pad * 2, group=groups, **options)
    options["output_padding"] = output_padding(node)
    return graph.add("ConvTranspose", *inputs, pads=kernel.pad * 2, group=groups, **options)


def _dense(graph: OnnxBuilder, node: Node, x: str, weight: str, *bias: str) -> str:
    if node.rank != 2 and node["flatten"]:
        x = graph.add("Flatten", x)
    if node.rank == 2 or node["flatten"]:
        return graph.add("Gemm", x, weight, *bias, transB=1)
    rows = graph.add("Gemm", graph.add("Reshape", x, [-1, node.input_shapes[0][-1]]), weight, *bias, transB=1)
    return graph.add("Reshape", rows, graph.free_shape(node))


def _along(graph: OnnxBuilder, x: str, rank: int, axis: int, wanted: int, write: Callable[[str], str]) -> str:
    """Write a step that works on the axis ``wanted``, between transposes if the layer's axis is another."""
    if axis == wanted:
        return write(x)
    order = list(range(rank))
    order[axis], order[wanted] = wanted, axis
    return graph.add("Transpose", write(graph.add("Transpose", x, perm=order)), perm=order)


def _batch_norm(graph: OnnxBuilder, node: Node, x: str, *parameters: str) -> str:
    def write(x: str) -> str:
        return graph.add("BatchNormalization", x, *parameters, epsilon=node["eps"], momentum=node["momentum"])

    return _along(graph, x, node.rank, node.axis(), 1, write)


def _layer_norm(graph: OnnxBuilder, node: Node, x: str, gamma: str, beta: str) -> str:
    last = node.rank - 1

    def write(x: str) -> str:
        if graph.opset >= LAYER_NORM_OPSET:
            return graph.add("LayerNormalization", x, gamma, beta, epsilon=node["eps"])
        return graph.add("Add", graph.add("Mul", _standardized(graph, x, last, node["eps"]), gamma), beta)

    return _along(graph, x, node.rank, node.axis(), last, write)


def _standardized(graph: OnnxBuilder, x: str, axis: int, eps: float) -> str:
    """Write the steps in the order of PyTorch's exporter, which runtimes recognise and fuse again."""
    x = graph.widened(x)
    with graph.in_float32():
        centred = graph.add("Sub", x, graph.add_reduction("ReduceMean", x, [axis]))
        variance = graph.add_reduction("ReduceMean", graph.add("Pow", centred, 2.0), [axis])
        x = graph.add("Div", centred, graph.add("Sqrt", graph.add("Add", variance, eps)))
    return graph.narrowed(x)


def _pooling(graph: OnnxBuilder, node: Node, x: str) -> str:
    """Write a pool with its overhang as padding, since ceil_mode has changed meaning between runtimes."""
    kind, sizes = node["pool_type"], node.input_shapes[0][2:]
    if node["global_pool"]:
        if kind == "sum":
            return graph.add_reduction("ReduceSum", x, list(range(2, node.rank)))
        return graph.add("GlobalMaxPool" if kind == "max" else "GlobalAveragePool", x)
    kernel = kernel_of(node)
    before, over = list(kernel.pad), kernel.overhang(sizes)
    counts_padding = kind == "avg" and node["count_include_pad"]
    after = [p + more for p, more in zip(before, over, strict=True)]
    # Runtimes refuse a last kernel that covers no pixel, so its output is padded on instead.
    empty = [int(p >= k) for p, k in zip(after, kernel.size, strict=True)]
    after = [max(0, p - s * drops) for p, s, drops in zip(after, kernel.stride, empty, strict=True)]
    options = {"kernel_shape": kernel.size, "strides": kernel.stride, "pads": before + after}
    if kind == "max":
        lowest = float(np.finfo(graph.floats).min)
        return _padded(graph, graph.add("MaxPool", x, **options), [0] * len(empty), empty, lowest)
    x = graph.add("AveragePool", x, count_include_pad=int(counts_padding or kind == "sum"), **options)
    if kind == "sum":
        x = graph.add("Mul", x, float(math.prod(kernel.size)))
    x = _padded(graph, x, [0] * len(empty), empty, 0.0)
    if counts_padding and any(over):
        return graph.add("Mul", x, _without_overhang(node.shape[2:], kernel.size, over))
    return x


def _without_overhang(sizes: Sequence[int], kernel: Sequence[int], overhang: Sequence[int]) -> Any:
    """Give the factors that take the overhang out of the last averages' counts, which the padding stays in.

    A Pad before the pool would do too, but onnxruntime 1.20 fuses the two wrongly.
    """
    factors = np.ones(sizes, np.float32)
    for axis, (size, over) in enumerate(zip(kernel, overhang, strict=True)):
        np.moveaxis(factors, axis, 0)[-1] *= size / max(1, size - over)
    return factors


def _padded(graph: OnnxBuilder, x: str, before: list[int], after: list[int], value: float) -> str:
    if not any(before + after):
        return x
    return graph.add("Pad", x, [0, 0, *before, 0, 0, *after], value)


def _leaky(graph: OnnxBuilder, node: Node, x: str, slope: str = "") -> str:
    kind = node["act_type"]
    if kind in _WITH_SLOPE:
        return graph.add(_WITH_SLOPE[kind], x, alpha=node["slope"])
    if kind == "gelu" and graph.opset < _GELU_OPSET:
        gate = graph.add("Add", graph.add("Erf", graph.add("Div", x, math.sqrt(2))), 1.0)
        return graph.add("Mul", graph.add("Mul", x, gate), 0.5)
    if kind != "prelu":
        return graph.add(kind.capitalize(), x)
    if len(node.input_shapes[1]) == 1 and node.rank > 2:
        slope = graph.add("Reshape", slope, [-1] + [1] * (node.rank - 2))
    return graph.add("PRelu", x, slope)


def _dropout(graph: OnnxBuilder, node: Node, x: str) -> str:
    """Write a dropout, which does nothing at inference, but keeps its rate for whoever trains the file."""
    if node["axes"]:
        return x
    if graph.opset < 12:
        return graph.add("Dropout", x, ratio=float(node["p"]))
    return graph.add("Dropout", x, graph.constant(node["p"], "f4"))


def _softmax(graph: OnnxBuilder, node: Node, x: str) -> str:
    axis, temperature = softmax_axis_and_temperature(node)
    if temperature != 1:
        x = graph.add("Div", x, temperature)
    op = "LogSoftmax" if node.op == "log_softmax" else "Softmax"
    if graph.opset >= 13:
        return graph.add(op, x, axis=axis)
    last = node.rank - 1  # Earlier opsets take all the later axes together.
    return _along(graph, x, node.rank, axis % node.rank, last, lambda x: graph.add(op, x, axis=last))


def _lrn(graph: OnnxBuilder, node: Node, x: str) -> str:
    numbers = {"alpha": node["alpha"], "beta": node["beta"]}
    return graph.add("LRN", x, size=node["nsize"], bias=node["knorm"], **numbers)


def _instance_norm(graph: OnnxBuilder, node: Node, *inputs: str) -> str:
    return graph.add("InstanceNormalization", *inputs, epsilon=node["eps"])


def _l2_normalization(graph: OnnxBuilder, node: Node, x: str) -> str:
    x = graph.widened(x)
    with graph.in_float32():
        squares = graph.add_reduction("ReduceSum", graph.add("Mul", x, x), normalized_axes(node))
        x = graph.add("Div", x, graph.add("Sqrt", graph.add("Add", squares, node["eps"])))
    return graph.narrowed(x)


def _upsampling(graph: OnnxBuilder, node: Node, x: str) -> str:
    scales = graph.constant([1, 1, node["scale"], node["scale"]], "f4")
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return graph.add("Resize", x, _left_out(graph), scales, **modes)


def _bilinear_resize(graph: OnnxBuilder, node: Node, x: str, *_like: str) -> str:
    corners = "align_corners" if node["align_corners"] else "half_pixel"
    modes = {"coordinate_transformation_mode": corners, "mode": "linear"}
    sizes: Any = graph.free_shape(node)
    if -1 in sizes:
        sizes = graph.add("Concat", graph.add("Slice", graph.add("Shape", x), [0], [2]), sizes[2:], axis=0)
    return graph.add("Resize", x, _left_out(graph), _left_out(graph), sizes, **modes)


def _left_out(graph: OnnxBuilder) -> str:
    """Give an input that Resize does not use. Before opset 13, that is an empty tensor."""
    return "" if graph.opset >= 13 else graph.constant([], "f4")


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
