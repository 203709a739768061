"""MXNet's layers as PyTorch functions. Each entry reads a node's settings and returns the function.

The function of an operator that differs in training takes the module's mode as a last argument.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from zoo.graph.geometry import (
    Kernel,
    kernel_of,
    normalized_axes,
    output_padding,
    softmax_axis_and_temperature,
)
from zoo.graph.node import Node

Function = Callable[..., Any]
_LOWEST = torch.finfo(torch.float32).min
# The channels that oneDNN takes at once, with AVX-512
_VECTOR_WIDTH = 16


def _convolution(node: Node) -> Function:
    kernel, groups = kernel_of(node), node["num_group"]
    options = {"stride": kernel.stride, "padding": kernel.pad, "dilation": kernel.dilation, "groups": groups}
    if node.op == "Deconvolution":
        function = getattr(functional, f"conv_transpose{len(kernel.size)}d")
        return partial(function, output_padding=output_padding(node), **options)
    convolve = getattr(functional, f"conv{len(kernel.size)}d")
    if _overruns_in_onednn(node, kernel):
        strided = (..., *(slice(None, None, step) for step in kernel.stride))
        return lambda x, *parameters: convolve(x[strided], *parameters, groups=groups)
    return partial(convolve, **options)


def _overruns_in_onednn(convolution: Node, kernel: Kernel) -> bool:
    """Say whether a convolution is 1 x 1, with a stride and few input channels.

    In the channels-last layout, oneDNN overruns a buffer when it computes such a layer's weight gradient.
    The process then crashes, hangs or gets wrong gradients. Subsampling the input first avoids that.
    """
    is_pointwise = max(kernel.size) == 1 and not any(kernel.pad)
    weight_shape = convolution.input_shapes[1]
    channels_per_group = weight_shape[1]
    return is_pointwise and max(kernel.stride) > 1 and channels_per_group < _VECTOR_WIDTH


def _dense(node: Node) -> Function:
    if node.rank == 2 or not node["flatten"]:
        return functional.linear
    return lambda x, *parameters: functional.linear(x.flatten(1), *parameters)


def _batch_norm(node: Node) -> Function:
    axis, epsilon, momentum = node.axis(), node["eps"], 1 - node["momentum"]
    is_fixed, is_frozen = node["fix_gamma"], node["use_global_stats"]

    def normalize(
        x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor, training: bool
    ) -> Tensor:
        # For one image, PyTorch refuses a 1 x 1 feature map, and gives wrong gradients behind a transpose.
        if training and x.shape[0] == 1 and axis:
            return normalize(torch.cat([x, x]), gamma, beta, mean, variance, training)[:1]
        if axis != 1:
            x = x.movedim(axis, 1)
        if is_fixed:
            gamma = torch.ones_like(gamma)
        if training and not is_frozen:
            x = _normalize_batch(x, gamma, beta, mean, variance, momentum, epsilon)
        else:
            x = functional.batch_norm(x, mean, variance, gamma, beta, False, 0.0, epsilon)
        return x if axis == 1 else x.movedim(1, axis)

    return normalize


def _normalize_batch(
    x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor, momentum: float, epsilon: float
) -> Tensor:
    """Run a BatchNorm in training, and move its statistics.

    MXNet's running variance follows the biased estimate, and PyTorch's the unbiased one.
    """
    count = x.numel() // x.shape[1]
    unbiased = variance * (count / (count - 1))
    x = functional.batch_norm(x, mean, unbiased, gamma, beta, True, momentum, epsilon)
    torch.mul(unbiased, (count - 1) / count, out=variance)
    return x


def _pooling(node: Node) -> Function:
    kind, axes = node["pool_type"], list(range(2, node.rank))
    if node["global_pool"]:
        if kind == "avg":  # Its gradient keeps the channels last, which that of a mean does not.
            return partial(getattr(functional, f"adaptive_avg_pool{len(axes)}d"), output_size=1)
        return partial(torch.amax if kind == "max" else torch.sum, dim=axes, keepdim=True)
    kernel, counts_padding = kernel_of(node), node["count_include_pad"]
    pool, options = getattr(functional, f"max_pool{len(axes)}d"), {"ceil_mode": kernel.rounds_up}
    if kind != "max":
        pool, options["count_include_pad"] = getattr(functional, f"avg_pool{len(axes)}d"), counts_padding
    is_usual = kind != "sum" and all(2 * p <= k for p, k in zip(kernel.pad, kernel.size, strict=True))

    def run(x: Tensor) -> Tensor:
        if is_usual and not any(kernel.ends_in_padding(x.shape[2:])):
            return pool(x, kernel.size, kernel.stride, kernel.pad, **options)
        return _pool_padded(x, pool, kind, kernel, counts_padding)

    return run


def _pool_padded(x: Tensor, pool: Function, kind: str, kernel: Kernel, counts_padding: bool) -> Tensor:
    sides = [(p, p + over) for p, over in zip(kernel.pad, kernel.overhang(x.shape[2:]), strict=True)]
    widths = [int(width) for pair in reversed(sides) for width in pair]
    if kind == "max":
        pooled = pool(functional.pad(x, widths, value=-math.inf), kernel.size, kernel.stride)
        return pooled.float().clamp(min=_LOWEST).to(x.dtype)
    pooled = pool(functional.pad(x, widths, value=0), kernel.size, kernel.stride)
    if kind == "sum":
        return pooled * math.prod(kernel.size)
    own = [p for p in reversed(kernel.pad) for _ in range(2)]
    counted = functional.pad(torch.ones_like(x[:1, :1]), own, value=float(counts_padding))
    counted = functional.pad(counted, [width - p for width, p in zip(widths, own, strict=True)])
    return pooled / pool(counted, kernel.size, kernel.stride).clamp(min=0.5 / math.prod(kernel.size))


def _activation(node: Node) -> Function:
    if node.activation == "leaky":
        return partial(functional.leaky_relu, negative_slope=node["slope"])
    if node.activation == "elu":
        return partial(functional.elu, alpha=node["slope"])
    if node.activation == "prelu" and len(node.input_shapes[1]) != 1:
        return lambda x, slopes: torch.where(x > 0, x, x * slopes)
    if node.activation in ("relu", "sigmoid", "tanh"):
        return getattr(torch, node["act_type"])
    return getattr(functional, node["act_type"].replace("softrelu", "softplus"))


def _dropout(node: Node) -> Function:
    probability, axes = node["p"], node["axes"]

    def drop(x: Tensor, training: bool) -> Tensor:
        if not axes:
            return functional.dropout(x, probability, training)
        if not training:
            return x
        sizes = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return x * functional.dropout(x.new_ones(sizes), probability)

    return drop


def _softmax(node: Node) -> Function:
    function = torch.log_softmax if node.op == "log_softmax" else torch.softmax
    axis, temperature = softmax_axis_and_temperature(node)
    if temperature == 1:
        return lambda x: function(x, axis)
    return lambda x: function(x / temperature, axis)


def _lrn(node: Node) -> Function:
    numbers: Any = {"alpha": node["alpha"], "beta": node["beta"]}
    return partial(functional.local_response_norm, size=node["nsize"], k=node["knorm"], **numbers)


def _layer_norm(node: Node) -> Function:
    axis, epsilon = node.axis(), node["eps"]
    normalize = partial(functional.layer_norm, normalized_shape=[node.input_shapes[0][axis]], eps=epsilon)
    return lambda x, gamma, beta: normalize(x.movedim(axis, -1), weight=gamma, bias=beta).movedim(-1, axis)


def _instance_norm(node: Node) -> Function:
    channels, epsilon = node.input_shapes[0][1], node["eps"]
    return lambda x, gamma, beta: torch.group_norm(x, channels, gamma, beta, epsilon)


def _l2_normalization(node: Node) -> Function:
    axes, epsilon = normalized_axes(node), node["eps"]
    return lambda x: x / (x.square().sum(axes, keepdim=True) + epsilon).sqrt()


def _bilinear_resize(node: Node) -> Function:
    resize = partial(functional.interpolate, mode="bilinear", align_corners=node["align_corners"])
    if node["mode"] == "like":
        return lambda x, other: resize(x, other.shape[2:])
    rules = [(node[f"scale_{side}"], node[side]) for side in ("height", "width")]

    def run(x: Tensor) -> Tensor:
        axes = zip(rules, x.shape[2:], strict=True)
        return resize(x, [int(scale * size) if scale else fixed for (scale, fixed), size in axes])

    return run


def _adaptive_average(node: Node) -> Function:
    sizes = node["output_size"] or (1,)
    return partial(functional.adaptive_avg_pool2d, output_size=(sizes[0], sizes[-1]))


def _spatial_transformer(node: Node) -> Function:
    sizes = node["target_shape"]

    def warp(x: Tensor, affine: Tensor) -> Tensor:
        grid = functional.affine_grid(affine.reshape(-1, 2, 3), [x.shape[0], 1, *sizes], align_corners=True)
        return functional.grid_sample(x, grid, align_corners=True)

    return warp


def _sample(x: Tensor, grid: Tensor) -> Tensor:
    return functional.grid_sample(x, grid.permute(0, 2, 3, 1), align_corners=True)


LAYERS: dict[str, Callable[[Node], Function]] = {
    "Activation": _activation,
    "BatchNorm": _batch_norm,
    "BilinearSampler": lambda _: _sample,
    "Convolution": _convolution,
    "Deconvolution": _convolution,
    "Dropout": _dropout,
    "FullyConnected": _dense,
    "InstanceNorm": _instance_norm,
    "L2Normalization": _l2_normalization,
    "LayerNorm": _layer_norm,
    "LeakyReLU": _activation,
    "LRN": _lrn,
    "Pooling": _pooling,
    "SoftmaxActivation": _softmax,
    "SpatialTransformer": _spatial_transformer,
    "UpSampling": lambda node: partial(functional.interpolate, scale_factor=float(node["scale"])),
    "_contrib_AdaptiveAvgPooling2D": _adaptive_average,
    "_contrib_BilinearResize2D": _bilinear_resize,
    "log_softmax": _softmax,
    "softmax": _softmax,
}
