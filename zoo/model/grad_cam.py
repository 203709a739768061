"""Grad-CAM (Selvaraju et al., 2017): how much each place in an image speaks for a class.

Each place of a late feature map gets its gradient times its difference from the average place. That is, to
first order, what the class's logit would lose if the place looked average. Unlike Grad-CAM's pooled gradient,
this is also right for a head that tells places apart, and for a transformer.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from zoo.execution import imperative, upload, upload_all
from zoo.execution.repairs import with_right_gradients
from zoo.graph import INPUT, Arrays, Graph
from zoo.graph.feature_maps import FeatureMap
from zoo.graph.node import Node, operator, variable
from zoo.graph.structure import Structure
from zoo.model.folder import Stored
from zoo.runtime import explained, mx

Floats = NDArray[np.float32]
# One after the attention, and one after the MLP
_SUMS_OF_A_BLOCK = 2
# The standard deviation of a blur, in patches
_BLUR = 0.8


class GradCam:
    """The model runs on its own device as far as the feature map, and the rest on the CPU."""

    def __init__(self, model: Stored, runner_for: Callable[[str], Callable[[Floats], Floats]]) -> None:
        """``runner_for`` takes a layer's name, and gives a function from a batch to that layer's output."""
        self._model, self._runner_for = model, runner_for

    def __call__(self, batch: Floats, labels: Sequence[int]) -> Floats:
        """Give a grid from 0 to 1 for each preprocessed image. It is 0 if no place speaks for the class."""
        from scipy.ndimage import gaussian_filter  # Imported late: it takes a third of a second.

        remedy = "So it has no heat maps."
        with explained(f"MXNet cannot compute the gradient of {self._model.card.name}", remedy):
            values, gradients = self._tail.gradients(self._front(batch), labels)
        differences = values - values.mean(axis=(2, 3), keepdims=True)
        heat = (gradients * differences).sum(axis=1)
        if self._tail.start.other_tokens:  # A ViT's patches are small, and each by itself is noisy.
            heat = gaussian_filter(heat, (0, _BLUR, _BLUR))
        peaks = heat.max(axis=(1, 2), keepdims=True)
        return np.maximum(heat, 0) / np.where(peaks > 0, peaks, 1)

    @cached_property
    def _front(self) -> Callable[[Floats], Floats]:
        layer = self._tail.start.node
        return np.asarray if layer.is_variable else self._runner_for(layer.name)

    @cached_property
    def _tail(self) -> "_Tail":
        """Start at the last feature map. If the head reads only a class token there, go back two blocks."""
        structure = Structure(self._model.symbol, self._model.card.input_shape)
        last = structure.feature_maps[-1]
        tail = _Tail(structure.graph, last, self._model.arrays)
        if not last.other_tokens or tail.reads_places():
            return tail
        sums = [one for one in structure.feature_maps if one.node.kind.is_sum and one.grid == last.grid]
        of_two_blocks = sums[-1 - 2 * _SUMS_OF_A_BLOCK :]
        return _Tail(structure.graph, of_two_blocks[0], self._model.arrays)


class _Tail:
    """The part of a model from a feature map to the logits."""

    def __init__(self, graph: Graph, start: FeatureMap, weights: Arrays) -> None:
        self.start = start
        symbol = with_right_gradients(_after(graph, start.node), on_cpu=True).symbol
        own_weights = {name: weights[name] for name in symbol.list_inputs() if name != INPUT}
        self._run = imperative(symbol, upload_all(own_weights, mx.cpu()))
        self._in_nchw = imperative(start.in_nchw(mx.sym.var(INPUT)), {})

    def gradients(self, features: Floats, labels: Sequence[int]) -> list[Floats]:
        """Give the feature map and the gradient of each image's logit for its label, both in NCHW."""
        tensor = upload(features, mx.cpu())
        tensor.attach_grad()
        with mx.autograd.record(train_mode=False):
            (logits,) = self._run({INPUT: tensor})
            chosen = mx.nd.pick(logits, mx.nd.array(labels))
        chosen.backward(train_mode=False)
        return [self._in_nchw({INPUT: one})[0].asnumpy() for one in (tensor, tensor.grad)]

    def reads_places(self) -> bool:
        noise = np.random.default_rng(0).standard_normal((1, *self.start.node.shape[1:]), np.float32)
        return bool(self.gradients(noise, [0])[1].any())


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
