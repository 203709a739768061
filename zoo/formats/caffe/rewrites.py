"""Builds what stock Caffe lacks from its layers, and finds the layers that an import took apart."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from zoo.formats.caffe.pooling import pooled_size
from zoo.formats.plain import moves
from zoo.formats.plain.layers import (
    Affine,
    Clip,
    Combine,
    Convolution,
    Function,
    Move,
    PlainLayer,
    Pool,
    Power,
    ResponseNorm,
    affine,
    rewritten,
    tidied,
)
from zoo.formats.plain.pools import covered, starts_of


def in_caffes_terms(layers: Sequence[PlainLayer]) -> list[PlainLayer]:
    for rule in (_with_line_inside, _as_response_norm, _composed):
        layers = rewritten(layers, rule)
    return tidied(layers)


def caffe_counts(pool: Pool) -> list[int]:
    """Count Caffe's windows on each axis. It rounds up."""
    window = pool.window
    axes = zip(pool.source.shape[1:], window.kernel, window.stride, window.pad, strict=True)
    return [pooled_size(*axis, round_up=True, clip=any(window.pad)) for axis in axes]


def _with_line_inside(layer: PlainLayer, is_sole_reader: bool) -> PlainLayer:
    """Give a power the scale and shift before it."""
    if (
        isinstance(layer, Power)
        and is_sole_reader
        and isinstance(line := layer.source, Affine)
        and line.is_uniform
    ):
        return replace(layer, inputs=line.inputs, scale=line.scale.item(), shift=line.shift.item())
    return layer


def _as_response_norm(layer: PlainLayer, _is_sole_reader: bool) -> PlainLayer:
    """Find ``x * (1 + alpha * local mean of x squared) ** -beta``, which is LRN within a channel."""
    match layer:
        case Combine(
            kind="mul", inputs=[x, Power(shift=1, inputs=[Pool(inputs=[Power() as square]) as pool]) as power]
        ):
            size = pool.window.kernel[0]
            is_square = (square.source, square.exponent, square.scale, square.shift) == (x, 2, 1, 0)
            is_mean = pool.divisors is not None and (np.concatenate(pool.divisors) == size).all()
            is_centred = (pool.window.stride, pool.window.pad) == ((1, 1), ((size - 1) / 2,) * 2)
            if is_square and is_mean and is_centred:
                return ResponseNorm(layer.name, [x], x.shape, size, power.scale, -power.exponent, 1, True)
    return layer


def _composed(layer: PlainLayer, _is_sole_reader: bool) -> PlainLayer:
    if isinstance(layer, Clip):
        return _clip(layer)
    return _pool(layer) if isinstance(layer, Pool) else layer


def _clip(clip: Clip) -> PlainLayer:
    """Take away what lies above the upper bound, which leaves small values their precision."""

    def above(x: PlainLayer, bound: float, name: str) -> PlainLayer:
        return Function(name, [affine(f"{name}_shift", x, shift=-bound)], x.shape, "relu")

    x = clip.source
    if clip.low > -math.inf:
        x = affine(f"{clip.name}_low_back", above(x, clip.low, f"{clip.name}_low"), shift=clip.low)
    if clip.high < math.inf:
        x = Combine(clip.name, [x, above(x, clip.high, f"{clip.name}_high")], x.shape, "sub")
    return x


def _pool(pool: Pool) -> PlainLayer:
    """Pad enough for all wanted windows, crop off the others, and correct what an average divides by."""
    window, (channels, *sizes) = pool.window, pool.source.shape
    if window.kernel == (1, 1):
        ones = np.ones((channels, 1, 1, 1), np.float32)
        whole = tuple((size - 1) // stride + 1 for size, stride in zip(sizes, window.stride, strict=True))
        if whole == pool.shape[1:]:
            return Convolution(
                pool.name, pool.inputs, pool.shape, ones, None, window, channels, is_fixed=True
            )
    skipped = [int(have < wanted) for have, wanted in zip(caffe_counts(pool), pool.shape[1:], strict=True)]
    pad = tuple(p + extra * s for p, extra, s in zip(window.pad, skipped, window.stride, strict=True))
    wider = replace(pool, window=replace(window, pad=pad))
    rows, columns = caffe_counts(wider)
    if rows < skipped[0] + pool.shape[1] or columns < skipped[1] + pool.shape[2]:
        return pool  # The writer refuses it.
    wider.shape = channels, rows, columns
    x: PlainLayer = wider
    top, left = skipped
    if pool.divisors is not None:  # Before the crop, into which OpenCV would fail to fuse it
        in_caffe = [covered(starts_of(pool, n), window.kernel[n], -pad[n], sizes[n] + pad[n]) for n in (0, 1)]
        factors = np.ones((1, rows, columns))
        factors[0, top : top + pool.shape[1], left : left + pool.shape[2]] = np.outer(*in_caffe) / np.outer(
            *pool.divisors
        )
        x = x if (factors == 1).all() else affine(f"{pool.name}_edges", x, factors)
    if wider.shape == pool.shape:
        return x
    return Move(f"{pool.name}_crop", [x], pool.shape, moves.cropped(wider.shape, top, left, pool.shape))
