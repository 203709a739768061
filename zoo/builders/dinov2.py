"""DINOv2 (Oquab et al., 2023): a ViT with LayerScale, whose weights have their names on Hugging Face."""

import math
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.builders.layers import added_classifier
from zoo.builders.registry import register_model
from zoo.builders.timm_layers import conv, dense, layer_norm, residual
from zoo.builders.vit import SIZES, attend, tokens
from zoo.errors import ZooError
from zoo.graph import Shape, shape_of
from zoo.graph.blocks import activation
from zoo.runtime import Symbol, mx

POSITIONS = "embeddings.position_embeddings"
# It is in the published file, but only pretraining uses it.
MASK_TOKEN = "embeddings.mask_token"
_PATCH = 14
# Keys' parameter in PyTorch's bicubic kernel. Pillow's is -0.5.
_CUBIC = -0.75


@register_model
def dinov2_small(
    data: Symbol, num_classes: int, *, drop_path_rate: float = 0, pooled_blocks: int = 1
) -> Symbol:
    """Build the network. Without classes it ends in its features, as the published one does.

    The features come from ``pooled_blocks`` evenly spaced blocks, which end with the last.
    """
    _check_size(*shape_of(data)[2:])
    width, depth, heads = SIZES["small"]
    _check_pooled_blocks(pooled_blocks, depth)
    patches = conv(data, "embeddings.patch_embeddings.projection", width, _PATCH, stride=_PATCH, bias=True)
    x = tokens(patches, "embeddings.cls_token", POSITIONS)
    outputs = []
    for index, drop_path in enumerate(np.linspace(0, drop_path_rate, depth).tolist()):
        x = _block(x, f"encoder.layer.{index}", width, heads, drop_path)
        outputs.append(x)
    spacing = depth // pooled_blocks
    features = _pooled(_normalised_side_by_side(outputs[::-spacing]))
    if not num_classes:
        return features
    return added_classifier(features, num_classes)


def features_of_last_block(features: NDArray[Any], pooled_blocks: int) -> NDArray[Any]:
    """Pick out of (N, D) features what the same network gives with ``pooled_blocks=1``."""
    class_tokens, patch_means = np.hsplit(features, 2)
    width = class_tokens.shape[1] // pooled_blocks
    return np.hstack([class_tokens[:, :width], patch_means[:, :width]])


def resized_positions(positions: NDArray[Any], input_shape: Shape) -> NDArray[Any]:
    """Fit a square input's position embeddings to another, without antialiasing, as transformers does."""
    rows, columns = input_shape[1] // _PATCH, input_shape[2] // _PATCH
    class_position, others = positions[:, :1], positions[0, 1:]
    side = math.isqrt(len(others))
    if side * side != len(others):
        return positions
    grid = others.reshape(side, side, -1)
    resized = np.einsum("ry,cx,yxw->rcw", _bicubic(side, rows), _bicubic(side, columns), grid, optimize=True)
    return np.concatenate([class_position, resized.reshape(1, rows * columns, -1)], axis=1, dtype=np.float32)


def _check_size(height: int, width: int) -> None:
    if height % _PATCH or width % _PATCH:
        nearest = [max(1, round(side / _PATCH)) * _PATCH for side in (height, width)]
        raise ZooError(
            f"DINOv2 cuts an image into patches of {_PATCH} px, so it cannot take {height}x{width}. "
            f"Set data.size or input_shape to multiples of {_PATCH}, such as {nearest[0]}x{nearest[1]}."
        )


def _check_pooled_blocks(count: int, depth: int) -> None:
    divisors = [one for one in range(1, depth + 1) if depth % one == 0]
    if not isinstance(count, Integral) or count not in divisors:
        raise ZooError(
            f"pooled_blocks must divide DINOv2's {depth} blocks. Use one of {divisors}, not {count!r}."
        )


def _block(x: Symbol, name: str, width: int, heads: int, drop_path: float) -> Symbol:
    attended = _attention(layer_norm(x, f"{name}.norm1"), f"{name}.attention", width, heads)
    x = residual(x, _layer_scale(attended, f"{name}.layer_scale1", width), f"{name}.add1", drop_path, rank=3)
    hidden = dense(layer_norm(x, f"{name}.norm2"), f"{name}.mlp.fc1", 4 * width)
    mixed = dense(activation(hidden, f"{name}.mlp.act", "gelu"), f"{name}.mlp.fc2", width)
    return residual(x, _layer_scale(mixed, f"{name}.layer_scale2", width), name, drop_path, rank=3)


def _attention(x: Symbol, name: str, width: int, heads: int) -> Symbol:
    def by_head(role: str) -> Symbol:
        projected = dense(x, f"{name}.attention.{role}", width)
        split = mx.sym.reshape(projected, (0, 0, heads, -1), name=f"{name}.{role}.heads")
        return mx.sym.transpose(split, (0, 2, 1, 3), name=f"{name}.{role}.by_head")

    attended = attend(by_head("query"), by_head("key"), by_head("value"), name, width // heads)
    return dense(attended, f"{name}.output.dense", width)


def _layer_scale(x: Symbol, name: str, width: int) -> Symbol:
    scales = mx.sym.var(f"{name}.lambda1", shape=(width,), init=mx.init.One())
    return mx.sym.broadcast_mul(x, mx.sym.reshape(scales, (1, 1, -1), name=f"{name}.by_channel"), name=name)


def _normalised_side_by_side(outputs: list[Symbol]) -> Symbol:
    """Apply the final LayerNorm to each block's tokens, as Dinov2Backbone does, and concatenate them.

    ``outputs`` starts with the last block's.
    """
    last = layer_norm(outputs[0], "layernorm")
    _, *weights = last.get_children()
    earlier = [
        mx.sym.LayerNorm(one, *weights, name=f"{one.name}.layernorm", eps=last.attr("eps"))
        for one in outputs[1:]
    ]
    return mx.sym.concat(last, *earlier, dim=2, name="blocks") if earlier else last


def _pooled(x: Symbol) -> Symbol:
    """Join the class token and the mean of the patch tokens, as Dinov2ForImageClassification does."""
    class_token = mx.sym.flatten(mx.sym.slice_axis(x, 1, 0, 1, name="first_token"), name="class_token")
    patch_mean = mx.sym.mean(mx.sym.slice_axis(x, 1, 1, None, name="patch_tokens"), 1, name="patch_mean")
    return mx.sym.concat(class_token, patch_mean, dim=1, name="pool")


def _bicubic(old: int, new: int) -> NDArray[np.float64]:
    """Give the matrix that resamples ``old`` values to ``new``. Each end value repeats outwards."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.arange(-2, old + 2)
    distance = np.abs(centres - taps)
    near = (_CUBIC + 2) * distance**3 - (_CUBIC + 3) * distance**2 + 1
    far = _CUBIC * (distance**3 - 5 * distance**2 + 8 * distance - 4)
    return np.select([distance <= 1, distance < 2], [near, far]) @ np.eye(old)[taps.clip(0, old - 1)]
