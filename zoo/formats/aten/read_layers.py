"""The table of ATen operators, and the layers that normalise or drop."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from zoo.formats.aten.net import AtenCall, Converter, Result, Value
from zoo.formats.aten.read_arithmetic import ARITHMETIC, combine
from zoo.formats.aten.read_products import PRODUCTS
from zoo.formats.aten.read_shapes import SHAPES
from zoo.formats.aten.read_spatial import SPATIAL
from zoo.formats.aten.tracing import is_stochastic_depth
from zoo.formats.layer import Tensor
from zoo.graph.node import UnsupportedError
from zoo.runtime import Symbol, mx


def _scale_and_shift(call: AtenCall, size: int, weight: Value | None, bias: Value | None) -> list[Symbol]:
    """Return a normalisation's gamma and beta. One that the layer lacks is a constant."""
    net = call.net
    return [
        net.filled(size, default) if value is None else net.reshape(net.tensor(value), (size,)).symbol
        for value, default in ((weight, 1.0), (bias, 0.0))
    ]


def _batch_norm(
    call: AtenCall, x: Tensor, weight: Value | None, bias: Value | None, *settings: Any
) -> Result:
    if call.op == "batch_norm":
        mean, variance, _is_training, momentum, epsilon, _cudnn = settings
    else:
        mean, variance, momentum, epsilon = settings
    net = call.net
    parameters = _scale_and_shift(call, x.shape[net.along(x, 1)], weight, bias)
    if mean is None and x.shape[0] == 1:  # That is how a convolution standardises its weight.
        return mx.sym.InstanceNorm(x.symbol, *parameters, eps=epsilon)
    if not isinstance(mean, torch.Tensor) or not isinstance(variance, torch.Tensor):
        raise UnsupportedError("without running statistics")
    parameters += [net.statistic(mean), net.statistic(variance)]
    # A momentum of 0 is how PyTorch writes a plain average over all batches, which MXNet lacks.
    numbers = {"eps": epsilon, "momentum": round(1 - (momentum or 0.1), 7)}
    return mx.sym.BatchNorm(x.symbol, *parameters, name=call.name, fix_gamma=False, **numbers)


def _layer_norm(call: AtenCall, given: Value, sizes: Sequence[int], *settings: Any) -> Result:
    weight, bias, epsilon = settings[:3]
    net, size = call.net, math.prod(sizes)
    x = net.tensor(given)
    rows = net.reshape(x, (*x.shape[: -len(sizes)], size))
    net.along(rows, -1)
    parameters = _scale_and_shift(call, size, weight, bias)
    normalized = mx.sym.LayerNorm(rows.symbol, *parameters, name=call.name, eps=epsilon)
    return net.reshape(Tensor(normalized, rows.shape), x.shape)


def _group_norm(
    call: AtenCall, x: Tensor, groups: int, weight: Value | None, bias: Value | None, epsilon: float, *_: bool
) -> Result:
    """Normalise each group, and then scale each channel. MXNet's own GroupNorm scales by group."""
    net = call.net
    grouped = net.reshape(x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    net.along(grouped, -1)
    symbol = mx.sym.InstanceNorm(grouped.symbol, *_scale_and_shift(call, groups, None, None), eps=epsilon)
    x = net.reshape(Tensor(symbol, grouped.shape), x.shape)
    by_channel = (1, x.shape[1], *[1] * (x.rank - 2))
    for op, value in (("mul", weight), ("add", bias)):
        if value is not None:
            x = Tensor(combine(call, op, x, net.reshape(net.tensor(value), by_channel)), x.shape)
    return x


def _instance_norm(
    call: AtenCall, x: Tensor, weight: Value | None, bias: Value | None, *settings: Any
) -> Result:
    _, _, uses_own_statistics, _, epsilon, _ = settings
    if not uses_own_statistics:
        raise UnsupportedError("with running statistics")
    return mx.sym.InstanceNorm(x.symbol, *_scale_and_shift(call, x.shape[1], weight, bias), eps=epsilon)


def _rms_norm(
    call: AtenCall, x: Tensor, sizes: Sequence[int], weight: Value | None, epsilon: float | None
) -> Result:
    axes = tuple(call.net.along(x, axis) for axis in range(-len(sizes), 0))
    mean_square = mx.sym.mean(mx.sym.square(x.symbol), axis=axes, keepdims=True)
    if epsilon is None:
        epsilon = torch.finfo(torch.float32).eps
    normalized = Tensor(mx.sym.broadcast_mul(x.symbol, mx.sym.rsqrt(mean_square + epsilon)), x.shape)
    if weight is None:
        return normalized
    return combine(call, "mul", normalized, weight)


def _dropout(call: AtenCall, x: Tensor, probability: float, _is_training: bool) -> Result:
    """Drop single values, whole channels or, for stochastic depth, whole samples."""
    if not probability:
        return x
    axes = range(2, x.rank) if call.op == "feature_dropout" else range(0)
    if is_stochastic_depth(call.kind):
        axes = range(1, x.rank)
    return mx.sym.Dropout(x.symbol, name=call.name, p=probability, axes=tuple(axes))


_LAYERS: dict[str, Converter] = {
    "_native_batch_norm_legit_no_training": _batch_norm,
    "batch_norm": _batch_norm,
    "dropout": _dropout,
    "feature_dropout": _dropout,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "layer_norm": _layer_norm,
    "native_layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
}
CONVERTERS = ARITHMETIC | PRODUCTS | SHAPES | SPATIAL | _LAYERS
