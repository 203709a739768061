"""The graphs that the engine runs: a model's symbol, with preprocessing before it and the loss after."""

from collections.abc import Sequence
from dataclasses import dataclass

from train.objective import Loss
from zoo.graph import Graph
from zoo.graph.node import Node
from zoo.runtime import Symbol, mx

# The slash keeps these apart from a model's own names.
IMAGES, LABELS = "batch/images", "batch/labels"


@dataclass(frozen=True)
class RunningStatistic:
    """A BatchNorm state that the engine must update itself, from an output of the training graph."""

    name: str
    momentum: float
    of_batch: Symbol


def with_loss(logits: Symbol, loss: Loss, statistics: Sequence[RunningStatistic] = ()) -> Symbol:
    """Give the graph whose outputs are the summed loss, the logits, and each statistic of the batch."""
    reported = [logits, *(statistic.of_batch for statistic in statistics)]
    return mx.sym.Group([mx.sym.sum(loss(logits, mx.sym.var(LABELS))), *map(mx.sym.BlockGrad, reported)])


def statistics_that_backward_skips(logits: Symbol, trainable: set[str]) -> list[RunningStatistic]:
    """List the running statistics that MXNet would never update on the CPU.

    There, BatchNorm updates them in its backward pass. That is skipped if nothing up to the layer learns, as
    for the one on ResNet v2's input, which would be validated with a mean of 0 and a variance of 1.
    """
    graph = Graph(logits)
    outputs, learning = graph.outputs(), set[Node]()
    statistics = []
    for node in graph.nodes:
        if (node.is_variable and node.name in trainable) or any(one in learning for one, _ in node.inputs):
            learning.add(node)
        elif "use_global_stats" in node.kind.settings and not node["use_global_stats"]:
            statistics += _running_statistics(node, [outputs[one][slot] for one, slot in node.inputs])
    return statistics


def draws_random_numbers(graph: Graph) -> bool:
    return any(
        node.op == "Dropout" or node.op.startswith(("_random", "_sample")) or node.activation == "rrelu"
        for node in graph.operators
    )


def _running_statistics(batch_norm: Node, inputs: list[Symbol]) -> list[RunningStatistic]:
    """Find a batch's mean and variance by a second BatchNorm, which is twenty times as fast as ``mean``."""
    eps, momentum = batch_norm["eps"], batch_norm["momentum"]
    _, mean, inverse_std = mx.sym.BatchNorm(*inputs, axis=batch_norm["axis"], eps=eps, output_mean_var=True)
    return [
        RunningStatistic(batch_norm.input(3).name, momentum, mean),
        RunningStatistic(batch_norm.input(4).name, momentum, mx.sym.relu(inverse_std**-2 - eps)),
    ]
