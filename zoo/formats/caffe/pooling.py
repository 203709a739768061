"""Caffe's pooling, exactly. It rounds up, and differs from MXNet's at the edges."""

import math
from typing import Any

from zoo.errors import ZooError
from zoo.formats.caffe.layer import CaffeLayer, pair
from zoo.formats.protobuf_schema import enum_name
from zoo.graph import shape_of
from zoo.runtime import Symbol, mx


def pooling(layer: CaffeLayer) -> Symbol:
    settings, x, sizes = layer.message.pooling_param, layer.input, layer.map_shape[1:]
    kind = {"MAX": "max", "AVE": "avg"}.get(enum_name(settings, "pool"))
    if not kind:
        raise ZooError("stochastic pooling is not supported. Register a converter of your own.")
    if settings.global_pooling:
        return mx.sym.Pooling(x, name=layer.name, pool_type=kind, global_pool=True, kernel=(1, 1))
    kernel = pair(settings, "kernel_size", default=0, least=1)
    stride, pad = pair(settings, "stride", default=1, least=1), pair(settings, "pad", default=0, least=0)
    axes = list(zip(sizes, kernel, stride, pad, strict=True))
    round_up = settings.ceil_mode and enum_name(settings, "round_mode") == "CEIL"
    wanted = tuple(_checked_size(*axis, round_up, clip=any(pad)) for axis in axes)
    # MXNet refuses a window larger than the padded map, where Caffe pools what there is.
    fitted = tuple(min(k, size + 2 * p) for size, k, _, p in axes)
    window = {"name": layer.name, "pool_type": kind, "kernel": fitted, "stride": stride}
    if wanted == tuple(max(0, size + 2 * p - k) // s + 1 for size, k, s, p in axes):
        return mx.sym.Pooling(x, pad=pad, **window)
    if kind == "max":
        pooled = mx.sym.Pooling(x, pad=pad, pooling_convention="full", **window)
    else:
        pooled = _overhanging_average(x, pad, window)
    if shape_of(pooled)[2:] == wanted:
        return pooled
    # Rounding up, MXNet keeps a last window that starts in the padding. Caffe drops it.
    return mx.sym.slice(pooled, name=f"{layer.name}_clip", begin=(None,) * 4, end=(None, None, *wanted))


def _overhanging_average(x: Symbol, pad: tuple[int, int], window: dict[str, Any]) -> Symbol:
    """Average with a divisor that counts the padding, but not what hangs over it.

    MXNet's default does that going forward, but oneDNN's gradient then divides by the whole window. Padding
    first and counting only real pixels is right in both directions.
    """
    if any(pad):
        widths = (0, 0, 0, 0, pad[0], pad[0], pad[1], pad[1])
        x = mx.sym.pad(x, name=f"{window['name']}_pad", mode="constant", pad_width=widths)
    return mx.sym.Pooling(x, pooling_convention="full", count_include_pad=False, **window)


def pooled_size(size: int, kernel: int, stride: int, pad: int, round_up: bool, clip: bool) -> int:
    """Count the windows along an axis. With ``clip``, a last one that starts in the padding is dropped."""
    count = (math.ceil if round_up else math.floor)((size + 2 * pad - kernel) / stride) + 1
    return count - 1 if clip and (count - 1) * stride >= size + pad else count


def _checked_size(size: int, kernel: int, stride: int, pad: int, round_up: bool, clip: bool) -> int:
    if pad >= kernel:
        raise ZooError(f"its pad of {pad} is not below its kernel of {kernel}. Correct them.")
    count = pooled_size(size, kernel, stride, pad, round_up, clip)
    if count < 1 or (count - 1) * stride >= size + pad:
        raise ZooError(f"a window of {kernel} lies outside its map of size {size}. Use another input size.")
    return count
