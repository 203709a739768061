"""ResNets as GluonCV lays them out: v1b (stride in the 3x3 convolution) and v2 (pre-activation)."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from zoo.builders.layers import batch_norm, conv_act_layer, is_variant, pooled_classifier
from zoo.builders.registry import register_model
from zoo.builders.timm_layers import residual
from zoo.graph.blocks import activation
from zoo.runtime import Symbol, mx

# (filters, kernel size, stride) of each convolution in a unit's residual branch
Branch = list[tuple[int, int, int]]


def _basic(width: int, stride: int) -> Branch:
    return [(width, 3, stride), (width, 3, 1)]


def _bottleneck(width: int, stride: int) -> Branch:
    return [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]


WIDTHS = (64, 128, 256, 512)
DEPTHS: dict[int, tuple[Callable[[int, int], Branch], tuple[int, ...]]] = {
    18: (_basic, (2, 2, 2, 2)),
    34: (_basic, (3, 4, 6, 3)),
    50: (_bottleneck, (3, 4, 6, 3)),
    101: (_bottleneck, (3, 4, 23, 3)),
    152: (_bottleneck, (3, 8, 36, 3)),
}


def resnet_v1b(depth: int, data: Symbol, num_classes: int, *, drop_path_rate: float = 0) -> Symbol:
    x = _stem(data)
    drop_rates = _drop_rates(depth, drop_path_rate)
    for name, branch, projection_stride in resnet_units(depth):
        shortcut = x
        for index, (filters, size, stride) in enumerate(branch, 1):
            x = batch_norm(_conv(x, f"{name}_conv{index}", filters, size, stride), f"{name}_bn{index}")
            if index < len(branch):
                x = activation(x, f"{name}_relu{index}", "relu")
        if projection_stride:
            shortcut = _conv(shortcut, f"{name}_shortcut", filters, 1, projection_stride)
            shortcut = batch_norm(shortcut, f"{name}_shortcut_bn")
        x = activation(residual(shortcut, x, f"{name}_add", next(drop_rates)), f"{name}_relu", "relu")
    return pooled_classifier(x, num_classes)


def resnet_v2(
    depth: int, data: Symbol, num_classes: int, *, drop_path_rate: float = 0, variant: str | None = None
) -> Symbol:
    if is_variant(variant, "timm"):  # It has no BatchNorm on the input, and none in its stem.
        x = _pool(_conv(data, "stem_conv", WIDTHS[0], 7, 2))
    else:
        x = _stem(_standardize(data))
    drop_rates = _drop_rates(depth, drop_path_rate)
    for name, branch, projection_stride in resnet_units(depth):
        shortcut = x
        for index, (filters, size, stride) in enumerate(branch, 1):
            x = activation(batch_norm(x, f"{name}_bn{index}"), f"{name}_relu{index}", "relu")
            if projection_stride and index == 1:
                shortcut = _conv(x, f"{name}_shortcut", branch[-1][0], 1, projection_stride)
            x = _conv(x, f"{name}_conv{index}", filters, size, stride)
        x = residual(shortcut, x, f"{name}_add", next(drop_rates))
    x = activation(batch_norm(x, "final_bn"), "final_relu", "relu")
    return pooled_classifier(x, num_classes)


def resnet_units(depth: int) -> Iterator[tuple[str, Branch, int | None]]:
    """Give each unit's name, its branch, and the stride of its projection if it changes the shape."""
    make_branch, counts = DEPTHS[depth]
    channels = WIDTHS[0]
    for stage, (width, count) in enumerate(zip(WIDTHS, counts, strict=True), 1):
        for unit in range(1, count + 1):
            stride = 2 if stage > 1 and unit == 1 else 1
            branch = make_branch(width, stride)
            filters = branch[-1][0]
            projection_stride = None if filters == channels else stride
            yield f"stage{stage}_unit{unit}", branch, projection_stride
            channels = filters


def _drop_rates(depth: int, last: float) -> Iterator[float]:
    """Give each unit's rate of stochastic depth, which rises evenly from 0."""
    return iter(np.linspace(0, last, sum(DEPTHS[depth][1])).tolist())


def _standardize(data: Symbol) -> Symbol:
    """Add BatchNorm on the input, with nothing to learn."""
    beta = mx.sym.var("data_bn_beta", lr_mult=0)
    return mx.sym.BatchNorm(data, beta=beta, name="data_bn", fix_gamma=True, eps=1e-5, momentum=0.9)


def _stem(x: Symbol) -> Symbol:
    return _pool(conv_act_layer(x, "stem", WIDTHS[0], kernel=(7, 7), pad=(3, 3), stride=(2, 2)))


def _pool(x: Symbol) -> Symbol:
    return mx.sym.Pooling(x, name="stem_pool", pool_type="max", kernel=(3, 3), stride=(2, 2), pad=(1, 1))


def _conv(x: Symbol, name: str, filters: int, size: int, stride: int) -> Symbol:
    geometry = {"kernel": (size, size), "pad": (size // 2,) * 2, "stride": (stride, stride)}
    return mx.sym.Convolution(x, name=name, num_filter=filters, no_bias=True, **geometry)


for _version, _builder in (("v1b", resnet_v1b), ("v2", resnet_v2)):
    for _depth in DEPTHS:
        register_model(partial(_builder, _depth), name=f"resnet{_depth}_{_version}")
