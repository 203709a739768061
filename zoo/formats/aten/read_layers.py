"""The table of ATen operators, and the layers that normalise or drop."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from zoo.formats.aten.call import AtenCall, Converter, Result
from zoo.formats.aten.net import Tensor, Value
from zoo.formats.aten.read_arithmetic import ARITHMETIC, combine
from zoo.formats.aten.read_products import PRODUCTS
from zoo.formats.aten.read_shapes import SHAPES
from zoo.formats.aten.read_spatial import SPATIAL
from zoo.formats.aten.tracing import is_stochastic_depth
from zoo.graph.node import UnsupportedError
from zoo.runtime import Symbol, mx


def _scale_and_shift(call: AtenCall, size: int, weight: Value | None, bias: Value | None) -> list[Symbol]:
    """Give a normalisation's two vectors. One that the layer lacks is a constant."""
    net = call.net
    return [
        net.filled(size, default) if value is None else net.reshape(net.tensor(value), (size,)).symbol
        for value, default in ((weight, 1.0), (bias, 0.0))
    ]


def _batch_norm(
    call: AtenCall,
    x: Tensor,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    _is_training: bool,
    momentum: float,
    epsilon: float,
    *_cudnn: bool,
) -> Result:
    net = call.net
    size = x.shape[net.along(x, 1)]
    arrays = _scale_and_shift(call, size, weight, bias)
    if mean is None and x.shape[0] == 1:  # That is how a convolution standardises its weight.
        return mx.sym.InstanceNorm(x.symbol, *arrays, eps=epsilon)
    if not isinstance(mean, torch.Tensor) or not isinstance(variance, torch.Tensor):
        raise UnsupportedError("without running statistics")
    arrays += [net.statistic(mean), net.statistic(variance)]
    # A momentum of 0 is how PyTorch writes a plain average over all batches, which MXNet lacks.
    numbers = {"eps": epsilon, "momentum": round(1 - (momentum or 0.1), 7)}
    return mx.sym.BatchNorm(x.symbol, *arrays, name=call.name, fix_gamma=False, **numbers)


def _batch_norm_without_training(call: AtenCall, *arguments: Any) -> Result:
    x, weight, bias, mean, variance, momentum, epsilon = arguments
    return _batch_norm(call, x, weight, bias, mean, variance, False, momentum, epsilon)


def _layer_norm(
    call: AtenCall,
    given: Value,
    sizes: Sequence[int],
    weight: Value | None,
    bias: Value | None,
    epsilon: float,
    *_: bool,
) -> Result:
    net, size = call.net, math.prod(sizes)
    x = net.tensor(given)
    rows = net.reshape(x, (*x.shape[: -len(sizes)], size))
    net.along(rows, -1)
    arrays = _scale_and_shift(call, size, weight, bias)
    normalized = mx.sym.LayerNorm(rows.symbol, *arrays, name=call.name, eps=epsilon)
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
    floor = torch.finfo(torch.float32).eps if epsilon is None else epsilon
    normalized = Tensor(mx.sym.broadcast_mul(x.symbol, mx.sym.rsqrt(mean_square + floor)), x.shape)
    return normalized if weight is None else combine(call, "mul", normalized, weight)


def _dropout(call: AtenCall, x: Tensor, share: float, _is_training: bool) -> Result:
    """Drop single values, whole channels or, for stochastic depth, whole samples."""
    if not share:
        return x
    axes = range(2, x.rank) if call.op == "feature_dropout" else range(0)
    if is_stochastic_depth(call.kind):
        axes = range(1, x.rank)
    return mx.sym.Dropout(x.symbol, name=call.name, p=share, axes=tuple(axes))


_LAYERS: dict[str, Converter] = {
    "_native_batch_norm_legit_no_training": _batch_norm_without_training,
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
