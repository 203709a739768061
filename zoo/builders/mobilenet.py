"""MobileNetV3 (Howard et al., 2019), as timm lays it out."""

from functools import partial

from zoo.builders.inverted import Block, blocks, conv_bn, in_eights
from zoo.builders.registry import register_model
from zoo.builders.timm_layers import conv, dense, dropout
from zoo.graph.blocks import activation, global_average
from zoo.runtime import Symbol, mx

RE, HS = "relu", "hard_swish"
# The paper's tables, by stage: kernel, expansion, channels, squeeze-and-excitation, activation, stride
Table = list[list[tuple[int, float | None, int, bool, str, int]]]
SMALL: Table = [
    [(3, None, 16, True, RE, 2)],
    [(3, 4.5, 24, False, RE, 2), (3, 3.67, 24, False, RE, 1)],
    [(5, 4, 40, True, HS, 2), (5, 6, 40, True, HS, 1), (5, 6, 40, True, HS, 1)],
    [(5, 3, 48, True, HS, 1), (5, 3, 48, True, HS, 1)],
    [(5, 6, 96, True, HS, 2), (5, 6, 96, True, HS, 1), (5, 6, 96, True, HS, 1)],
]
LARGE: Table = [
    [(3, None, 16, False, RE, 1)],
    [(3, 4, 24, False, RE, 2), (3, 3, 24, False, RE, 1)],
    [(5, 3, 40, True, RE, 2), (5, 3, 40, True, RE, 1), (5, 3, 40, True, RE, 1)],
    [(3, 6, 80, False, HS, 2), (3, 2.5, 80, False, HS, 1), *[(3, 2.3, 80, False, HS, 1)] * 2],
    [(3, 6, 112, True, HS, 1), (3, 6, 112, True, HS, 1)],
    [(5, 6, 160, True, HS, 2), (5, 6, 160, True, HS, 1), (5, 6, 160, True, HS, 1)],
]
# The table, its multiplier, and the width of the head
SIZES = {
    "small_050": (SMALL, 0.5, 1024),
    "small_075": (SMALL, 0.75, 1024),
    "small_100": (SMALL, 1, 1024),
    "large_100": (LARGE, 1, 1280),
}
_STEM = 16


def mobilenet_v3(
    size: str, data: Symbol, num_classes: int, *, drop_rate: float = 0, drop_path_rate: float = 0
) -> Symbol:
    table, multiplier, head = SIZES[size]
    stages = _scaled(table, multiplier)
    count = sum(map(len, stages)) + 1  # timm counts the last convolution as a block.
    drop_rates = (drop_path_rate * block / count for block in range(count))
    x = conv_bn(data, ("conv_stem", "bn1"), _STEM, HS, size=3, stride=2)
    x = blocks(x, _STEM, stages, (RE, "hard_sigmoid"), drop_rates)
    last = f"blocks.{len(stages)}.0"
    x = conv_bn(x, (f"{last}.conv", f"{last}.bn1"), in_eights(6 * table[-1][-1][2] * multiplier), HS)
    x = activation(conv(global_average(x, "global_pool"), "conv_head", head, bias=True), "act2", HS)
    x = dropout(mx.sym.flatten(x, name="flatten"), "dropout", drop_rate)
    return dense(x, "classifier", num_classes, std=0.01)


def _scaled(table: Table, multiplier: float) -> list[list[Block]]:
    stages, previous = [list[Block]() for _ in table], _STEM
    for stage, rows in zip(stages, table, strict=True):
        for kernel, expansion, channels, has_gate, act_type, stride in rows:
            expanded = in_eights(previous * expansion) if expansion else None
            squeezed = in_eights((expanded or previous) / 4) if has_gate else 0
            previous = in_eights(channels * multiplier)
            stage.append(Block(kernel, expanded, previous, squeezed, act_type, stride))
    return stages


for _size in SIZES:
    register_model(partial(mobilenet_v3, _size), name=f"mobilenetv3_{_size}")
