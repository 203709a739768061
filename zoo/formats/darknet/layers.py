"""One small function for each Darknet section. Every output is a feature map, as in Darknet."""

import math
from collections.abc import Callable
from typing import Any

from zoo.errors import ZooError
from zoo.formats.darknet.layer import DarknetLayer
from zoo.graph import Arrays, Shape
from zoo.graph.blocks import global_average
from zoo.graph.spatial import KernelGrid, pad_sides, slice_range
from zoo.runtime import Symbol, mx

BATCH_NORM_EPSILON = 1e-5
_AFTER_BETA = ("gamma", "moving_mean", "moving_var")


def _convolutional(layer: DarknetLayer) -> Symbol:
    section, channels = layer.section, layer.shape[1]
    filters, size, groups = (section.integer(key, 1, least=1) for key in ("filters", "size", "groups"))
    dilation, padding = section.integer("dilation", 1, least=1), section.integer("padding", 0, least=0)
    if size == 1:
        dilation = 1
    if section.integer("pad", 0):
        padding = size // 2
    if channels % groups or filters % groups:
        raise ZooError(f"groups={groups} must divide {channels} channels and {filters} filters. Correct it.")
    if dilation > 1 and 2 * padding != size - 1:
        raise ZooError("Darknet computes dilation rightly only for an odd size with pad=1. Correct them.")
    options: dict[str, Any] = {"kernel": (size, size), "stride": layer.strides(), "dilate": (dilation,) * 2}
    options |= {"pad": (padding * dilation,) * 2, "num_filter": filters, "num_group": groups}
    norm = {}
    if section.integer("batch_normalize", 0) or section.integer("cbn", 0):
        norm = _norm_parameters(layer, filters, "beta", *_AFTER_BETA)
    else:
        options["bias"] = layer.weight("bias", (filters,))
    weight = layer.weight("weight", (filters, channels // groups, size, size))
    if section.integer("flipped", 0):
        layer.after_loading.append(lambda arrays: untranspose(arrays, weight.name))
    x = mx.sym.Convolution(layer.input, weight, name=layer.name, no_bias=bool(norm), **options)
    return layer.activated(_normalized(layer, x, norm), "logistic")


def _connected(layer: DarknetLayer) -> Symbol:
    outputs = layer.section.integer("output", 1, least=1)
    bias, norm = None, {}
    if layer.section.integer("batch_normalize", 0):
        norm = _norm_parameters(layer, outputs, "beta")
    else:
        bias = layer.weight("bias", (outputs,))
    weight = layer.weight("weight", (outputs, math.prod(layer.shape[1:])))
    if norm:
        norm |= _norm_parameters(layer, outputs, *_AFTER_BETA)
    options = {"num_hidden": outputs, "no_bias": bool(norm)}
    x = mx.sym.FullyConnected(layer.input, weight, bias, name=layer.name, **options)
    x = mx.sym.reshape(x, (0, 0, 1, 1), name=f"{layer.name}_map")
    return layer.activated(_normalized(layer, x, norm), "logistic")


def _batchnorm(layer: DarknetLayer) -> Symbol:
    """Build a [batchnorm] section. Only AlexeyAB's fork stores its beta."""
    return _normalized(layer, layer.input, _norm_parameters(layer, layer.shape[1], "beta", *_AFTER_BETA))


def _norm_parameters(layer: DarknetLayer, size: int, *parts: str) -> dict[str, Symbol]:
    return {part: layer.weight(f"bn_{part}", (size,)) for part in parts}


def _normalized(layer: DarknetLayer, x: Symbol, parameters: dict[str, Symbol]) -> Symbol:
    if not parameters:
        return x
    return mx.sym.BatchNorm(x, name=f"{layer.name}_bn", eps=BATCH_NORM_EPSILON, fix_gamma=False, **parameters)


def untranspose(arrays: Arrays, name: str) -> None:
    """Rearrange a weight that is stored with its outputs last."""
    shape = arrays[name].shape
    arrays[name] = arrays[name].reshape(-1, shape[0]).T.reshape(shape).copy()


def _pool(layer: DarknetLayer) -> Symbol:
    """Build a max or average pool. ``padding`` is the total of both sides, and padded pixels never count."""
    section, sizes, x = layer.section, layer.shape[2:], layer.input
    size = section.integer("size", section.integer("stride", 1), least=1)
    grid = darknet_grid(sizes, size, layer.strides(), section.integer("padding", size - 1, least=0))
    outputs = grid.outputs()
    after = grid.overhang(outputs)
    if max(*grid.before, *after) >= size or min(outputs) < 1 or size > 4096:
        raise ZooError(f"a kernel of {size} lies outside its {sizes} feature map. Correct size and padding.")
    kind = "max" if section.kind == "maxpool" else "avg"
    if grid.fits_mxnet(outputs):
        return grid.pool(x, name=layer.name, pool_type=kind, count_include_pad=False)
    if kind == "max":
        return grid.pad_and_pool(x, after, kind, name=layer.name)
    mean, fraction = (grid.pad_and_pool(one, after, kind) for one in (x, mx.sym.ones_like(x)))
    return mx.sym.elemwise_div(mean, fraction, name=layer.name)


def darknet_grid(sizes: Shape, size: int, strides: Shape, padding: int) -> KernelGrid:
    """Place a pool's kernel as Darknet does, which puts the odd pixel of the padding after the input."""
    return KernelGrid(sizes, (size, size), strides, (padding // 2,) * 2, (padding - padding // 2,) * 2)


def _shortcut(layer: DarknetLayer) -> Symbol:
    """Add feature maps, which may differ in shape, where they overlap."""
    if len(layer.inputs) < 2:
        raise ZooError("it needs from=. Add it.")
    alpha, beta = layer.section.real("alpha", 1), layer.section.real("beta", 1)
    x = layer.inputs[0]
    for number, (other, shape) in enumerate(zip(layer.inputs[1:], layer.shapes[1:], strict=True), 1):
        if alpha != 1:  # Applies only where something is added.
            x = x * (1 + (alpha - 1) * _placed(mx.sym.ones_like(other), shape, layer.shape))
        added = _placed(other if beta == 1 else other * beta, shape, layer.shape)
        x = mx.sym.elemwise_add(x, added, name=layer.name + (f"_{number}" if number > 1 else ""))
    return layer.activated(x)


def _placed(x: Symbol, shape: Shape, target: Shape) -> Symbol:
    """Put ``x`` on the target's grid: sampled if it is larger, spread out if smaller, and zero elsewhere."""
    if shape == target:
        return x
    step, spread = max(1, shape[3] // target[3]), max(1, target[3] // shape[3])
    if (step, spread) != (max(1, shape[2] // target[2]), max(1, target[2] // shape[2])):
        raise ZooError(
            f"it cannot add {shape[1:]} to {target[1:]}: height and width differ in ratio. Check from=."
        )
    channels, height, width = map(min, shape[1:], target[1:])
    ends = (None, channels, height * step, width * step)
    x = mx.sym.slice(x, begin=(None,) * 4, end=ends, step=(1, 1, step, step))
    if spread > 1:
        x = pad_sides(mx.sym.reshape(x, (-1, height * width, 1, 1)), (0, 0), (spread - 1, spread - 1))
        x = mx.sym.transpose(mx.sym.reshape(x, (-1, width, spread, spread)), (0, 2, 1, 3))
        height, width = height * spread, width * spread
        x = mx.sym.reshape(x, (-1, channels, height, width))
    x = pad_sides(x, (0, 0), (target[2] - height, target[3] - width))
    if channels < target[1]:  # MXNet pads only the last two axes.
        x = pad_sides(mx.sym.reshape(x, (0, 1, channels, -1)), (0, 0), (target[1] - channels, 0))
        x = mx.sym.reshape(x, (0, *target[1:]))
    return x


def _route(layer: DarknetLayer) -> Symbol:
    groups = layer.section.integer("groups", 1, least=1)
    chosen = layer.section.integer("group_id", 0, least=0)
    if chosen >= groups or any(shape[1] % groups or shape[2:] != layer.shape[2:] for shape in layer.shapes):
        shapes = [shape[1:] for shape in layer.shapes]
        raise ZooError(f"it cannot join block {chosen} of {groups} from each of {shapes}. Check its layers.")
    parts = []
    for x, (_, channels, *_) in zip(layer.inputs, layer.shapes, strict=True):
        block = channels // groups
        parts.append(slice_range(x, 1, range(chosen * block, (chosen + 1) * block), channels))
    return mx.sym.concat(*parts, name=layer.name) if len(parts) > 1 else parts[0]


def _product(layer: DarknetLayer) -> Symbol:
    """Build ``scale_channels`` or ``sam``, in which the previous layer gates the one in ``from``."""
    _, channels, height, width = layer.shapes[-1]
    gate = (1, height, width) if layer.section.integer("scale_wh", 0) else (channels, 1, 1)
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
        raise ZooError(f"it crops {sizes} from a feature map of {layer.shape[2:]}. Use a larger input.")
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
    "shortcut": _shortcut,
    "softmax": _softmax,
}
