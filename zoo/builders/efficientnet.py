"""EfficientNet (Tan and Le, 2019), as timm lays it out."""

import math
from functools import partial

from zoo.builders.inverted import Block, blocks, conv_bn, in_eights
from zoo.builders.registry import register_model
from zoo.builders.timm_layers import dense, dropout
from zoo.graph.blocks import global_average
from zoo.runtime import Symbol, mx

# The paper's table for B0: expansion, kernel, channels, blocks, the first block's stride
STAGES = [
    (1, 3, 16, 1, 1),
    (6, 3, 24, 2, 2),
    (6, 5, 40, 2, 2),
    (6, 3, 80, 3, 2),
    (6, 5, 112, 3, 1),
    (6, 5, 192, 4, 2),
    (6, 3, 320, 1, 1),
]
# The multipliers of width and of depth, and timm's input size
SIZES = {
    "b0": (1, 1, 224),
    "b1": (1, 1.1, 240),
    "b2": (1.1, 1.2, 256),
    "b3": (1.2, 1.4, 288),
    "b4": (1.4, 1.8, 320),
}


def efficientnet(
    size: str, data: Symbol, num_classes: int, *, drop_rate: float = 0, drop_path_rate: float = 0
) -> Symbol:
    width, depth, _ = SIZES[size]
    stem = in_eights(32 * width)
    stages = _scaled(stem, width, depth)
    count = sum(map(len, stages))
    drop_rates = (drop_path_rate * block / count for block in range(count))
    x = conv_bn(data, ("conv_stem", "bn1"), stem, "silu", size=3, stride=2)
    x = blocks(x, stem, stages, ("silu", "sigmoid"), drop_rates)
    x = conv_bn(x, ("conv_head", "bn2"), in_eights(1280 * width), "silu")
    x = dropout(mx.sym.flatten(global_average(x, "global_pool"), name="flatten"), "dropout", drop_rate)
    return dense(x, "classifier", num_classes, std=0.01)


def _scaled(stem: int, width: float, depth: float) -> list[list[Block]]:
    stages, previous = [list[Block]() for _ in STAGES], stem
    for stage, (expansion, kernel, channels, count, stride) in zip(stages, STAGES, strict=True):
        for _ in range(math.ceil(count * depth)):
            expanded = previous * expansion if expansion > 1 else None
            block = Block(kernel, expanded, in_eights(channels * width), round(previous / 4), "silu", stride)
            stage.append(block)
            previous, stride = block.channels, 1
    return stages


for _size, (_, _, _side) in SIZES.items():
    register_model(partial(efficientnet, _size), name=f"efficientnet_{_size}", input_shape=(3, _side, _side))
