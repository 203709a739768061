"""ONNX's convolutions and pools. MXNet pads both sides alike, so any other padding is a layer of its own."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from zoo.formats.onnx.call import OnnxCall
from zoo.graph.node import UnsupportedError
from zoo.runtime import Symbol, mx


class _Axis(NamedTuple):
    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    def count(self, rounds_up: bool) -> int:
        room = self.size + self.before + self.after - self.kernel
        count = (-(-room // self.stride) if rounds_up else room // self.stride) + 1
        return count - (rounds_up and (count - 1) * self.stride >= self.size + self.before)

    def reach(self, count: int) -> int:
        """Say how far beyond the map the last window goes."""
        return max(0, (count - 1) * self.stride + self.kernel - self.size - self.before)


def _axes(call: OnnxCall, kernel: Sequence[int]) -> list[_Axis]:
    sizes, rank = call.shape[2:], len(kernel)
    if not 1 <= rank <= 3 or rank != len(sizes):
        raise UnsupportedError(f"with a kernel of {tuple(kernel)} on {len(call.shape)} axes")
    strides, dilations = call.attribute("strides", [1] * rank), call.attribute("dilations", [1] * rank)
    pads, automatic = call.attribute("pads", [0] * 2 * rank), call.attribute("auto_pad", "NOTSET")
    if automatic.startswith("SAME"):
        windows = zip(sizes, kernel, strides, dilations, strict=True)
        totals = [max(0, (-(-size // s) - 1) * s + (k - 1) * d + 1 - size) for size, k, s, d in windows]
        smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = smaller + larger if automatic == "SAME_UPPER" else larger + smaller
    if min(*strides, *dilations, *kernel) < 1 or min(pads) < 0:
        raise UnsupportedError("with a negative pad, or a size of 0")
    return [
        _Axis(*one) for one in zip(sizes, kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)
    ]


def _column(axes: list[_Axis], name: str) -> tuple[int, ...]:
    return tuple(getattr(axis, name) for axis in axes)


def _padded(x: Symbol, before: Sequence[int], after: Sequence[int], mode: str = "constant") -> Symbol:
    if not any((*before, *after)):
        return x
    if len(before) == 1:
        return mx.sym.squeeze(_padded(mx.sym.expand_dims(x, 2), (0, *before), (0, *after), mode), axis=2)
    widths = (0, 0, 0, 0, *(width for pair in zip(before, after, strict=True) for width in pair))
    return mx.sym.pad(x, mode=mode, pad_width=widths)


def _convolution_options(call: OnnxCall) -> tuple[list[_Axis], dict[str, Any]]:
    kernel = call.known(1).shape[2:]
    call.require("kernel_shape", list(kernel))
    axes = _axes(call, kernel)
    options = {"kernel": kernel, "stride": _column(axes, "stride"), "dilate": _column(axes, "dilation")}
    arrays = {"weight": call.weight(1, "weight"), "bias": call.weight(2, "bias") if call.given(2) else None}
    return axes, options | arrays | {"no_bias": not call.given(2), "num_group": call.attribute("group", 1)}


def convolution(call: OnnxCall) -> Symbol:
    axes, options = _convolution_options(call)
    before, after = _column(axes, "before"), _column(axes, "after")
    x, pad = (
        (call.images, before) if before == after else (_padded(call.images, before, after), (0,) * len(axes))
    )
    return mx.sym.Convolution(x, num_filter=call.known(1).shape[0], pad=pad, **options)


def deconvolution(call: OnnxCall) -> Symbol:
    call.require("auto_pad", "NOTSET", "VALID")
    axes, options = _convolution_options(call)
    extra = tuple(call.attribute("output_padding", [0] * len(axes)))
    before, after = _column(axes, "before"), _column(axes, "after")
    if (
        len(axes) != 2
        or before != after
        or any(more >= axis.stride for more, axis in zip(extra, axes, strict=True))
    ):
        raise UnsupportedError(
            "that is not 2-D, has unequal pads, or an output_padding of its stride or more"
        )
    filters = call.known(1).shape[1] * options["num_group"]
    return mx.sym.Deconvolution(call.images, num_filter=filters, pad=before, adj=extra, **options)


def pool(call: OnnxCall) -> Symbol:
    is_max, rounds_up = call.op == "MaxPool", bool(call.attribute("ceil_mode", 0))
    counts_padding, axes = (
        bool(call.attribute("count_include_pad", 0)),
        _axes(call, call.attribute("kernel_shape", [])),
    )
    call.attribute("storage_order")  # Of the indices, which are refused if anything reads them
    if any(axis.dilation > 1 or max(axis.before, axis.after) >= axis.kernel for axis in axes):
        raise UnsupportedError("with dilations, or a pad as large as its kernel")
    counts, before = [axis.count(rounds_up) for axis in axes], _column(axes, "before")
    reaches = [axis.reach(count) for axis, count in zip(axes, counts, strict=True)]
    window = {
        "pool_type": "max" if is_max else "avg",
        "kernel": _column(axes, "kernel"),
        "stride": _column(axes, "stride"),
    }
    within_pads = all(reach <= axis.after for axis, reach in zip(axes, reaches, strict=True))
    if _counts_in_mxnet(axes, rounds_up=False) == counts and (within_pads or not counts_padding):
        return mx.sym.Pooling(call.images, pad=before, count_include_pad=counts_padding, **window)
    if _counts_in_mxnet(axes, rounds_up=True) == counts and not (
        counts_padding and any(before + _column(axes, "after"))
    ):
        return mx.sym.Pooling(
            call.images, pad=before, pooling_convention="full", count_include_pad=False, **window
        )
    # Repeating the edge changes no maximum.
    pooled = mx.sym.Pooling(_padded(call.images, before, reaches, "edge" if is_max else "constant"), **window)
    if is_max or (counts_padding and within_pads):
        return pooled
    shares = math.prod(
        np.ix_(*(_shares(axis, count, counts_padding) for axis, count in zip(axes, counts, strict=True)))
    )
    return mx.sym.broadcast_div(pooled, call.constant("shares", np.asarray(shares)[None, None]))


def _counts_in_mxnet(axes: list[_Axis], rounds_up: bool) -> list[int] | None:
    rooms = [(axis.size + 2 * axis.before - axis.kernel) / axis.stride for axis in axes]
    return None if min(rooms) < 0 else [(math.ceil if rounds_up else math.floor)(room) + 1 for room in rooms]


def _shares(axis: _Axis, count: int, counts_padding: bool) -> Any:
    """Say how much of each window counts in its average."""
    starts = np.arange(count) * axis.stride - axis.before
    low, high = (-axis.before, axis.size + axis.after) if counts_padding else (0, axis.size)
    return (np.minimum(starts + axis.kernel, high) - np.maximum(starts, low)) / axis.kernel


def global_pool(call: OnnxCall) -> Symbol:
    kind, kernel = "max" if call.op == "GlobalMaxPool" else "avg", (1,) * (len(call.shape) - 2)
    return mx.sym.Pooling(call.images, pool_type=kind, global_pool=True, kernel=kernel)
