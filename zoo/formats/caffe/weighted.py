"""The Caffe layers that have weights."""

import math
from typing import Any

from zoo.errors import ZooError
from zoo.formats.caffe import fillers
from zoo.formats.caffe.layer import CaffeLayer, decimal, pair
from zoo.formats.layer import StoredTensor
from zoo.graph import Arrays, Shape
from zoo.runtime import Symbol, mx


def convolution(layer: CaffeLayer) -> Symbol:
    settings, kind, channels = layer.message.convolution_param, layer.message.type, layer.map_shape[0]
    # This fork's layer reads neither group nor num_output.
    ignores_both = kind == "ConvolutionDepthwise"
    filters, groups = (channels, channels) if ignores_both else (settings.num_output, settings.group)
    if not filters or not groups or channels % groups or filters % groups or layer.axis(settings.axis) != 1:
        raise ZooError(
            f"group {groups} must divide its {channels} input channels and num_output {filters}, "
            "none may be 0, and axis must be 1. Correct them."
        )
    if kind == "DepthwiseConvolution" and groups != channels:
        raise ZooError(f"forks differ on what it does with group {groups}. Write group: {channels}.")
    kernel = pair(settings, "kernel_size", default=0, least=1)
    transposed = kind == "Deconvolution"
    shape = (channels, filters // groups) if transposed else (filters, channels // groups)
    return (mx.sym.Deconvolution if transposed else mx.sym.Convolution)(
        layer.input,
        name=layer.name,
        num_filter=filters,
        num_group=groups,
        kernel=kernel,
        stride=pair(settings, "stride", default=1, least=1),
        pad=pair(settings, "pad", default=0, least=0),
        dilate=pair(settings, "dilation", default=1, least=1),
        weight=layer.blob("weight", (*shape, *kernel), settings.weight_filler),
        **_bias(layer, settings, filters),
    )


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
    arrays = {part: mx.sym.var(f"{layer.name}_{part}", lr_mult=0) for part in ("gamma", "beta")}
    if scale:
        arrays["gamma"] = scale.blob("gamma", size, scale.message.scale_param.filler)
    if scale and scale.message.scale_param.bias_term:
        arrays["beta"] = scale.blob("beta", size, scale.message.scale_param.bias_filler)
    arrays |= {part: layer.weight(part, size) for part in ("moving_mean", "moving_var")}
    layer.stored.append(StoredTensor(f"{layer.name}_count", (1,)))

    def divide_sums(loaded: Arrays) -> None:
        count = loaded.pop(f"{layer.name}_count").item()
        for part in ("moving_mean", "moving_var"):
            loaded[f"{layer.name}_{part}"] *= 1 / count if count else 0

    layer.after_loading.append(divide_sums)
    numbers = {"eps": decimal(settings.eps), "momentum": _momentum(settings)}
    return mx.sym.BatchNorm(layer.input, name=layer.name, fix_gamma=not scale, **numbers, **arrays)


def has_own_scale(message: Any) -> bool:
    """Say whether it is NVCaffe's BatchNorm, which holds a scale and a bias too."""
    settings = message.batch_norm_param
    return settings.scale_bias or settings.HasField("scale_filler") or settings.HasField("bias_filler")


def _nvcaffe_batch_norm(layer: CaffeLayer) -> Symbol:
    """Build NVCaffe's BatchNorm, which ignores its third blob, its ``param`` blocks and an eps below 1e-5."""
    settings, size = layer.message.batch_norm_param, layer.shape[1:2]
    arrays = {part: layer.weight(part, size) for part in ("moving_mean", "moving_var")}
    layer.stored.append(StoredTensor(f"{layer.name}_count", (1,)))
    for part, filler in (("gamma", settings.scale_filler), ("beta", settings.bias_filler)):
        arrays[part] = layer.weight(
            part, size, attr=fillers.as_attribute(filler) if filler.ListFields() else {}
        )

    def drop_count(loaded: Arrays) -> None:
        del loaded[f"{layer.name}_count"]

    layer.after_loading.append(drop_count)
    numbers = {"eps": max(decimal(settings.eps), 1e-5), "momentum": _momentum(settings)}
    return mx.sym.BatchNorm(layer.input, name=layer.name, fix_gamma=False, **numbers, **arrays)


def _momentum(settings: Any) -> float:
    """Read the momentum. Caffe's default of 0.999 relies on a bias correction that MXNet lacks."""
    return decimal(settings.moving_average_fraction) if settings.HasField("moving_average_fraction") else 0.9


def scale(layer: CaffeLayer) -> Symbol:
    settings = layer.message.scale_param
    factor, axis, shape = _operand(layer, settings, "gamma", default=1)
    if not settings.bias_term:
        return mx.sym.broadcast_mul(layer.inputs[0], factor, name=layer.name)
    shift = _lined_up(layer, _learned(layer, "beta", axis, shape, settings.bias_filler, 0), axis, shape)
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
    """Give scale's factor or Bias's term, from a second bottom or a blob, with its axis and shape."""
    axis = layer.axis(settings.axis) if settings.axis not in (0, -len(layer.shape)) else 0
    if len(layer.inputs) == 2:
        operand, shape = layer.inputs[1], layer.shapes[1]
        if axis or shape != layer.shape[: len(shape)]:
            raise ZooError(
                f"its second bottom, {shape}, must match the first, {layer.shape}, from axis 0. "
                "Set axis: 0 and flatten it."
            )
        return _lined_up(layer, operand, axis, shape), axis, shape
    count = len(layer.shape) - axis if settings.num_axes == -1 else settings.num_axes
    if len(layer.inputs) != 1 or not 0 <= count <= len(layer.shape) - axis:
        raise ZooError(f"it needs one or two bottoms, and num_axes within {layer.shape}. Correct it.")
    shape = layer.shape[axis : axis + count]
    return (
        _lined_up(layer, _learned(layer, part, axis, shape, settings.filler, default), axis, shape),
        axis,
        shape,
    )


def _learned(layer: CaffeLayer, part: str, axis: int, shape: Shape, filler: Any, default: float) -> Symbol:
    if shape and not axis:
        raise ZooError("it has a weight for each place in the batch. Use an axis above 0.")
    return layer.blob(part, shape or (1,), filler, default)


def _lined_up(layer: CaffeLayer, operand: Symbol, axis: int, shape: Shape) -> Symbol:
    rank = len(layer.shape)
    sizes = (1,) * axis + ((-1, *shape[1:]) if shape else ())
    return mx.sym.reshape(operand, sizes + (1,) * (rank - len(sizes)))
