"""Starts each residual unit as the identity."""

import logging

import numpy as np

from zoo import Model
from zoo.graph import Arrays, Graph
from zoo.graph.node import Node

log = logging.getLogger(__name__)


def with_silent_branches(model: Model) -> Arrays:
    """Zero each branch's last gamma, or its weight if it ends in a convolution, as in ResNet v2.

    A zero gamma before a ReLU would get no gradient, and stay zero.
    """
    graph = Graph(model.symbol)
    if any((model.params[node.input(4).name] != 1).any() for node in graph.nodes if node.op == "BatchNorm"):
        log.warning("zero_gamma is left out: the model has been trained already.")
        return model.params
    scales = {scale for end in _branch_ends(graph) if (scale := _scale_of(end))} & set(graph.trainable())
    if not scales:
        log.warning(f"zero_gamma changes nothing: {model.name} has no residual units.")
    return model.params | {node.name: np.zeros_like(model.params[node.name]) for node in scales}


def _branch_ends(graph: Graph) -> list[Node]:
    """Find the last node of each residual branch.

    Of a sum's two inputs, the branch is the one with more layers behind it.
    """
    depths: dict[Node, int] = {}
    ends = []
    for node in graph.nodes:
        sources = [source for source, _ in node.inputs]
        depths[node] = max((depths[source] for source in sources), default=0) + (node.op == "Convolution")
        if node.kind.is_sum and depths[sources[0]] != depths[sources[1]]:
            ends.append(max(sources, key=depths.__getitem__))
    return ends


def _scale_of(node: Node) -> Node | None:
    if node.activation in ("leaky", "prelu"):
        node = node.input(0)
    return node.input(1) if node.op in ("BatchNorm", "Convolution") else None
