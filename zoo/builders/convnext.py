"""ConvNeXt (Liu et al., 2022), with timm's smaller sizes."""

from functools import partial

import numpy as np

from zoo.builders.registry import register_model
from zoo.builders.timm_layers import conv, dense, dropout, layer_norm, residual
from zoo.graph.blocks import activation, global_average
from zoo.runtime import Symbol, mx

# The first stage's channels, which each further stage doubles, and the blocks of each
SIZES = {
    "atto": (40, (2, 2, 6, 2)),
    "femto": (48, (2, 2, 6, 2)),
    "pico": (64, (2, 2, 6, 2)),
    "nano": (80, (2, 2, 8, 2)),
    "tiny": (96, (3, 3, 9, 3)),
    "small": (96, (3, 3, 27, 3)),
    "base": (128, (3, 3, 27, 3)),
    "large": (192, (3, 3, 27, 3)),
}
# In these, timm writes a block's dense layers as 1x1 convolutions.
_WITH_CONVOLUTIONS = ("atto", "femto", "pico", "nano")
_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def convnext(
    size: str, data: Symbol, num_classes: int, *, drop_rate: float = 0, drop_path_rate: float = 0
) -> Symbol:
    channels, depths = SIZES[size]
    drop_rates = iter(np.linspace(0, drop_path_rate, sum(depths)).tolist())
    mix = _mixed_by_convolutions if size in _WITH_CONVOLUTIONS else _mixed_by_dense_layers
    x = _layer_norm_2d(_conv(data, "stem.0", channels, 4, stride=4), "stem.1")
    for stage, depth in enumerate(depths):
        if stage:
            channels *= 2
            x = _layer_norm_2d(x, f"stages.{stage}.downsample.0")
            x = _conv(x, f"stages.{stage}.downsample.1", channels, 2, stride=2)
        for index in range(depth):
            name = f"stages.{stage}.blocks.{index}"
            branch = _conv(x, f"{name}.conv_dw", channels, 7, groups=channels)
            branch = _scaled(mix(branch, name, channels), name, channels)
            x = residual(x, branch, name, next(drop_rates))
    x = layer_norm(mx.sym.flatten(global_average(x, "head.global_pool"), name="head.flatten"), "head.norm")
    return dense(dropout(x, "head.drop", drop_rate), "head.fc", num_classes)


def _mixed_by_dense_layers(x: Symbol, name: str, channels: int) -> Symbol:
    x = layer_norm(mx.sym.transpose(x, _TO_LAST, name=f"{name}.to_last"), f"{name}.norm")
    x = activation(dense(x, f"{name}.mlp.fc1", 4 * channels), f"{name}.mlp.act", "gelu")
    return mx.sym.transpose(dense(x, f"{name}.mlp.fc2", channels), _TO_FIRST, name=f"{name}.to_first")


def _mixed_by_convolutions(x: Symbol, name: str, channels: int) -> Symbol:
    x = _conv(_layer_norm_2d(x, f"{name}.norm"), f"{name}.mlp.fc1", 4 * channels)
    return _conv(activation(x, f"{name}.mlp.act", "gelu"), f"{name}.mlp.fc2", channels)


def _scaled(x: Symbol, name: str, channels: int) -> Symbol:
    """Scale each channel of a branch, at first to nearly nothing."""
    gamma = mx.sym.var(f"{name}.gamma", shape=(channels,), init=mx.init.Constant(1e-6))
    return mx.sym.broadcast_mul(
        x, mx.sym.reshape(gamma, (1, -1, 1, 1), name=f"{name}.by_channel"), name=f"{name}.scale"
    )


def _layer_norm_2d(x: Symbol, name: str) -> Symbol:
    normalized = layer_norm(mx.sym.transpose(x, _TO_LAST, name=f"{name}.to_last"), name)
    return mx.sym.transpose(normalized, _TO_FIRST, name=f"{name}.to_first")


def _conv(x: Symbol, name: str, filters: int, size: int = 1, stride: int = 1, groups: int = 1) -> Symbol:
    return conv(x, name, filters, size, stride, groups, bias=True, init=mx.init.Normal(0.02))


for _size in SIZES:
    register_model(partial(convnext, _size), name=f"convnext_{_size}")
