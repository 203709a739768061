"""Brings plain layers into the forms that Darknet has, and folds the preprocessing into them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from zoo.card import Preprocess
from zoo.formats.plain import moves
from zoo.formats.plain.layers import (
    Affine,
    Array,
    BatchNorm,
    Clip,
    Combine,
    Convolution,
    Dense,
    Dropout,
    Function,
    Input,
    Leaky,
    Move,
    PlainLayer,
    Weighted,
    affine,
    rewritten,
    tidied,
)


def in_darknets_terms(layers: Sequence[PlainLayer], preprocess: Preprocess | None) -> list[PlainLayer]:
    """With ``preprocess``, the result takes RGB from 0 to 1, as Darknet reads images."""

    def after_preprocessing(layer: PlainLayer, _is_sole_reader: bool) -> PlainLayer:
        return _preprocessed(layer, preprocess) if preprocess and isinstance(layer, Input) else layer

    layers = tidied(rewritten(rewritten(layers, _composed), after_preprocessing))
    for rule in (_without_reordering, _folded_backwards, _folded_forwards):
        layers = rewritten(layers, rule)
    return list(layers)


def _preprocessed(images: PlainLayer, preprocess: Preprocess) -> PlainLayer:
    mean, std = np.array(preprocess.mean), np.array(preprocess.std)
    if preprocess.channel_order == "rgb" or images.shape[0] != 3:
        return affine("preprocess", images, 255 / std, -mean / std)
    scaled = affine("preprocess", images, (255 / std)[::-1], (-mean / std)[::-1])
    return Move("to_bgr", [scaled], images.shape, moves.in_order(images.shape)[::-1])


def _composed(layer: PlainLayer, _is_sole_reader: bool) -> PlainLayer:
    match layer:
        case Dropout(inputs=[Input() as images]):  # Darknet's needs a layer before it.
            return images
        case Leaky():
            below = _relu(f"{layer.name}_negative", affine(f"{layer.name}_flip", layer.source, -1))
            return _sum(layer.name, layer.source, affine(f"{layer.name}_slope", below, 1 - layer.slope))
        case Clip():
            return _clip(layer)
        case Combine(kind="sub", inputs=[first, second]):
            return _sum(layer.name, first, affine(f"{layer.name}_flip", second, -1))
    return layer


def _relu(name: str, x: PlainLayer) -> PlainLayer:
    return Function(name, [x], x.shape, "relu")


def _sum(name: str, first: PlainLayer, second: PlainLayer) -> PlainLayer:
    return Combine(name, [first, second], first.shape, "add")


def _clip(clip: Clip) -> PlainLayer:
    """Shift and scale Darknet's hardtan, or for one bound its ReLU."""
    name, x = clip.name, clip.source
    if math.isfinite(clip.low) and math.isfinite(clip.high):
        middle, reach = (clip.high + clip.low) / 2, (clip.high - clip.low) / 2
        centred = affine(f"{name}_in", x, 1 / reach, -middle / reach)
        return affine(f"{name}_out", Function(name, [centred], x.shape, "hardtan"), reach, middle)
    if math.isinf(clip.low) and math.isinf(clip.high):
        return x
    sign, bound = (1, clip.low) if math.isfinite(clip.low) else (-1, clip.high)
    return affine(f"{name}_out", _relu(name, affine(f"{name}_in", x, sign, -sign * bound)), sign, bound)


def _without_reordering(layer: PlainLayer, is_sole_reader: bool) -> PlainLayer:
    """Let a layer that reads all channels alike read them in their first order."""
    if not (is_sole_reader and isinstance(layer, Weighted) and isinstance(move := layer.source, Move)):
        return layer
    channels = moves.channels_of(move)
    if channels is None or sorted(channels) != list(range(move.source.shape[0])) or _groups(layer) != 1:
        return layer
    weight = layer.weight.reshape(len(layer.weight), len(channels), -1)[:, np.argsort(channels)]
    return replace(layer, inputs=move.inputs, weight=weight.reshape(layer.weight.shape))


def _folded_backwards(layer: PlainLayer, is_sole_reader: bool) -> PlainLayer:
    """Put a scale and shift into the layer before it."""
    if not (is_sole_reader and isinstance(layer, Affine) and layer.is_by_channel):
        return layer
    (scale, shift), source = layer.by_channel(), layer.source
    if isinstance(source, BatchNorm):
        return replace(source, gamma=source.gamma * scale, beta=source.beta * scale + shift)
    if isinstance(source, Weighted) and _groups(source):
        return replace(source, weight=(source.weight.T * scale).T, bias=bias_of(source) * scale + shift)
    return layer


def _folded_forwards(layer: PlainLayer, is_sole_reader: bool) -> PlainLayer:
    """Put a scale and shift into the layer after it. A shift would also reach a convolution's padding."""
    if not (is_sole_reader and isinstance(line := layer.source, Affine)):
        return layer
    if isinstance(layer, Dense):
        scale, shift = (np.broadcast_to(one, line.shape).ravel() for one in (line.scale, line.shift))
        return replace(
            layer, inputs=line.inputs, weight=layer.weight * scale, bias=bias_of(layer) + layer.weight @ shift
        )
    if not isinstance(layer, Convolution) or layer.is_transposed or not line.is_by_channel:
        return layer
    if line.shift.any() and any(layer.window.pad):
        return layer
    filters_in_a_group = layer.shape[0] // layer.groups
    scale, shift = (
        one.reshape(layer.groups, -1, 1, 1).repeat(filters_in_a_group, axis=0) for one in line.by_channel()
    )
    bias = bias_of(layer) + (layer.weight * shift).sum(axis=(1, 2, 3))
    return replace(layer, inputs=line.inputs, weight=layer.weight * scale, bias=bias)


def bias_of(layer: Weighted) -> Array:
    return np.zeros(layer.shape[0]) if layer.bias is None else layer.bias


def _groups(layer: Weighted) -> int:
    """Count its groups. A deconvolution, whose weights lie the other way, has 0."""
    if not isinstance(layer, Convolution):
        return 1
    return 0 if layer.is_transposed else layer.groups
