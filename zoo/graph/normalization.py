"""A card's preprocessing as a graph, for the engines and the exporters."""

from zoo.card import Card
from zoo.graph import INPUT, Arrays, Graph, symbol_of
from zoo.graph.node import operator, variable

# The slash keeps these apart from a model's own names.
_MEAN, _STD = "preprocess/mean", "preprocess/std"


def normalization(card: Card, images: str) -> tuple[Graph, Arrays]:
    """Build the way from a variable of uint8 NHWC RGB images to a model's input, with its arrays."""
    mean, std = card.preprocess.mean_and_std()
    arrays = {_STD: std}
    x = operator("preprocess/floats", "Cast", variable(images), dtype="float32")
    x = operator("preprocess/planes", "transpose", x, axes=(0, 3, 1, 2))
    if card.preprocess.channel_order == "bgr":
        x = operator("preprocess/bgr", "reverse", x, axis=1)
    if mean.any():
        arrays[_MEAN] = mean
        x = operator("preprocess/centred", "broadcast_sub", x, variable(_MEAN, shape=mean.shape, lr_mult=0))
    x = operator(INPUT, "broadcast_div", x, variable(_STD, shape=std.shape, lr_mult=0))
    channels, height, width = card.input_shape
    return Graph(symbol_of([(x, 0)], []), {images: (2, height, width, channels)}), arrays
