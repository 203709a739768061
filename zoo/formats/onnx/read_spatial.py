"""ONNX's convolutions and pools. MXNet pads both sides alike, so any other padding is a layer of its own."""

import math
from typing import Any

import numpy as np

from zoo.formats.onnx.call import OnnxCall
from zoo.graph import Shape
from zoo.graph.node import UnsupportedError
from zoo.graph.spatial import KernelGrid, global_pool, pad_sides
from zoo.runtime import Symbol, mx


def _grid_and_dilations(call: OnnxCall, kernel: Shape) -> tuple[KernelGrid, Shape]:
    sizes, rank = call.shape[2:], len(kernel)
    if not 1 <= rank <= 3 or rank != len(sizes):
        raise UnsupportedError(f"with a kernel of {kernel} on {len(call.shape)} axes")
    strides, dilations = call.attribute("strides", [1] * rank), call.attribute("dilations", [1] * rank)
    pads, automatic = call.attribute("pads", [0] * 2 * rank), call.attribute("auto_pad", "NOTSET")
    if automatic.startswith("SAME"):
        axes = zip(sizes, kernel, strides, dilations, strict=True)
        totals = [max(0, (-(-size // s) - 1) * s + (k - 1) * d + 1 - size) for size, k, s, d in axes]
        smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = smaller + larger if automatic == "SAME_UPPER" else larger + smaller
    if min(*strides, *dilations, *kernel) < 1 or min(pads) < 0:
        raise UnsupportedError("with a negative pad, or a size of 0")
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
        raise ValueError("its strides, dilations or pads do not match its kernel")
    return KernelGrid(sizes, kernel, tuple(strides), tuple(pads[:rank]), tuple(pads[rank:])), tuple(dilations)


def _convolution_options(call: OnnxCall) -> tuple[KernelGrid, dict[str, Any]]:
    kernel = call.known(1).shape[2:]
    call.require("kernel_shape", list(kernel))
    grid, dilations = _grid_and_dilations(call, kernel)
    options = {
        "kernel": kernel,
        "stride": grid.stride,
        "dilate": dilations,
        "weight": call.weight(1, "weight"),
    }
    if call.given(2):
        options["bias"] = call.weight(2, "bias")
    return grid, options | {"no_bias": not call.given(2), "num_group": call.attribute("group", 1)}


def convolution(call: OnnxCall) -> Symbol:
    grid, options = _convolution_options(call)
    x, pad = call.images, grid.before
    if grid.before != grid.after:
        x, pad = pad_sides(x, grid.before, grid.after), (0,) * len(pad)
    return mx.sym.Convolution(x, num_filter=call.known(1).shape[0], pad=pad, **options)


def deconvolution(call: OnnxCall) -> Symbol:
    call.require("auto_pad", "NOTSET", "VALID")
    grid, options = _convolution_options(call)
    extra = tuple(call.attribute("output_padding", [0] * len(grid.kernel)))
    if len(grid.kernel) != 2 or grid.before != grid.after or np.greater_equal(extra, grid.stride).any():
        raise UnsupportedError("that is not 2-D, has unequal pads, or an output_padding of a stride or more")
    filters = call.known(1).shape[1] * options["num_group"]
    return mx.sym.Deconvolution(call.images, num_filter=filters, pad=grid.before, adj=extra, **options)


def pool(call: OnnxCall) -> Symbol:
    pool_type, counts_padding = _pool_type(call), bool(call.attribute("count_include_pad", 0))
    grid, dilations = _grid_and_dilations(call, tuple(call.attribute("kernel_shape", [])))
    call.attribute("storage_order")  # Of the indices, which are refused if anything reads them
    if max(dilations) > 1 or grid.has_pad_as_large_as_kernel():
        raise UnsupportedError("with dilations, or a pad as large as its kernel")
    outputs = grid.without_empty(grid.outputs(rounds_up=bool(call.attribute("ceil_mode", 0))))
    overhang = grid.overhang(outputs)
    is_within_pads = np.less_equal(overhang, grid.after).all()
    if grid.fits_mxnet(outputs) and (is_within_pads or not counts_padding):
        return grid.pool(call.images, pool_type=pool_type, count_include_pad=counts_padding)
    if grid.fits_mxnet(outputs, rounds_up=True) and not (counts_padding and any(grid.before + grid.after)):
        return grid.pool(call.images, rounds_up=True, pool_type=pool_type, count_include_pad=False)
    pooled = grid.pad_and_pool(call.images, overhang, pool_type)
    if pool_type == "max" or (counts_padding and is_within_pads):
        return pooled
    # That average has divided by the whole kernel. Correct it by the fraction that counts.
    counts = grid.covered(outputs, grid.before, grid.after) if counts_padding else grid.covered(outputs)
    fractions = math.prod(np.ix_(*map(np.divide, counts, grid.kernel)))
    return mx.sym.broadcast_div(pooled, call.constant("shares", np.asarray(fractions)[None, None]))


def global_pooling(call: OnnxCall) -> Symbol:
    return global_pool(call.images, _pool_type(call), spatial_rank=len(call.shape) - 2)


def _pool_type(call: OnnxCall) -> str:
    return "max" if "Max" in call.op else "avg"
