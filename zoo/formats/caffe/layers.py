"""The table of Caffe layer types, and one small function for each that has no weights."""

import math
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import Any

from zoo.errors import ZooError
from zoo.formats.caffe import weighted
from zoo.formats.caffe.layer import CaffeLayer, decimal, kernel_stride_pad
from zoo.formats.caffe.schema import enum_name
from zoo.graph import Shape
from zoo.graph.batch_axis import with_size
from zoo.graph.blocks import activation, channel_shuffle
from zoo.graph.spatial import KernelGrid, global_pool
from zoo.runtime import Symbol, mx

_ELTWISE = {"SUM": "elemwise_add", "PROD": "elemwise_mul", "MAX": "broadcast_maximum"}


def _leaky(x: Symbol, name: str, slope: float) -> Symbol:
    if slope:
        return mx.sym.LeakyReLU(x, name=name, act_type="leaky", slope=decimal(slope))
    return mx.sym.Activation(x, name=name, act_type="relu")


def _relu(layer: CaffeLayer) -> Symbol:
    return _leaky(layer.input, layer.name, layer.message.relu_param.negative_slope)


def _relu6(layer: CaffeLayer) -> Symbol:
    x = _leaky(layer.input, f"{layer.name}_uncapped", layer.message.relu6_param.negative_slope)
    return mx.sym.clip(x, name=layer.name, a_min=-3e38, a_max=6)


def _elu(layer: CaffeLayer) -> Symbol:
    return mx.sym.LeakyReLU(layer.input, name=layer.name, act_type="elu", slope=layer.message.elu_param.alpha)


def _swish(layer: CaffeLayer) -> Symbol:
    gate = mx.sym.sigmoid(layer.input * layer.message.swish_param.beta)
    return mx.sym.elemwise_mul(layer.input, gate, name=layer.name)


def _clip(layer: CaffeLayer) -> Symbol:
    settings = layer.message.clip_param
    if not (settings.HasField("min") and settings.HasField("max")):
        raise ZooError("it needs clip_param with min and max. Add them.")
    return mx.sym.clip(layer.input, name=layer.name, a_min=settings.min, a_max=settings.max)


def _power(layer: CaffeLayer) -> Symbol:
    settings = layer.message.power_param
    x = layer.input * settings.scale + settings.shift
    if settings.power != 1:
        x = x**settings.power
    return mx.sym.identity(x, name=layer.name)


def _softmax(layer: CaffeLayer) -> Symbol:
    return mx.sym.softmax(layer.input, name=layer.name, axis=layer.axis(layer.message.softmax_param.axis))


def _dropout(layer: CaffeLayer) -> Symbol:
    return mx.sym.Dropout(layer.input, name=layer.name, p=decimal(layer.message.dropout_param.dropout_ratio))


def _pooling(layer: CaffeLayer) -> Symbol:
    """Pool exactly as Caffe does, which rounds up and differs from MXNet at the edges."""
    settings, x, name, sizes = layer.message.pooling_param, layer.input, layer.name, layer.map_shape[1:]
    kind = {"MAX": "max", "AVE": "avg"}.get(enum_name(settings, "pool"))
    if not kind:
        raise ZooError("stochastic pooling is not supported. Register a converter of your own.")
    if settings.global_pooling:
        return global_pool(x, kind, name)
    kernel, stride, pad = kernel_stride_pad(settings)
    grid = KernelGrid(sizes, kernel, stride, pad, pad)
    if grid.has_pad_as_large_as_kernel():
        raise ZooError(f"its pad of {pad} is not below its kernel of {kernel}. Correct them.")
    wanted = caffe_outputs(grid, settings.ceil_mode and enum_name(settings, "round_mode") == "CEIL")
    if min(wanted) < 1 or grid.without_empty(wanted) != wanted:
        raise ZooError(f"a kernel of {kernel} lies outside its {sizes} feature map. Use another input size.")
    grid = grid.fitted()
    if grid.fits_mxnet(wanted):
        return grid.pool(x, name=name, pool_type=kind)
    if kind == "max":
        pooled = grid.pool(x, rounds_up=True, name=name, pool_type=kind)
    else:
        # The divisor counts the padding, but not what hangs over it. MXNet's default does that going forward,
        # but oneDNN's gradient divides by the whole kernel. Padding first is right in both directions.
        options = {"pooling_convention": "full", "count_include_pad": False}
        pooled = grid.pad_and_pool(x, pad, kind, f"{name}_pad", name=name, **options)
    if grid.outputs(rounds_up=True) == wanted:
        return pooled
    return mx.sym.slice(pooled, name=f"{name}_clip", begin=(None,) * 4, end=(None, None, *wanted))


