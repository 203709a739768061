"""Small networks for MNIST-sized images."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zoo.builders.layers import conv_act_layer, halve, head_weight, pooled_classifier
from zoo.builders.registry import Builder, register_model
from zoo.errors import ZooError
from zoo.graph import shape_of
from zoo.graph.blocks import activation
from zoo.runtime import Symbol, mx

_register_for_mnist: Callable[[Builder], Builder] = register_model(input_shape=(1, 28, 28), num_classes=10)


@_register_for_mnist
def mlp(
    data: Symbol,
    num_classes: int,
    *,
    widths: Sequence[int] = (128, 64),
    dropout: float = 0.0,
    input_dropout: float = 0.0,
) -> Symbol:
    """Dense ReLU layers, with ``dropout`` after each and ``input_dropout`` on the pixels."""
    if not isinstance(widths, list | tuple) or not all(_is_count(width) for width in widths):
        raise ZooError(f"widths must be a list of whole numbers above 0, such as [128,64], not {widths!r}.")
    x = _dropout(data, "input_dropout", input_dropout, option="input_dropout")
    for index, width in enumerate(widths, 1):
        x = _dense_relu(x, f"fc{index}", width)
        x = _dropout(x, f"fc{index}_dropout", dropout, option="dropout")
    return mx.sym.FullyConnected(x, name="fc", num_hidden=num_classes)


@_register_for_mnist
def lenet(data: Symbol, num_classes: int, *, spatial_transformer: bool = False) -> Symbol:
    """Build LeNet with Caffe's widths, 20-50-500, and a ReLU after each hidden layer."""
    x = _spatial_transformer(data) if spatial_transformer else data
    x = _two_convolutions(x, "stage", (20, 50))
    x = _dense_relu(x, "fc1", 500)
    return mx.sym.FullyConnected(x, head_weight("fc"), name="fc", num_hidden=num_classes)


@_register_for_mnist
def convnet9(
    data: Symbol, num_classes: int, *, batchnorm: bool = True, prelu: bool = False, filters: int = 64
) -> Symbol:
    """Build three 3x3 convolutions each of ``filters``, twice and four times as many.

    Every third has stride 2.
    """
    if not _is_count(filters):
        raise ZooError(f"filters must be a whole number above 0, not {filters!r}.")
    x, act_type = data, "relu"
    if prelu:
        act_type = "prelu"
    for stage, count in enumerate((filters, 2 * filters, 4 * filters), 1):
        for index, stride in enumerate((1, 1, 2), 1):
            name = f"stage{stage}_{index}"
            x = conv_act_layer(x, name, count, stride=stride, act_type=act_type, use_batchnorm=batchnorm)
    return pooled_classifier(x, num_classes)


def _spatial_transformer(data: Symbol) -> Symbol:
    """Warp the input by an affine transform that a small network predicts, starting as the identity."""
    x = _dense_relu(_two_convolutions(data, "locate", (8, 10)), "locate_fc", 32)
    # At the full learning rate, the first steps can move the image out of view, where it has no gradient.
    weight = mx.sym.var("affine_weight", init=mx.init.Zero(), lr_mult=0.1)
    identity = mx.init.Constant(np.eye(2, 3).ravel())
    bias = mx.sym.var("affine_bias", init=identity, lr_mult=0.1, wd_mult=0)
    affine = mx.sym.FullyConnected(x, weight, bias, name="affine", num_hidden=6)
    return mx.sym.SpatialTransformer(
        data,
        affine,
        name="warp",
        target_shape=shape_of(data)[2:],
        transform_type="affine",
        sampler_type="bilinear",
    )


def _two_convolutions(x: Symbol, name: str, widths: tuple[int, int]) -> Symbol:
    for index, filters in enumerate(widths, 1):
        x = conv_act_layer(x, f"{name}{index}", filters, kernel=(5, 5), pad=(0, 0), use_batchnorm=False)
        x = halve(x, f"{name}{index}_pool")
    return x


def _dense_relu(x: Symbol, name: str, width: int) -> Symbol:
    return activation(mx.sym.FullyConnected(x, name=name, num_hidden=width), f"{name}_relu", "relu")


def _dropout(x: Symbol, name: str, share: Any, option: str) -> Symbol:
    if not isinstance(share, int | float) or not 0 <= share < 1:
        raise ZooError(f"{option} must be at least 0 and below 1, not {share!r}.")
    return mx.sym.Dropout(x, name=name, p=share) if share else x


def _is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and int(value) > 0
