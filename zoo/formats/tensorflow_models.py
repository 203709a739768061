"""What Keras and LiteRT files have in common: how their classifiers are fed, and how they end."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from zoo.card import CLASSIFICATION, ImageShape, Preprocess
from zoo.errors import ZooError
from zoo.formats.imported import Imported
from zoo.formats.input_scale import CENTRED, RAW, UNIT, likely_preprocessing, scaling_in
from zoo.graph import Graph
from zoo.graph.heads import before_probabilities
from zoo.graph.node import Node, variable
from zoo.runtime import mx

log = logging.getLogger(__name__)

# As the script does that Teachable Machine gives its users
TEACHABLE_MACHINES = replace(CENTRED, resize="cover", interpolation="lanczos")
# In a model card's origin: true if Teachable Machine has made the network
TEACHABLE_MACHINE_KEY = "teachable_machine"


def is_teachable_machines(names: Sequence[str]) -> bool:
    """Recognise its MobileNetV2, with the head that TensorFlow.js has named, by the layers or tensors."""
    return all(any(mark in name for name in names) for mark in ("expanded_conv_depthwise", "dense_Dense"))


def with_preprocessing(imported: Imported, names: Sequence[str], usual: Preprocess | None = None) -> Imported:
    """State the preprocessing where the model shows it, and guess it otherwise.

    ``usual`` is that of the model's architecture, if it is a known one.
    """
    graph, weights = Graph(imported.symbol, (2, *imported.input_shape)), imported.arrays or {}
    scaling, channels = scaling_in(graph, weights), imported.input_shape[0]
    if scaling is None:
        if is_teachable_machines(names):
            origin = imported.origin | {TEACHABLE_MACHINE_KEY: True}
            return replace(imported, preprocess=TEACHABLE_MACHINES, origin=origin)
        if usual is None or channels != 3:
            usual = likely_preprocessing(graph, weights, channels)
        return replace(imported, unstated=usual)
    factor, offset = scaling
    # A model that shrinks its input, or takes a mean of over 20 off it, is meant for the pixels as they are.
    if abs(factor) < 0.1 or -offset / factor > 20:
        return replace(imported, preprocess=RAW)
    return replace(imported, unstated=UNIT if -offset / factor > 0.1 else CENTRED)


def square_image_of(count: int, path: Path) -> ImageShape:
    """Take a flat input for a square image, as that of MNIST is."""
    for channels in (1, 3):
        side = math.isqrt(count // channels)
        if side and channels * side * side == count:
            log.warning(
                f"{path} takes {count} values. Assuming {(channels, side, side)}; input_shape= sets another."
            )
            return channels, side, side
    raise ZooError(
        f"{path} takes {count} values, which are no square image. Pass input_shape=(channels, height, width)."
    )


def ending_in_logits(imported: Imported, task_of_loss: str | None = None) -> Imported:
    """Cut a final softmax or sigmoid off. A single unit becomes two classes."""
    symbol, task = before_probabilities(imported.symbol, imported.input_shape)
    imported = _with_bias_in_head(replace(imported, symbol=symbol, task=task or task_of_loss))
    graph = Graph(imported.symbol, (1, *imported.input_shape))
    if math.prod(graph.heads[0][0].shape) > 1:
        return imported
    return replace(_with_two_logits(imported, graph), task=CLASSIFICATION)


def _with_bias_in_head(imported: Imported) -> Imported:
    """Give a last dense layer without a bias, such as Teachable Machine's, one of zeros. A probe needs it."""
    graph = Graph(imported.symbol, (1, *imported.input_shape))
    head = graph.heads[0][0]
    name = f"{head.name}_bias"
    if head.op != "FullyConnected" or len(head.inputs) > 2 or name in imported.symbol.list_inputs():
        return imported

    def add_bias(original: Node, node: Node) -> Node:
        if original is not head:
            return node
        return replace(node.changed(no_bias=False), inputs=(*node.inputs, (variable(name), 0)))

    zeros = {name: np.zeros(head.shape[-1], np.float32)}
    return replace(
        imported, symbol=graph.rewritten(add_bias).symbol, arrays=imported.arrays and imported.arrays | zeros
    )


def _with_two_logits(imported: Imported, graph: Graph) -> Imported:
    """Turn the logit z into -z/2 and z/2. Their softmax gives the second class the sigmoid of z."""
    head = graph.heads[0][0]
    weights = head.sources()[1:]
    if head.op != "FullyConnected" or not all(one.is_variable for one in weights):
        half = mx.sym.flatten(imported.symbol) / 2
        return replace(imported, symbol=mx.sym.concat(-half, half, name="two_classes"))

    def widen(original: Node, node: Node) -> Node:
        if original is head:
            return node.changed(num_hidden=2)
        return node.changed(__shape__=(2, *original.shape[1:])) if original in weights else node

    arrays = imported.arrays
    if arrays is not None:
        halves = {one.name: arrays[one.name] / 2 for one in weights}
        arrays = arrays | {name: np.concatenate([-half, half]) for name, half in halves.items()}
    return replace(imported, symbol=graph.rewritten(widen).symbol, arrays=arrays)
