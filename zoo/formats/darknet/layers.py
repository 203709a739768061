"""One small function for each Darknet section. Every output is a map, as in Darknet."""

import math
from collections.abc import Callable
from typing import Any

from zoo.errors import ZooError
from zoo.formats.darknet.layer import DarknetLayer
from zoo.formats.darknet.shortcut import shortcut
from zoo.graph import Arrays
from zoo.graph.blocks import global_average
from zoo.runtime import Symbol, mx

BATCH_NORM_EPSILON = 1e-5


def _convolutional(layer: DarknetLayer) -> Symbol:
    section, channels = layer.section, layer.shape[1]
    filters, size, groups = (section.integer(key, 1, least=1) for key in ("filters", "size", "groups"))
    dilation, padding = section.integer("dilation", 1, least=1), section.integer("padding", 0, least=0)
    if size == 1:
        dilation = 1
    if section.integer("pad", 0):
        padding = size // 2
    if channels % groups or filters % groups:
        raise ZooError(
            f"groups={groups} must divide its {channels} channels and {filters} filters. Correct it."
        )
    if dilation > 1 and 2 * padding != size - 1:
        raise ZooError("Darknet computes dilation rightly only for an odd size with pad=1. Correct them.")
    normalized = section.integer("batch_normalize", 0) or section.integer("cbn", 0)
    bias = layer.weight("bn_beta" if normalized else "bias", (filters,))
    statistics = _statistics(layer, filters) if normalized else None
    weight = layer.weight("weight", (filters, channels // groups, size, size))
    if section.integer("flipped", 0):
        layer.after_loading.append(lambda arrays: untranspose(arrays, weight.name))
    x = mx.sym.Convolution(
        layer.input,
        weight,
        None if normalized else bias,
        name=layer.name,
        no_bias=bool(normalized),
        num_filter=filters,
        num_group=groups,
        kernel=(size, size),
        stride=layer.strides(),
        pad=(padding * dilation,) * 2,
        dilate=(dilation, dilation),
    )
    return layer.activated(_normalized(layer, x, bias, statistics) if statistics else x, "logistic")


def _connected(layer: DarknetLayer) -> Symbol:
    outputs, normalized = (
        layer.section.integer("output", 1, least=1),
        layer.section.integer("batch_normalize", 0),
    )
    bias = layer.weight("bn_beta" if normalized else "bias", (outputs,))
    weight = layer.weight("weight", (outputs, math.prod(layer.shape[1:])))
    x = mx.sym.FullyConnected(
        layer.input,
        weight,
        None if normalized else bias,
        name=layer.name,
        num_hidden=outputs,
        no_bias=bool(normalized),
    )
    x = mx.sym.reshape(x, (0, 0, 1, 1), name=f"{layer.name}_map")
    if normalized:
        x = _normalized(layer, x, bias, _statistics(layer, outputs))
    return layer.activated(x, "logistic")


def _batchnorm(layer: DarknetLayer) -> Symbol:
    beta = layer.weight("bn_beta", layer.shape[1:2])  # Only AlexeyAB's fork stores it.
    return _normalized(layer, layer.input, beta, _statistics(layer, layer.shape[1]))


def _statistics(layer: DarknetLayer, size: int) -> dict[str, Symbol]:
    return {part: layer.weight(f"bn_{part}", (size,)) for part in ("gamma", "moving_mean", "moving_var")}


def _normalized(layer: DarknetLayer, x: Symbol, beta: Symbol, statistics: dict[str, Symbol]) -> Symbol:
    return mx.sym.BatchNorm(
        x, beta=beta, name=f"{layer.name}_bn", eps=BATCH_NORM_EPSILON, fix_gamma=False, **statistics
    )


def untranspose(arrays: Arrays, name: str) -> None:
    """Rearrange a weight that is stored with its outputs last."""
    shape = arrays[name].shape
    arrays[name] = arrays[name].reshape(-1, shape[0]).T.reshape(shape).copy()


def _pool(layer: DarknetLayer) -> Symbol:
    """Build a max or average pool.

    ``padding`` is the total of both sides, with any odd pixel after. Padded pixels never count.
    """
    section, strides, sizes = layer.section, layer.strides(), layer.shape[2:]
    size = section.integer("size", section.integer("stride", 1), least=1)
    padding = section.integer("padding", size - 1, least=0)
    before = padding // 2
    # How far the last window reaches past the map
    after = [
        (side + padding - size) // s * s + size - side - before
        for side, s in zip(sizes, strides, strict=True)
    ]
    if max(before, *after) >= size or size > min(sizes) + padding or size > 4096:
        raise ZooError(f"a window of size {size} lies outside its {sizes} map. Correct size and padding.")
    is_max = section.kind == "maxpool"
    window = {"pool_type": "max" if is_max else "avg", "kernel": (size, size), "stride": strides}
    if max(after) <= before:
        return mx.sym.Pooling(
            layer.input, name=layer.name, pad=(before, before), count_include_pad=False, **window
        )
    widths = (0, 0, 0, 0, before, max(0, after[0]), before, max(0, after[1]))
    if is_max:  # Repeating the edge changes no maximum.
        return mx.sym.Pooling(
            mx.sym.pad(layer.input, mode="edge", pad_width=widths), name=layer.name, **window
        )
    total, share = (
        mx.sym.Pooling(mx.sym.pad(x, mode="constant", pad_width=widths), **window)
        for x in (layer.input, mx.sym.ones_like(layer.input))
    )
    return mx.sym.elemwise_div(total, share, name=layer.name)


def _route(layer: DarknetLayer) -> Symbol:
    groups, chosen = (
        layer.section.integer("groups", 1, least=1),
        layer.section.integer("group_id", 0, least=0),
    )
    if chosen >= groups or any(shape[1] % groups or shape[2:] != layer.shape[2:] for shape in layer.shapes):
        shapes = [shape[1:] for shape in layer.shapes]
        raise ZooError(f"it cannot join block {chosen} of {groups} from each of {shapes}. Check its layers.")
    parts = [
        mx.sym.slice_axis(x, axis=1, begin=shape[1] // groups * chosen, end=shape[1] // groups * (chosen + 1))
        if groups > 1
        else x
        for x, shape in zip(layer.inputs, layer.shapes, strict=True)
    ]
    return mx.sym.concat(*parts, name=layer.name) if len(parts) > 1 else parts[0]


def _product(layer: DarknetLayer) -> Symbol:
    """Build ``scale_channels`` or ``sam``, in which the previous layer gates the one in ``from``."""
    _, channels, height, width = layer.shapes[-1]
    by_place = layer.section.integer("scale_wh", 0)
    gate = (1, height, width) if by_place else (channels, 1, 1)
    if layer.section.kind == "sam":
        gate = (channels, height, width)
    if len(layer.inputs) != 2 or layer.shape[1:] != gate:
        raise ZooError(f"it needs one from= and a gate of {gate}, but gets {layer.shape[1:]}. Check from=.")
    return layer.activated(mx.sym.broadcast_mul(layer.inputs[1], layer.inputs[0], name=layer.name))


def logits(layer: DarknetLayer) -> Symbol:
    """Build what a softmax section takes its softmax of."""
    temperature = layer.section.real("temperature", 1)
    if temperature <= 0:
        raise ZooError(f"its temperature is {temperature}. Make it above 0.")
    x = mx.sym.flatten(layer.input, name=f"{layer.name}_logits")
    return x if temperature == 1 else x / temperature


def _softmax(layer: DarknetLayer) -> Symbol:
    groups = layer.section.integer("groups", 1, least=1)
    x = mx.sym.softmax(mx.sym.reshape(logits(layer), (0, groups, -1)), name=layer.name)
    return mx.sym.reshape(x, (0, -1, 1, 1))


def _crop(layer: DarknetLayer) -> Symbol:
    sizes = [layer.section.integer(key, 1, least=1) for key in ("crop_height", "crop_width")]
    starts = [(side - size) // 2 for side, size in zip(layer.shape[2:], sizes, strict=True)]
    if min(starts) < 0:
        raise ZooError(f"it crops {sizes} from a map of {layer.shape[2:]}. Use a larger input.")
    ends = [start + size for start, size in zip(starts, sizes, strict=True)]
    x = mx.sym.slice(layer.input, name=layer.name, begin=(None, None, *starts), end=(None, None, *ends))
    return x if layer.section.integer("noadjust", 0) else 2 * x - 1


def _normalization(layer: DarknetLayer) -> Symbol:
    section, x = layer.section, layer.input
    size = section.integer("size", 5, least=1)
    if size // 2 >= layer.shape[1]:
        raise ZooError(f"its size of {size} is too large for {layer.shape[1]} channels. Correct it.")
    squares = mx.sym.square(x)
    rows = mx.sym.reshape(squares, (0, 1, layer.shape[1], -1))
    rows = mx.sym.pad(rows, mode="constant", pad_width=(0, 0, 0, 0, (size - 1) // 2, size // 2, 0, 0))
    sums = mx.sym.reshape_like(mx.sym.Pooling(rows, pool_type="avg", kernel=(size, 1)) * size, x)
    # Darknet's running sum never adds this channel, but does take it out.
    sums = mx.sym.broadcast_sub(sums, mx.sym.slice_axis(squares, axis=1, begin=size // 2, end=size // 2 + 1))
    norms = section.real("kappa", 1) + section.real("alpha", 1e-4) * sums
    return mx.sym.elemwise_mul(x, norms ** -section.real("beta", 0.75), name=layer.name)


def _dropout(layer: DarknetLayer) -> Symbol:
    return mx.sym.Dropout(layer.input, name=layer.name, p=layer.section.real("probability", 0.5))


CONVERTERS: dict[str, Callable[[DarknetLayer], Any]] = {
    "activation": lambda layer: layer.activated(mx.sym.identity(layer.input, name=layer.name)),
    "avgpool": lambda layer: global_average(layer.input, layer.name),
    "batchnorm": _batchnorm,
    "connected": _connected,
    "convolutional": _convolutional,
    "cost": lambda layer: layer.input,
    "crop": _crop,
    "dropout": _dropout,
    "empty": lambda layer: layer.input,
    "local_avgpool": _pool,
    "maxpool": _pool,
    "normalization": _normalization,
    "route": _route,
    "sam": _product,
    "scale_channels": _product,
    "shortcut": shortcut,
    "softmax": _softmax,
}
