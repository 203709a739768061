"""Says what a ``Move`` amounts to, however its graph has spelled it in reshapes, slices and pads."""

import math

import numpy as np

from zoo.formats.plain.layers import Array, Convolution, MapShape, Move
from zoo.graph.geometry import Kernel
from zoo.graph.node import UnsupportedError


def in_order(shape: tuple[int, ...]) -> Array:
    """Return the index of a feature map that is left as it is."""
    return np.arange(1, math.prod(shape) + 1).reshape(shape)


def only_reshapes(move: Move) -> bool:
    return np.array_equal(move.index.ravel(), in_order(move.source.shape).ravel())


def channels_of(move: Move) -> Array | None:
    """Return the input's channel for each of its own, if it copies whole channels."""
    source = in_order(move.source.shape)
    channels = (move.index[:, 0, 0] - 1) // source[0].size
    return channels if np.array_equal(move.index, source[channels]) else None


def range_of(move: Move) -> range | None:
    """Return the channels, if it takes a run of them."""
    channels = channels_of(move)
    if channels is None or (np.diff(channels) != 1).any():
        return None
    return range(int(channels[0]), int(channels[-1]) + 1)


def shuffle_groups(move: Move) -> int | None:
    """Count the groups, if it is ShuffleNet's shuffle."""
    channels, count = channels_of(move), move.source.shape[0]
    if channels is None or len(channels) != count or count < 2 or channels[1] < 2 or count % channels[1]:
        return None
    groups = count // int(channels[1])
    return groups if np.array_equal(channels, np.arange(count).reshape(groups, -1).T.ravel()) else None


def cropped(source: MapShape, top: int, left: int, shape: MapShape) -> Array:
    """Return the index of a crop."""
    return in_order(source)[:, top : top + shape[1], left : left + shape[2]]


def as_convolution(move: Move) -> Convolution:
    """Make the convolution that chooses the same channels, and pads, crops or subsamples alike."""
    count, height, width = move.source.shape
    is_real = move.index > 0
    if not is_real.any():
        raise UnsupportedError("that gives only zeros")
    places = np.unravel_index(np.maximum(move.index - 1, 0), move.source.shape)
    channels, rows, columns = (
        np.where(is_real, own, -1).max(axis=others)
        for own, others in zip(places, ((1, 2), (0, 2), (0, 1)), strict=True)
    )
    padded = np.pad(in_order(move.source.shape), (0, 1))  # So that place -1 is a zero
    if not np.array_equal(padded[np.ix_(channels, rows, columns)], move.index):
        raise UnsupportedError("that mixes channels, rows and columns")
    size, stride, pad, hot = zip(_sampling(rows, height), _sampling(columns, width), strict=True)
    outputs = np.flatnonzero(channels >= 0)
    groups, inputs = 1, channels[outputs]
    if np.array_equal(channels, np.arange(count)):  # Depthwise
        groups, inputs = count, np.zeros_like(outputs)
    weight = np.zeros((len(channels), count // groups, *size), np.float32)
    weight[outputs, inputs, hot[0], hot[1]] = 1
    kernel = Kernel(size, stride, pad, (1, 1))
    return Convolution(move.name, move.inputs, move.shape, weight, None, kernel, groups, is_fixed=True)


def _sampling(places: Array, size: int) -> tuple[int, int, int, int]:
    """Find the kernel, stride and pad that sample these indices of an axis, and where the weight is 1."""
    real = np.flatnonzero(places >= 0).tolist()
    stride = int(places[real[1]] - places[real[0]]) if len(real) > 1 else size
    start = int(places[real[0]]) - real[0] * stride
    visited = start + stride * np.arange(len(places))
    if stride < 1 or not np.array_equal(np.where((visited >= 0) & (visited < size), visited, -1), places):
        raise UnsupportedError("that repeats or reorders rows or columns")
    pad = max(0, -start, int(visited[-1]) + 1 - size)
    kernel = max(start + pad + 1, size + 2 * pad - len(places) * stride + 1)
    return kernel, stride, pad, start + pad
