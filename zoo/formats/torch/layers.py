"""MXNet's layers as PyTorch functions. Each entry reads an operator's settings and returns the function."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from zoo.graph.geometry import Window, normalized_axes, output_padding, softmax_axis, window_of
from zoo.graph.program import Operator, UnsupportedError

Function = Callable[..., Any]
# Their functions take the module's mode as a last argument.
TAKE_MODE = ("BatchNorm", "Dropout")
_LOWEST = torch.finfo(torch.float32).min


def _convolution(operator: Operator) -> Function:
    window, groups = window_of(operator), operator.integer("num_group", 1)
    options = {"stride": window.stride, "padding": window.pad, "dilation": window.dilation, "groups": groups}
    if operator.op == "Convolution":
        return partial(getattr(functional, f"conv{len(window.kernel)}d"), **options)
    function = getattr(functional, f"conv_transpose{len(window.kernel)}d")
    return partial(function, output_padding=output_padding(operator), **options)


def _dense(operator: Operator) -> Function:
    if operator.rank == 2 or not operator.flag("flatten", True):
        return functional.linear
    return lambda x, *arrays: functional.linear(x.flatten(1), *arrays)


def _batch_norm(operator: Operator) -> Function:
    operator.require("output_mean_var", "False", "0")
    axis, epsilon, share = (
        operator.axis(default=1),
        operator.real("eps", 1e-3),
        1 - operator.real("momentum", 0.9),
    )
    is_fixed, is_frozen = operator.flag("fix_gamma", True), operator.flag("use_global_stats")

    def normalize(
        x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor, training: bool
    ) -> Tensor:
        x, gamma = x if axis == 1 else x.movedim(axis, 1), torch.ones_like(gamma) if is_fixed else gamma
        if training and not is_frozen:
            x = _normalize_batch(x, gamma, beta, mean, variance, share, epsilon)
        else:
            x = functional.batch_norm(x, mean, variance, gamma, beta, False, 0.0, epsilon)
        return x if axis == 1 else x.movedim(1, axis)

    return normalize


def _normalize_batch(
    x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor, share: float, epsilon: float
) -> Tensor:
    """MXNet's running variance follows the biased estimate, and PyTorch's the unbiased one."""
    count = x.numel() // x.shape[1]
    if count == 1:  # PyTorch refuses that, and a short last batch can bring it.
        return _normalize_batch(torch.cat([x, x]), gamma, beta, mean, variance, share, epsilon)[:1]
    unbiased = variance * (count / (count - 1))
    x = functional.batch_norm(x, mean, unbiased, gamma, beta, True, share, epsilon)
    torch.mul(unbiased, (count - 1) / count, out=variance)
    return x


def _pooling(operator: Operator) -> Function:
    operator.require("pool_type", "max", "avg", "sum")
    kind, axes = operator.text("pool_type", "max"), list(range(2, operator.rank))
    if operator.flag("global_pool"):
        operator.require("layout", "NCHW", "NCW", "NCDHW")
        if kind == "avg":  # Its gradient keeps the channels last, which that of a mean does not.
            return partial(getattr(functional, f"adaptive_avg_pool{len(axes)}d"), output_size=1)
        return partial(torch.amax if kind == "max" else torch.sum, dim=axes, keepdim=True)
    window, counts_padding = window_of(operator), operator.flag("count_include_pad", True)
    pool = getattr(functional, f"{'max' if kind == 'max' else 'avg'}_pool{len(axes)}d")
    options = {"ceil_mode": window.rounds_up} | (
        {} if kind == "max" else {"count_include_pad": counts_padding}
    )
    is_usual = kind != "sum" and all(2 * p <= k for p, k in zip(window.pad, window.kernel, strict=True))

    def run(x: Tensor) -> Tensor:
        if is_usual and not any(window.ends_in_padding(x.shape[2:])):
            return pool(x, window.kernel, window.stride, window.pad, **options)
        return _pool_padded(x, pool, kind, window, counts_padding)

    return run


def _pool_padded(x: Tensor, pool: Function, kind: str, window: Window, counts_padding: bool) -> Tensor:
    sides = [(p, p + over) for p, over in zip(window.pad, window.overhang(x.shape[2:]), strict=True)]
    widths = [int(width) for pair in reversed(sides) for width in pair]
    pooled = pool(
        functional.pad(x, widths, value=-math.inf if kind == "max" else 0), window.kernel, window.stride
    )
    if kind == "max":
        return pooled.float().clamp(min=_LOWEST).to(x.dtype)
    if kind == "sum":
        return pooled * math.prod(window.kernel)
    own = [p for p in reversed(window.pad) for _ in range(2)]
    counted = functional.pad(torch.ones_like(x[:1, :1]), own, value=float(counts_padding))
    counted = functional.pad(counted, [width - p for width, p in zip(widths, own, strict=True)])
    return pooled / pool(counted, window.kernel, window.stride).clamp(min=0.5 / math.prod(window.kernel))


def _activation(operator: Operator) -> Function:
    functions: dict[str, Function] = {
        "relu": torch.relu,
        "sigmoid": torch.sigmoid,
        "tanh": torch.tanh,
        "softrelu": functional.softplus,
        "softsign": functional.softsign,
    }
    operator.require("act_type", *functions)
    return functions[operator.text("act_type")]


def _leaky(operator: Operator) -> Function:
    slope = operator.real("slope", 0.25)
    functions: dict[str, Function] = {
        "leaky": partial(functional.leaky_relu, negative_slope=slope),
        "elu": partial(functional.elu, alpha=slope),
        "selu": functional.selu,
        "gelu": functional.gelu,
        "prelu": functional.prelu
        if len(operator.shapes[-1]) == 1
        else lambda x, a: torch.where(x > 0, x, x * a),
    }
    operator.require("act_type", *functions)
    return functions[operator.text("act_type", "leaky")]


def _dropout(operator: Operator) -> Function:
    operator.require("mode", "training")
    share, axes = operator.real("p", 0.5), operator.integers("axes")

    def shared_along_axes(x: Tensor, training: bool) -> Tensor:
        sizes = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return x * functional.dropout(x.new_ones(sizes), share) if training else x

    return shared_along_axes if axes else lambda x, training: functional.dropout(x, share, training)


def _softmax(operator: Operator) -> Function:
    function = torch.log_softmax if operator.op == "log_softmax" else torch.softmax
    axis, temperature = softmax_axis(operator), operator.real("temperature", 1)
    return lambda x: function(x if temperature == 1 else x / temperature, axis)


def _lrn(operator: Operator) -> Function:
    numbers: Any = {"alpha": operator.real("alpha", 1e-4), "beta": operator.real("beta", 0.75)}
    return partial(
        functional.local_response_norm, size=operator.integer("nsize"), k=operator.real("knorm", 2), **numbers
    )


def _layer_norm(operator: Operator) -> Function:
    operator.require("output_mean_var", "False", "0")
    axis, epsilon = operator.axis(default=-1), operator.real("eps", 1e-5)
    size = [operator.shapes[0][axis]]
    return lambda x, gamma, beta: functional.layer_norm(
        x.movedim(axis, -1), size, gamma, beta, epsilon
    ).movedim(-1, axis)


def _instance_norm(operator: Operator) -> Function:
    channels, epsilon = operator.shapes[0][1], operator.real("eps", 1e-3)
    return lambda x, gamma, beta: torch.group_norm(x, channels, gamma, beta, epsilon)


def _l2_normalization(operator: Operator) -> Function:
    axes, epsilon = normalized_axes(operator), operator.real("eps", 1e-10)
    return lambda x: x / (x.square().sum(axes, keepdim=True) + epsilon).sqrt()


def _upsampling(operator: Operator) -> Function:
    operator.require("sample_type", "nearest")
    if len(operator.inputs) > 1:
        raise UnsupportedError("with several inputs")
    return partial(functional.interpolate, scale_factor=float(operator.integer("scale")))


def _bilinear_resize(operator: Operator) -> Function:
    operator.require("mode", "size", "like")
    resize = partial(
        functional.interpolate, mode="bilinear", align_corners=operator.flag("align_corners", True)
    )
    if operator.text("mode") == "like":
        return lambda x, other: resize(x, other.shape[2:])
    rules = [(operator.real(f"scale_{side}"), operator.integer(side, 1)) for side in ("height", "width")]
    return lambda x: resize(
        x,
        [
            int(scale * size) if scale else fixed
            for (scale, fixed), size in zip(rules, x.shape[2:], strict=True)
        ],
    )


def _adaptive_average(operator: Operator) -> Function:
    sizes = operator.integers("output_size", (1,))
    return partial(functional.adaptive_avg_pool2d, output_size=(sizes[0], sizes[-1]))


def _spatial_transformer(operator: Operator) -> Function:
    sizes = operator.integers("target_shape")

    def warp(x: Tensor, affine: Tensor) -> Tensor:
        grid = functional.affine_grid(affine.reshape(-1, 2, 3), [x.shape[0], 1, *sizes], align_corners=True)
        return functional.grid_sample(x, grid, align_corners=True)

    return warp


def _sample(x: Tensor, grid: Tensor) -> Tensor:
    return functional.grid_sample(x, grid.permute(0, 2, 3, 1), align_corners=True)


LAYERS: dict[str, Callable[[Operator], Function]] = {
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
    "LeakyReLU": _leaky,
    "LRN": _lrn,
    "Pooling": _pooling,
    "SoftmaxActivation": _softmax,
    "SpatialTransformer": _spatial_transformer,
    "UpSampling": _upsampling,
    "_contrib_AdaptiveAvgPooling2D": _adaptive_average,
    "_contrib_BilinearResize2D": _bilinear_resize,
    "log_softmax": _softmax,
    "softmax": _softmax,
}
