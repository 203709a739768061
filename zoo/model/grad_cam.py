"""Grad-CAM (Selvaraju et al., 2017): how much each place in an image speaks for a class.

Each place of a late feature map gets its gradient times its difference from the average place. That is, to
first order, what the class's logit would lose if the place looked average. Unlike Grad-CAM's pooled gradient,
this is also right for a head that tells places apart, and for a transformer.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from zoo.execution import imperative, upload, upload_all
from zoo.execution.repairs import with_right_gradients
from zoo.graph import INPUT, Graph
from zoo.graph.feature_maps import FeatureMap
from zoo.graph.node import Node, operator, variable
from zoo.graph.structure import Structure
from zoo.model.folder import Stored
from zoo.runtime import explained, mx

Floats = NDArray[np.float32]
# One after the attention, and one after the MLP
_SUMS_OF_A_BLOCK = 2


class GradCam:
    """The model runs on its own device as far as the feature map, and the rest on the CPU."""

    def __init__(self, model: Stored, runner_for: Callable[[str], Callable[[Floats], Floats]]) -> None:
        """``runner_for`` takes a layer's name, and gives a function from a batch to that layer's output."""
        self._name = model.card.name
        structure = Structure(model.symbol, model.card.input_shape)
        self._map = _map_to_explain(structure)
        layer = self._map.node
        self._front = np.asarray if layer.is_variable else runner_for(layer.name)
        rest = with_right_gradients(_after(structure.graph, layer), on_cpu=True).symbol
        weights = {name: model.arrays[name] for name in rest.list_inputs() if name != INPUT}
        self._rest = imperative(rest, upload_all(weights, mx.cpu()))
        self._in_nchw = imperative(self._map.in_nchw(mx.sym.var(INPUT)), {})

    def __call__(self, batch: Floats, labels: Sequence[int]) -> Floats:
        """Give a grid from 0 to 1 for each preprocessed image. It is 0 if no place speaks for the class."""
        with explained(f"MXNet cannot compute the gradient of {self._name}", "It has no heat maps."):
            features = upload(self._front(batch), mx.cpu())
            features.attach_grad()
            with mx.autograd.record(train_mode=False):
                (logits,) = self._rest({INPUT: features})
                chosen = mx.nd.pick(logits, mx.nd.array(labels))
            chosen.backward(train_mode=False)
            values, gradients = (
                self._in_nchw({INPUT: one})[0].asnumpy() for one in (features, features.grad)
            )
        differences = values - values.mean(axis=(2, 3), keepdims=True)
        heat = np.maximum((gradients * differences).sum(axis=1), 0)
        peaks = heat.max(axis=(1, 2), keepdims=True)
        return heat / np.where(peaks > 0, peaks, 1)


def _map_to_explain(structure: Structure) -> FeatureMap:
    """Take the last feature map. A class token reads the patches only inside the blocks, so go back two."""
    last = structure.feature_maps[-1]
    if not last.other_tokens:
        return last
    sums = [one for one in structure.feature_maps if one.node.kind.is_sum and one.grid == last.grid]
    before_two_blocks = sums[-1 - 2 * _SUMS_OF_A_BLOCK :]
    return before_two_blocks[0]


def _after(graph: Graph, layer: Node) -> Graph:
    """Give the part of a graph that follows a layer of its trunk, as it computes in inference."""

    def rule(original: Node, node: Node) -> Node:
        if original is layer:
            return variable(INPUT)
        if node.op == "Dropout":
            return operator(node.name, "_copy", *node.inputs)
        if node.op == "BatchNorm":
            return node.changed(use_global_stats=True)
        return node

    return Graph(graph.rewritten(rule).symbol, (1, *layer.shape[1:]))
