"""Layers whose weights have timm's names and shapes, so that its files load as they are."""

from typing import Any

from zoo.errors import ZooError
from zoo.runtime import Symbol, mx


def conv(
    x: Symbol,
    name: str,
    filters: int,
    size: int = 1,
    stride: int = 1,
    groups: int = 1,
    bias: bool = False,
    **start: Any,
) -> Symbol:
    """Add a convolution. It is padded to keep its input's size, unless its stride equals its kernel."""
    pad = 0 if size == stride else size // 2
    return mx.sym.Convolution(
        x,
        *_weights(name, bias, **start),
        name=name,
        num_filter=filters,
        num_group=groups,
        kernel=(size, size),
        stride=(stride, stride),
        pad=(pad, pad),
        no_bias=not bias,
    )


def dense(x: Symbol, name: str, width: int, std: float = 0.02) -> Symbol:
    """Add a dense layer on the last axis."""
    weights = _weights(name, True, init=mx.init.Normal(std))
    return mx.sym.FullyConnected(x, *weights, name=name, num_hidden=width, flatten=False)


def batch_norm(x: Symbol, name: str) -> Symbol:
    statistics = [mx.sym.var(f"{name}.running_{part}") for part in ("mean", "var")]
    return mx.sym.BatchNorm(
        x, *_weights(name, True), *statistics, name=name, fix_gamma=False, eps=1e-5, momentum=0.9
    )


def layer_norm(x: Symbol, name: str) -> Symbol:
    return mx.sym.LayerNorm(x, *_weights(name, True), name=name, eps=1e-6)


def dropout(x: Symbol, name: str, rate: float, axes: tuple[int, ...] = ()) -> Symbol:
    if not 0 <= rate < 1:
        raise ZooError(f"drop_rate and drop_path_rate must be from 0 to below 1, not {rate}.")
    return mx.sym.Dropout(x, name=name, p=rate, axes=axes) if rate else x


def residual(x: Symbol, branch: Symbol, name: str, drop_path_rate: float, rank: int = 4) -> Symbol:
    """Add a branch to its input. In training, stochastic depth drops it for that share of the images."""
    kept = dropout(branch, f"{name}.drop_path", drop_path_rate, axes=tuple(range(1, rank)))
    return mx.sym.elemwise_add(kept, x, name=name)


def _weights(name: str, has_bias: bool, **start: Any) -> list[Symbol]:
    weight = mx.sym.var(f"{name}.weight", **start)
    return [weight, mx.sym.var(f"{name}.bias")] if has_bias else [weight]