def caffe_outputs(grid: KernelGrid, rounds_up: bool = True) -> Shape:
    """Return a pool's output sizes in Caffe, which drops an empty last output only if there is padding."""
    if any(grid.before):
        return grid.without_empty(grid.outputs(rounds_up))
    return grid.outputs(rounds_up)


def _lrn(layer: CaffeLayer) -> Symbol:
    settings, x = layer.message.lrn_param, layer.input
    size, alpha, beta = settings.local_size, settings.alpha, settings.beta
    if size % 2 == 0 or size > 255 or len(layer.map_shape) != 3:
        raise ZooError(f"local_size must be odd and below 256, not {size}. Correct it.")
    if enum_name(settings, "norm_region") == "ACROSS_CHANNELS":
        return mx.sym.LRN(x, name=layer.name, nsize=size, alpha=alpha, beta=beta, knorm=settings.k)
    mean_square = mx.sym.Pooling(mx.sym.square(x), pool_type="avg", kernel=(size, size), pad=(size // 2,) * 2)
    factor = (1 + alpha * mean_square) ** -beta  # Caffe ignores k here.
    return mx.sym.elemwise_mul(x, factor, name=layer.name)


def _eltwise(layer: CaffeLayer) -> Symbol:
    settings, terms = layer.message.eltwise_param, layer.inputs
    operation = enum_name(settings, "operation")
    if len(terms) < 2 or len(set(layer.shapes)) > 1:
        raise ZooError(f"it needs two or more bottoms of one shape, not {layer.shapes}. Check them.")
    if settings.coeff and (operation == "PROD" or len(settings.coeff) != len(terms)):
        raise ZooError("coeff needs one value for each bottom, and is not for PROD. Correct it.")
    if settings.coeff and operation == "SUM":
        terms = [term * factor for term, factor in zip(terms, settings.coeff, strict=True)]
    combine = getattr(mx.sym, _ELTWISE[operation])
    return combine(reduce(combine, terms[:-1]), terms[-1], name=layer.name)


def _axpy(layer: CaffeLayer) -> Symbol:
    if len(layer.inputs) != 3 or layer.shape not in (layer.shapes[1][:2], (*layer.shapes[1][:2], 1, 1)):
        raise ZooError(f"it needs a channel gate and two feature maps, not {layer.shapes}. Check its inputs.")
    gate, x, y = layer.inputs
    gated = mx.sym.broadcast_mul(mx.sym.reshape(gate, (0, 0, 1, 1)), x)
    return mx.sym.elemwise_add(gated, y, name=layer.name)


def _axis_or_legacy(layer: CaffeLayer, settings: Any, legacy: str) -> int:
    if not settings.HasField(legacy):
        return layer.axis(settings.axis)
    if settings.HasField("axis"):
        raise ZooError(f"it has both axis and {legacy}. Keep one.")
    return layer.axis(getattr(settings, legacy))


def _concat(layer: CaffeLayer) -> Symbol:
    axis = _axis_or_legacy(layer, layer.message.concat_param, "concat_dim")
    return mx.sym.concat(*layer.inputs, name=layer.name, dim=axis)


def _slice(layer: CaffeLayer) -> list[Symbol]:
    settings, count = layer.message.slice_param, len(layer.message.top)
    axis = _axis_or_legacy(layer, settings, "slice_dim")
    size = layer.shape[axis]
    cuts = [0, *(settings.slice_point or (size * part // count for part in range(1, count))), size]
    uneven = not settings.slice_point and size % count
    if uneven or len(cuts) != count + 1 or any(begin >= end for begin, end in pairwise(cuts)):
        raise ZooError(f"it cannot cut {size} into {count} tops. Give rising slice_points below {size}.")
    return [
        mx.sym.slice_axis(layer.input, name=f"{layer.name}_{part}", axis=axis, begin=begin, end=end)
        for part, (begin, end) in enumerate(pairwise(cuts), 1)
    ]


def _shuffle_channel(layer: CaffeLayer) -> Symbol:
    groups, channels = layer.message.shuffle_channel_param.group, layer.map_shape[0]
    if not groups or channels % groups:
        raise ZooError(f"group {groups} must divide its {channels} channels. Correct it.")
    return channel_shuffle(layer.input, layer.name, groups)


def _flatten(layer: CaffeLayer) -> Symbol:
    settings, shape = layer.message.flatten_param, layer.shape
    first, end = layer.axis(settings.axis), layer.axis(settings.end_axis) + 1
    return _reshaped(layer, (*shape[:first], math.prod(shape[first:end]), *shape[end:]))


def _reshape(layer: CaffeLayer) -> Symbol:
    settings, shape = layer.message.reshape_param, layer.shape
    first = len(shape) + 1 + settings.axis if settings.axis < 0 else settings.axis
    end = len(shape) if settings.num_axes == -1 else first + settings.num_axes
    copied = [*shape[first:], *[0] * len(settings.shape.dim)]
    stated = [size or copied[place] for place, size in enumerate(settings.shape.dim)]
    new = (*shape[:first], *stated, *shape[end:])
    if new.count(-1) == 1 and all(new):
        new = with_size(new, new.index(-1), math.prod(shape) // -math.prod(new))
    return _reshaped(layer, new if 0 <= first <= end <= len(shape) else ())


def _reshaped(layer: CaffeLayer, shape: Shape) -> Symbol:
    """Reshape to ``shape``, which is for the declared batch size, and leave the batch axis free."""
    if len(shape) < 2 or min(shape) < 1 or math.prod(shape) != math.prod(layer.shape):
        raise ZooError(f"its input, {layer.shape}, cannot become {shape}. Correct its settings.")
    return mx.sym.reshape(layer.input, (-1, *shape[1:]), name=layer.name)


CONVERTERS: dict[str, Callable[[CaffeLayer], Any]] = {
    "AbsVal": lambda layer: mx.sym.abs(layer.input, name=layer.name),
    "Axpy": _axpy,
    "BatchNorm": weighted.batch_norm,
    "Bias": weighted.bias,
    "BNLL": lambda layer: activation(layer.input, layer.name, "softrelu"),
    "Clip": _clip,
    "Concat": _concat,
    "Convolution": weighted.convolution,
    "ConvolutionDepthwise": weighted.convolution,
    "Deconvolution": weighted.convolution,
    "DepthwiseConvolution": weighted.convolution,
    "Dropout": _dropout,
    "Eltwise": _eltwise,
    "ELU": _elu,
    "Flatten": _flatten,
    "InnerProduct": weighted.inner_product,
    "LRN": _lrn,
    "Pooling": _pooling,
    "Power": _power,
    "PReLU": weighted.prelu,
    "ReLU": _relu,
    "ReLU6": _relu6,
    "Reshape": _reshape,
    "Scale": weighted.scale,
    "ShuffleChannel": _shuffle_channel,
    "Sigmoid": lambda layer: activation(layer.input, layer.name, "sigmoid"),
    "Slice": _slice,
    "Softmax": _softmax,
    "Split": lambda layer: [layer.input] * len(layer.message.top),
    "Swish": _swish,
    "TanH": lambda layer: activation(layer.input, layer.name, "tanh"),
}
