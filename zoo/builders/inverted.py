"""The inverted residual block, from which MobileNetV3 and EfficientNet are made."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zoo.builders.timm_layers import batch_norm, conv, residual
from zoo.graph.blocks import activation, global_average
from zoo.runtime import Symbol, mx


class Block(NamedTuple):
    kernel: int
    # The channels inside the block. With None, it does not expand its input.
    expanded: int | None
    channels: int
    # The width of its squeeze-and-excitation, or 0 for none
    squeezed: int
    act_type: str
    stride: int


def in_eights(channels: float) -> int:
    """Round to a multiple of 8, and never down by more than a tenth."""
    rounded = max(8, int(channels + 4) // 8 * 8)
    if rounded < 0.9 * channels:
        rounded += 8
    return rounded


def conv_bn(
    x: Symbol,
    names: tuple[str, str],
    filters: int,
    act_type: str,
    size: int = 1,
    stride: int = 1,
    groups: int = 1,
) -> Symbol:
    x = batch_norm(conv(x, names[0], filters, size, stride, groups), names[1])
    return activation(x, f"{names[1]}.act", act_type)


def blocks(
    x: Symbol,
    channels: int,
    stages: Sequence[Sequence[Block]],
    gate: tuple[str, str],
    drop_rates: Iterator[float],
) -> Symbol:
    """Add the stages to a feature map of ``channels``. ``gate`` has squeeze-and-excitation's activations."""
    for stage, listed in enumerate(stages):
        for index, block in enumerate(listed):
            name, drop_rate = f"blocks.{stage}.{index}", next(drop_rates)
            branch = _branch(x, name, channels, block, gate)
            if block.stride == 1 and block.channels == channels:
                branch = residual(x, branch, name, drop_rate)
            x, channels = branch, block.channels
    return x


def _branch(x: Symbol, name: str, channels: int, block: Block, gate: tuple[str, str]) -> Symbol:
    norms = (f"{name}.bn{number}" for number in (1, 2, 3))
    width = block.expanded or channels
    if block.expanded:
        x = conv_bn(x, (f"{name}.conv_pw", next(norms)), width, block.act_type)
    x = conv_bn(
        x, (f"{name}.conv_dw", next(norms)), width, block.act_type, block.kernel, block.stride, groups=width
    )
    if block.squeezed:
        x = _squeeze_and_excite(x, f"{name}.se", width, block.squeezed, gate)
    last = f"{name}.conv_pwl" if block.expanded else f"{name}.conv_pw"
    return conv_bn(x, (last, next(norms)), block.channels, "linear")


def _squeeze_and_excite(x: Symbol, name: str, channels: int, squeezed: int, gate: tuple[str, str]) -> Symbol:
    weights = conv(global_average(x, f"{name}.pool"), f"{name}.conv_reduce", squeezed, bias=True)
    weights = conv(activation(weights, f"{name}.act", gate[0]), f"{name}.conv_expand", channels, bias=True)
    return mx.sym.broadcast_mul(x, activation(weights, f"{name}.gate", gate[1]), name=name)
