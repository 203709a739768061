"""Brings plain layers into the forms that Darknet has, and folds the preprocessing into them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from zoo.card import Preprocess
from zoo.formats.plain import layers as plain
from zoo.formats.plain import moves
from zoo.formats.plain.layers import Affine, Array, Convolution, PlainLayer, affine, merge_affines, rewritten


def in_darknets_terms(layers: Sequence[PlainLayer], preprocess: Preprocess | None) -> list[PlainLayer]:
    """With ``preprocess``, the result takes RGB from 0 to 1, as Darknet reads images."""

    def after_preprocessing(layer: PlainLayer, _is_sole_reader: bool) -> PlainLayer:
        if preprocess and isinstance(layer, plain.Input):
            return _preprocessed(layer, preprocess)
        return layer

    layers = merge_affines(rewritten(rewritten(layers, _composed), after_preprocessing))
    for rule in (_without_reordering, _folded_backwards, _folded_forwards):
        layers = rewritten(layers, rule)
    return list(layers)


def _preprocessed(images: PlainLayer, preprocess: Preprocess) -> PlainLayer:
    mean, std = np.array(preprocess.mean), np.array(preprocess.std)
    if preprocess.channel_order == "rgb" or images.shape[0] != 3:
        return affine("preprocess", images, 255 / std, -mean / std)
    scaled = affine("preprocess", images, (255 / std)[::-1], (-mean / std)[::-1])
    return plain.Move("to_bgr", [scaled], images.shape, moves.in_order(images.shape)[::-1])


def _composed(layer: PlainLayer, _is_sole_reader: bool) -> PlainLayer:
    match layer:
        case plain.Dropout(inputs=[plain.Input() as images]):  # Darknet's needs a layer before it.
            return images
        case plain.Leaky():
            below = _relu(f"{layer.name}_negative", affine(f"{layer.name}_flip", layer.source, -1))
            return _sum(layer.name, layer.source, affine(f"{layer.name}_slope", below, 1 - layer.slope))
        case plain.Clip():
            return _clip(layer)
        case plain.Combine(kind="sub", inputs=[first, second]):
            return _sum(layer.name, first, affine(f"{layer.name}_flip", second, -1))
    return layer


def _relu(name: str, x: PlainLayer) -> PlainLayer:
    return plain.Function(name, [x], x.shape, "relu")


def _sum(name: str, first: PlainLayer, second: PlainLayer) -> PlainLayer:
    return plain.Combine(name, [first, second], first.shape, "add")


def _clip(clip: plain.Clip) -> PlainLayer:
    """Shift and scale Darknet's hardtan, or for one bound its ReLU."""
    name, x = clip.name, clip.source
    if math.isfinite(clip.low) and math.isfinite(clip.high):
        middle, reach = (clip.high + clip.low) / 2, (clip.high - clip.low) / 2
        centred = affine(f"{name}_in", x, 1 / reach, -middle / reach)
        return affine(f"{name}_out", plain.Function(name, [centred], x.shape, "hardtan"), reach, middle)
    if math.isinf(clip.low) and math.isinf(clip.high):
        return x
    sign, bound = (1, clip.low) if math.isfinite(clip.low) else (-1, clip.high)
    return affine(f"{name}_out", _relu(name, affine(f"{name}_in", x, sign, -sign * bound)), sign, bound)


def _without_reordering(layer: PlainLayer, is_sole_reader: bool) -> PlainLayer:
    """Fold a permutation of channels into the weights of the layer after it."""
    if (
        not is_sole_reader
        or not isinstance(layer, plain.Weighted)
        or not isinstance(layer.source, plain.Move)
    ):
        return layer
    move, channels = layer.source, moves.channels_of(layer.source)
    if channels is None or sorted(channels) != list(range(move.source.shape[0])):
        return layer
    if isinstance(layer, Convolution) and (layer.is_transposed or layer.groups != 1):
        return layer
    weight = layer.weight.reshape(len(layer.weight), len(channels), -1)[:, np.argsort(channels)]
    return replace(layer, inputs=move.inputs, weight=weight.reshape(layer.weight.shape))


def _folded_backwards(layer: PlainLayer, is_sole_reader: bool) -> PlainLayer:
    """Put a scale and shift into the layer before it."""
    if not (is_sole_reader and isinstance(layer, Affine) and layer.is_by_channel):
        return layer
    (scale, shift), source = layer.by_channel(), layer.source
    if isinstance(source, plain.BatchNorm):
        return replace(source, gamma=source.gamma * scale, beta=source.beta * scale + shift)
    if isinstance(source, plain.Dense) or (isinstance(source, Convolution) and not source.is_transposed):
        return replace(source, weight=(source.weight.T * scale).T, bias=bias_of(source) * scale + shift)
    return layer


def _folded_forwards(layer: PlainLayer, is_sole_reader: bool) -> PlainLayer:
    """Put a scale and shift into the layer after it. A shift would also reach a convolution's padding."""
    if not is_sole_reader or not isinstance(layer.source, Affine):
        return layer
    before = layer.source
    if isinstance(layer, plain.Dense):
        scale, shift = (np.broadcast_to(one, before.shape).ravel() for one in (before.scale, before.shift))
        bias = bias_of(layer) + layer.weight @ shift
        return replace(layer, inputs=before.inputs, weight=layer.weight * scale, bias=bias)
    if not isinstance(layer, Convolution) or layer.is_transposed or not before.is_by_channel:
        return layer
    if before.shift.any() and any(layer.kernel.pad):
        return layer
    filters = layer.shape[0] // layer.groups  # In each group
    scale, shift = (one.reshape(layer.groups, -1, 1, 1).repeat(filters, 0) for one in before.by_channel())
    bias = bias_of(layer) + (layer.weight * shift).sum(axis=(1, 2, 3))
    return replace(layer, inputs=before.inputs, weight=layer.weight * scale, bias=bias)


def bias_of(layer: plain.Weighted) -> Array:
    return np.zeros(layer.shape[0]) if layer.bias is None else layer.bias
