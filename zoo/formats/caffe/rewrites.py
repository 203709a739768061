"""Builds what stock Caffe lacks from its layers, and finds the layers that an import took apart."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from zoo.formats.caffe.layers import caffe_outputs
from zoo.formats.plain import layers as plain
from zoo.formats.plain import moves
from zoo.formats.plain.layers import Affine, Combine, PlainLayer, Pool, Power, affine, rewritten


def in_caffes_terms(layers: Sequence[PlainLayer]) -> list[PlainLayer]:
    for rule in (_with_affine_inside, _as_response_norm, _composed):
        layers = rewritten(layers, rule)
    return plain.merge_affines(layers)


def _with_affine_inside(layer: PlainLayer, is_sole_reader: bool) -> PlainLayer:
    """Fold a scale and shift into the power after it."""
    match layer:
        case Power(inputs=[Affine(is_uniform=True) as before]) if is_sole_reader:
            return replace(layer, inputs=before.inputs, scale=before.scale.item(), shift=before.shift.item())
    return layer


def _as_response_norm(layer: PlainLayer, _is_sole_reader: bool) -> PlainLayer:
    """Find ``x * (1 + alpha * local mean of x squared) ** -beta``, which is LRN within a channel."""
    match layer:
        case Combine(
            kind="mul", inputs=[x, Power(shift=1, inputs=[Pool(inputs=[Power() as square]) as pool]) as power]
        ):
            size = pool.kernel.size[0]
            is_square = (square.source, square.exponent, square.scale, square.shift) == (x, 2, 1, 0)
            is_mean = pool.divisors is not None and (np.concatenate(pool.divisors) == size).all()
            is_centred = (pool.kernel.stride, pool.kernel.pad) == ((1, 1), ((size - 1) / 2,) * 2)
            if is_square and is_mean and is_centred:
                return plain.ResponseNorm(
                    layer.name, [x], x.shape, size, power.scale, -power.exponent, 1, True
                )
    return layer


def _composed(layer: PlainLayer, _is_sole_reader: bool) -> PlainLayer:
    if isinstance(layer, plain.Clip):
        return _clip(layer)
    if isinstance(layer, Pool):
        return _pool(layer)
    return layer


def _clip(clip: plain.Clip) -> PlainLayer:
    """Build a clip from ReLUs. Subtracting the excess over the upper bound keeps small values precise."""

    def above(x: PlainLayer, bound: float, name: str) -> PlainLayer:
        return plain.Function(name, [affine(f"{name}_shift", x, shift=-bound)], x.shape, "relu")

    x = clip.source
    if clip.low > -math.inf:
        x = affine(f"{clip.name}_low_back", above(x, clip.low, f"{clip.name}_low"), shift=clip.low)
    if clip.high < math.inf:
        x = Combine(clip.name, [x, above(x, clip.high, f"{clip.name}_high")], x.shape, "sub")
    return x


def _pool(pool: Pool) -> PlainLayer:
    """Pad enough for all wanted outputs, crop off the others, and correct what an average divides by."""
    kernel, (channels, height, width) = pool.kernel, pool.shape
    unpadded = replace(kernel, pad=(0, 0)).on(pool.source.shape[1:])
    if kernel.size == (1, 1) and unpadded.outputs() == (height, width):
        ones = np.ones((channels, 1, 1, 1), np.float32)
        return plain.Convolution(
            pool.name, pool.inputs, pool.shape, ones, None, kernel, channels, is_fixed=True
        )
    top, left = np.less(caffe_outputs(pool.grid), (height, width)).astype(int).tolist()
    pad = kernel.pad[0] + top * kernel.stride[0], kernel.pad[1] + left * kernel.stride[1]
    wider = replace(pool, kernel=replace(kernel, pad=pad))
    rows, columns = caffe_outputs(wider.grid)
    if rows < top + height or columns < left + width:
        return pool  # The writer refuses it.
    wider.shape = channels, rows, columns
    x: PlainLayer = wider
    if pool.divisors is not None:  # Before the crop, into which OpenCV would fail to fuse it
        in_caffe = pool.grid.covered((height, width), pad, pad)
        factors = np.ones((1, rows, columns))
        factors[0, top : top + height, left : left + width] = np.outer(*in_caffe) / np.outer(*pool.divisors)
        if (factors != 1).any():
            x = affine(f"{pool.name}_edges", x, factors)
    if wider.shape == pool.shape:
        return x
    return plain.Move(f"{pool.name}_crop", [x], pool.shape, moves.cropped(wider.shape, top, left, pool.shape))
