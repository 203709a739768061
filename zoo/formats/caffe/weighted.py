"""The Caffe layers that have weights."""

import math
from typing import Any

from zoo.errors import ZooError
from zoo.formats.caffe import fillers
from zoo.formats.caffe.layer import CaffeLayer, decimal, kernel_stride_pad, pair
from zoo.formats.layer import StoredTensor
from zoo.graph import Arrays, Shape
from zoo.runtime import Symbol, mx


def convolution(layer: CaffeLayer) -> Symbol:
    settings, kind, channels = layer.message.convolution_param, layer.message.type, layer.map_shape[0]
    filters, groups = settings.num_output, settings.group
    if kind == "ConvolutionDepthwise":  # This fork's layer reads neither setting.
        filters, groups = channels, channels
    if not filters or not groups or channels % groups or filters % groups or layer.axis(settings.axis) != 1:
        raise ZooError(
            f"group {groups} must divide its {channels} input channels and num_output {filters}, "
            "none may be 0, and axis must be 1. Correct them."
        )
    if kind == "DepthwiseConvolution" and groups != channels:
        raise ZooError(f"forks differ on what it does with group {groups}. Write group: {channels}.")
    kernel, stride, pad = kernel_stride_pad(settings)
    dilation = pair(settings, "dilation", default=1, least=1)
    options = {"kernel": kernel, "stride": stride, "pad": pad, "dilate": dilation, "num_group": groups}
    operator, shape = mx.sym.Convolution, (filters, channels // groups, *kernel)
    if kind == "Deconvolution":
        operator, shape = mx.sym.Deconvolution, (channels, filters // groups, *kernel)
    weight = layer.blob("weight", shape, settings.weight_filler)
    bias = _bias(layer, settings, filters)
    return operator(layer.input, weight, name=layer.name, num_filter=filters, **options, **bias)


def inner_product(layer: CaffeLayer) -> Symbol:
    settings, x = layer.message.inner_product_param, layer.input
    axis, outputs = layer.axis(settings.axis), settings.num_output
    inputs = math.prod(layer.shape[axis:])
    if axis > 1:
        x = mx.sym.reshape(x, (0,) * axis + (inputs,))
    weight = layer.blob("weight", (outputs, inputs), settings.weight_filler)
    if settings.transpose:
        name = weight.name
        layer.stored[0] = StoredTensor(name, (inputs, outputs))
        layer.after_loading.append(lambda arrays: arrays.update({name: arrays[name].T.copy()}))
    bias = _bias(layer, settings, outputs)
    return mx.sym.FullyConnected(x, weight, name=layer.name, num_hidden=outputs, flatten=axis == 1, **bias)


def batch_norm(layer: CaffeLayer) -> Symbol:
    settings, scale, size = layer.message.batch_norm_param, layer.scale, layer.shape[1:2]
    if has_own_scale(layer.message):
        return _nvcaffe_batch_norm(layer)
    parameters = {part: mx.sym.var(f"{layer.name}_{part}", lr_mult=0) for part in ("gamma", "beta")}
    if scale:
        parameters["gamma"] = scale.blob("gamma", size, scale.message.scale_param.filler)
    if scale and scale.message.scale_param.bias_term:
        parameters["beta"] = scale.blob("beta", size, scale.message.scale_param.bias_filler)
    parameters |= _statistics(layer, are_sums=True)
    numbers = {"eps": decimal(settings.eps), "momentum": _momentum(settings)}
    return mx.sym.BatchNorm(layer.input, name=layer.name, fix_gamma=not scale, **numbers, **parameters)


def has_own_scale(message: Any) -> bool:
    """Say whether it is NVCaffe's BatchNorm, which holds a scale and a bias too."""
    settings = message.batch_norm_param
    return settings.scale_bias or settings.HasField("scale_filler") or settings.HasField("bias_filler")


def _nvcaffe_batch_norm(layer: CaffeLayer) -> Symbol:
    """Build NVCaffe's BatchNorm, which ignores its third blob, its ``param`` blocks and an eps below 1e-5."""
    settings, size = layer.message.batch_norm_param, layer.shape[1:2]
    parameters = _statistics(layer, are_sums=False)
    for part, filler in (("gamma", settings.scale_filler), ("beta", settings.bias_filler)):
        parameters[part] = layer.weight(part, size, attr=fillers.as_attribute(filler))
    numbers = {"eps": max(decimal(settings.eps), 1e-5), "momentum": _momentum(settings)}
    return mx.sym.BatchNorm(layer.input, name=layer.name, fix_gamma=False, **numbers, **parameters)


def _statistics(layer: CaffeLayer, are_sums: bool) -> dict[str, Symbol]:
    """Make the variables for a BatchNorm's mean and variance. A third blob holds what divides their sums."""
    statistics = {part: layer.weight(part, layer.shape[1:2]) for part in ("moving_mean", "moving_var")}
    layer.stored.append(StoredTensor(f"{layer.name}_count", (1,)))

    def divide_sums(loaded: Arrays) -> None:
        count = loaded.pop(f"{layer.name}_count").item()
        if are_sums:
            for part in statistics:
                loaded[f"{layer.name}_{part}"] *= 1 / count if count else 0

    layer.after_loading.append(divide_sums)
    return statistics


def _momentum(settings: Any) -> float:
    """Read the momentum. Caffe's default of 0.999 relies on a bias correction that MXNet lacks."""
    if not settings.HasField("moving_average_fraction"):
        return 0.9
    return decimal(settings.moving_average_fraction)


def scale(layer: CaffeLayer) -> Symbol:
    settings = layer.message.scale_param
    factor, axis, shape = _operand(layer, settings, "gamma", default=1)
    if not settings.bias_term:
        return mx.sym.broadcast_mul(layer.inputs[0], factor, name=layer.name)
    shift = _learned(layer, "beta", axis, shape, settings.bias_filler, 0)
    return mx.sym.broadcast_add(mx.sym.broadcast_mul(layer.inputs[0], factor), shift, name=layer.name)


def bias(layer: CaffeLayer) -> Symbol:
    shift, _, _ = _operand(layer, layer.message.bias_param, "bias", default=0)
    return mx.sym.broadcast_add(layer.inputs[0], shift, name=layer.name)


def prelu(layer: CaffeLayer) -> Symbol:
    settings = layer.message.prelu_param
    slope = layer.blob("gamma", (1,) if settings.channel_shared else layer.shape[1:2], settings.filler, 0.25)
    return mx.sym.LeakyReLU(layer.input, slope, name=layer.name, act_type="prelu")


def _bias(layer: CaffeLayer, settings: Any, size: int) -> dict[str, Any]:
    if not settings.bias_term:
        return {"no_bias": True}
    return {"bias": layer.blob("bias", (size,), settings.bias_filler), "no_bias": False}


def _operand(layer: CaffeLayer, settings: Any, part: str, default: float) -> tuple[Symbol, int, Shape]:
    """Return Scale's factor or Bias's term, from a second bottom or a blob, with its axis and shape."""
    axis = layer.axis(settings.axis) if settings.axis not in (0, -len(layer.shape)) else 0
    if len(layer.inputs) == 2:
        operand, shape = layer.inputs[1], layer.shapes[1]
        if axis or shape != layer.shape[: len(shape)]:
            raise ZooError(
                f"its second bottom, {shape}, must match the first, {layer.shape}, from axis 0. "
                "Set axis: 0 and flatten it."
            )
        return _for_broadcast(layer, operand, axis, shape), axis, shape
    count = len(layer.shape) - axis if settings.num_axes == -1 else settings.num_axes
    if len(layer.inputs) != 1 or not 0 <= count <= len(layer.shape) - axis:
        raise ZooError(f"it needs one or two bottoms, and num_axes within {layer.shape}. Correct it.")
    shape = layer.shape[axis : axis + count]
    return _learned(layer, part, axis, shape, settings.filler, default), axis, shape


def _learned(layer: CaffeLayer, part: str, axis: int, shape: Shape, filler: Any, default: float) -> Symbol:
    if shape and not axis:
        raise ZooError("it has a weight for each place in the batch. Use an axis above 0.")
    return _for_broadcast(layer, layer.blob(part, shape or (1,), filler, default), axis, shape)


def _for_broadcast(layer: CaffeLayer, operand: Symbol, axis: int, shape: Shape) -> Symbol:
    rank = len(layer.shape)
    sizes = (1,) * axis + ((-1, *shape[1:]) if shape else ())
    return mx.sym.reshape(operand, sizes + (1,) * (rank - len(sizes)))
