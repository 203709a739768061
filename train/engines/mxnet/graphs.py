"""The graphs that the engine runs: a model's symbol, with preprocessing before it and the loss after."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from train.objective import Loss, Objective
from zoo import Model
from zoo.graph import INPUT, Arrays, Graph, Node
from zoo.runtime import Symbol, mx

# The slash keeps these apart from a model's own names.
IMAGES, LABELS, _MEAN, _SCALE = "batch/images", "batch/labels", "batch/mean", "batch/scale"


@dataclass(frozen=True)
class RunningStatistic:
    """A BatchNorm state that the engine must update itself, from an output of the training graph."""

    name: str
    momentum: float
    of_batch: Symbol


def constants(model: Model, objective: Objective) -> Arrays:
    mean, std = model.preprocess.mean_and_std()
    return {_MEAN: mean, _SCALE: 1 / std, **objective.constants()}


def from_images(symbol: Symbol, model: Model, preprocessed: bool) -> Symbol:
    """``symbol``, a form of the model's, on what the loader gives."""
    images = mx.sym.var(IMAGES)
    return symbol(**{INPUT: images if preprocessed else _normalized(images, model)})


def with_loss(logits: Symbol, loss: Loss, statistics: Sequence[RunningStatistic] = ()) -> Symbol:
    """Give the graph whose outputs are the summed loss, the logits, and each statistic of the batch."""
    reported = [logits, *(statistic.of_batch for statistic in statistics)]
    return mx.sym.Group([mx.sym.sum(loss(logits, mx.sym.var(LABELS))), *map(mx.sym.BlockGrad, reported)])


def statistics_that_backward_skips(logits: Symbol, trainable: set[str]) -> list[RunningStatistic]:
    """On the CPU, BatchNorm updates its running statistics in its backward pass.

    That pass is skipped if nothing up to the layer learns, as for the one on ResNet v2's input. It
    would then train on batch statistics and be validated with a mean of 0 and a variance of 1.
    """
    graph = Graph(logits)
    outputs, learning = graph.outputs(), set[Node]()
    statistics = []
    for node in graph.nodes:
        if (node.is_variable and node.name in trainable) or any(one in learning for one, _ in node.inputs):
            learning.add(node)
        elif "BatchNorm" in node.op and not node.flag("use_global_stats", default=False):
            statistics += _running_statistics(node, [outputs[one][slot] for one, slot in node.inputs])
    return statistics


def draws_random_numbers(graph: Graph) -> bool:
    return any(
        node.op == "Dropout"
        or node.op.startswith(("_random", "_sample"))
        or node.attrs.get("act_type") == "rrelu"
        for node in graph.operators
    )


def _running_statistics(batch_norm: Node, inputs: list[Symbol]) -> list[RunningStatistic]:
    """A second BatchNorm finds them twenty times as fast as MXNet's ``mean``."""
    axis, eps = batch_norm.attrs.get("axis", 1), float(batch_norm.attrs.get("eps", 1e-3))
    _, mean, inverse_std = mx.sym.BatchNorm(*inputs, axis=axis, eps=eps, output_mean_var=True)
    momentum = float(batch_norm.attrs.get("momentum", 0.9))
    return [
        RunningStatistic(batch_norm.input(3).name, momentum, mean),
        RunningStatistic(batch_norm.input(4).name, momentum, mx.sym.relu(inverse_std**-2 - eps)),
    ]


def _normalized(images: Symbol, model: Model) -> Symbol:
    """From the loader's uint8 NHWC RGB to the model's input."""
    channels, height, width = model.input_shape
    x = mx.sym.cast(images, "float32")
    x = mx.sym.reshape(x, (0, 1, height, width)) if channels == 1 else mx.sym.transpose(x, (0, 3, 1, 2))
    if model.preprocess.channel_order == "bgr":
        x = mx.sym.reverse(x, axis=1)
    if np.any(model.preprocess.mean):
        x = mx.sym.broadcast_sub(x, mx.sym.var(_MEAN))
    if len(model.preprocess.std) == 1:
        return x / model.preprocess.std[0]  # Much faster than a broadcast on the CPU.
    return mx.sym.broadcast_mul(x, mx.sym.var(_SCALE))
