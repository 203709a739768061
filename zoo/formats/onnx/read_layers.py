"""The table of ONNX operators, with the dense layers, the normalisations and resizing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from zoo.formats import limits
from zoo.formats.onnx import read_spatial
from zoo.formats.onnx.call import OnnxCall
from zoo.formats.onnx.read_arithmetic import ARITHMETIC
from zoo.formats.onnx.read_shapes import SHAPES
from zoo.formats.onnx.values import Known
from zoo.graph.node import UnsupportedError
from zoo.runtime import Symbol, mx


def _gemm(call: OnnxCall) -> Symbol:
    call.require("transA", 0)
    matrix, factor = call.known(1).fixed() * call.attribute("alpha", 1), call.attribute("beta", 1)
    if not call.attribute("transB", 0):
        matrix = matrix.T
    options = {"weight": call.weight(1, "weight", matrix), "num_hidden": len(matrix)}
    if len(call.shape) != 2:
        options["flatten"] = False
    if not call.given(2):
        return mx.sym.FullyConnected(call.images, no_bias=True, **options)
    bias = call.known(2).for_one_image() * factor
    if max(bias.shape[:-1], default=1) > 1:
        raise UnsupportedError("with another bias for each row")
    options["bias"] = call.weight(2, "bias", np.resize(bias, len(matrix)))
    return mx.sym.FullyConnected(call.images, **options)


def _matmul(call: OnnxCall) -> Symbol:
    call.axis(-1)
    second = call.given(1)
    if isinstance(second, Known) and len(second.shape) == 2 <= len(call.shape):
        weight = call.weight(1, "weight", second.fixed().T, learns=bool(second.stored))
        return mx.sym.FullyConnected(call.x, weight, num_hidden=second.shape[1], no_bias=True, flatten=False)
    if isinstance(second, Known) or len(call.shape) < 3 or call.shape[:-2] != call.tensor(1).shape[:-2]:
        raise UnsupportedError("other than by a constant matrix, or of two equally deep stacks of matrices")
    return mx.sym.batch_dot(call.x, call.symbol(call.tensor(1)))


def _batch_norm(call: OnnxCall) -> Symbol:
    call.require("training_mode", 0), call.require("spatial", 1)
    parameters = {
        part: call.weight(slot, part, learns=slot > 2 or bool(call.known(slot).stored))
        for slot, part in enumerate(("gamma", "beta", "moving_mean", "moving_var"), 1)
    }
    numbers = {"eps": call.attribute("epsilon", 1e-5), "momentum": call.attribute("momentum", 0.9)}
    return mx.sym.BatchNorm(call.images, fix_gamma=False, **parameters, **numbers)


def _normalization(call: OnnxCall, layer: Any, x: Symbol, size: int) -> Symbol:
    """Build a layer with gamma and beta. Those that an exporter made up, as for GroupNorm, do not train."""
    parameters = []
    for slot, part in ((1, "gamma"), (2, "beta")):
        if call.given(slot):
            known = call.known(slot)
            parameters.append(call.weight(slot, part, np.resize(known.fixed(), size), bool(known.stored)))
        else:
            parameters.append(call.constant(part, np.zeros(size)))
    return layer(x, *parameters, eps=call.attribute("epsilon", 1e-5))


def _instance_norm(call: OnnxCall) -> Symbol:
    return _normalization(call, mx.sym.InstanceNorm, call.images, call.shape[1])


def _layer_norm(call: OnnxCall) -> Symbol:
    call.attribute("stash_type")
    is_last_axis = call.axis(call.attribute("axis", -1)) == len(call.shape) - 1
    leading_sizes = [size for slot in (1, 2) if call.given(slot) for size in call.known(slot).shape[:-1]]
    if not is_last_axis or max(leading_sizes, default=1) > 1:
        raise UnsupportedError("over more than the last axis")
    return _normalization(call, mx.sym.LayerNorm, call.x, call.shape[-1])


def _lrn(call: OnnxCall) -> Symbol:
    size = call.attribute("size")
    if size % 2 == 0 or len(call.shape) != 4:
        raise UnsupportedError("of an even size, or not on images")
    numbers = {"alpha": call.attribute("alpha", 1e-4), "beta": call.attribute("beta", 0.75)}
    return mx.sym.LRN(call.images, nsize=size, knorm=call.attribute("bias", 1.0), **numbers)


def _dropout(call: OnnxCall) -> Symbol:
    call.attribute("seed")
    if call.setting("training_mode", 2, False):
        raise UnsupportedError("in training mode")
    return mx.sym.Dropout(call.x, p=round(call.setting("ratio", 1, 0.5), 7))


def _resize(call: OnnxCall) -> Symbol:
    is_old = call.op == "Upsample" or call.opset < 11
    mode, scales = call.require("mode", "nearest", "linear"), _scales(call, is_old)
    placing = call.attribute("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    rounding = call.attribute("nearest_mode", "floor" if is_old else "round_prefer_floor")
    call.require("antialias", 0), call.require("keep_aspect_ratio_policy", "stretch")
    for unused in ("cubic_coeff_a", "exclude_outside", "extrapolation_value"):
        call.attribute(unused)
    is_centred = placing in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
    height, width = sizes = scales * call.shape[2:]
    is_whole = min(sizes) > 1 and np.allclose(sizes, sizes.round(), rtol=1e-7)
    if mode == "nearest" and (scales == scales.round()).all():
        if (placing, rounding) == ("asymmetric", "floor") or (is_centred and rounding.startswith("round")):
            return _repeated(call.images, int(scales[0]), int(scales[1]))
    elif mode == "linear" and (is_centred or placing == "align_corners") and is_whole:
        options = {"height": round(height), "width": round(width), "align_corners": not is_centred}
        return mx.sym.contrib.BilinearResize2D(call.images, **options)
    raise UnsupportedError(f"that is {mode}, {placing}, and by {scales[0]:g} x {scales[1]:g}")


def _repeated(x: Symbol, down: int, across: int) -> Symbol:
    if down == across:
        return mx.sym.UpSampling(x, scale=down, sample_type="nearest")
    limits.check_layer_count(down + across, "A Resize")
    x = mx.sym.concat(*[mx.sym.expand_dims(x, 4)] * across, dim=4).reshape((0, 0, 0, 1, -1))
    return mx.sym.concat(*[x] * down, dim=3).reshape((0, 0, -3, 0))


def _scales(call: OnnxCall, is_old: bool) -> Any:
    """Return the factors of height and width."""
    axes, shapes = call.attribute("axes", range(len(call.shape))), np.array(call.tensor().shapes)
    scales = np.ones(shapes.shape)
    if call.given(3) and call.known(3).shape != (0,):
        scales[:, axes] = np.array(call.known(3).arrays) / shapes[:, axes]
    else:
        scales[:, axes] = call.setting("scales", 1 if is_old else 2)
    if len(call.shape) != 4 or (scales[0, :2] != 1).any() or (not call.fixed_batch and scales[1, 0] != 1):
        raise UnsupportedError("of other axes than the height and width")
    return scales[0, 2:]


def _grid_sample(call: OnnxCall) -> Symbol:
    call.require("mode", "linear", "bilinear"), call.require("padding_mode", "zeros")
    sizes = np.array(call.shape[:1:-1])
    if len(call.shape) != 4 or min(sizes) < 2:
        raise UnsupportedError("other than on images")
    grid = mx.sym.transpose(call.symbol(call.tensor(1)), (0, 3, 1, 2))
    if not call.attribute("align_corners", 0):
        grid = mx.sym.broadcast_mul(grid, call.constant("stretch", (sizes / (sizes - 1)).reshape(1, 2, 1, 1)))
    return mx.sym.BilinearSampler(call.images, grid)


READERS: dict[str, Callable[[OnnxCall], Any]] = {
    **ARITHMETIC,
    **SHAPES,
    **dict.fromkeys(("AveragePool", "MaxPool"), read_spatial.pool),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), read_spatial.global_pooling),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "BatchNormalization": _batch_norm,
    "Conv": read_spatial.convolution,
    "ConvTranspose": read_spatial.deconvolution,
    "Dropout": _dropout,
    "Gemm": _gemm,
    "GridSample": _grid_sample,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LRN": _lrn,
    "MatMul": _matmul,
}
