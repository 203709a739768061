"""What training does to residual branches: stochastic depth, and starting them at zero."""

import logging
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from zoo import Model, ZooError
from zoo.graph import Arrays
from zoo.graph.node import Node, ancestors, operator
from zoo.graph.structure import Structure
from zoo.model import stored
from zoo.model.migration import has_moved_statistics
from zoo.runtime import Symbol

log = logging.getLogger(__name__)


def with_stochastic_depth(model: Model, last_probability: float) -> Symbol:
    """Leave each residual branch out for some of the images, in place of any such dropout of the model's own.

    The probability rises evenly from branch to branch.
    """
    structure = Structure(model.symbol, model.input_shape)
    branches = structure.branches
    if not branches:
        raise ZooError("drop_path needs residual branches, and this model has none. Set drop_path=0.")
    counts = {branch.sum: count for count, branch in enumerate(branches, 1)}

    def drop(original: Node, node: Node) -> Node:
        if original not in counts:
            return node
        slot, axes = branches[counts[original] - 1].slot, tuple(range(1, original.rank))
        inputs, end = list(node.inputs), node.input(slot)
        if end.op == "Dropout" and end["axes"] == axes:
            inputs[slot] = end.inputs[0]
        probability = last_probability * counts[original] / len(branches)
        dropout = operator(f"{node.name}/drop_path", "Dropout", inputs[slot], p=probability, axes=axes)
        inputs[slot] = dropout, 0
        return replace(node, inputs=tuple(inputs))

    return structure.graph.rewritten(drop).symbol


def zero_init_residual(model: Model, trainable: Collection[str]) -> Arrays:
    """Give zeros for each branch's last gamma, or as in ResNet v2, for its last convolution's weight."""
    symbol, weights, card = stored(model)
    # A script may have assigned trained weights through ``params``, which the model card cannot know.
    if card.trained or has_moved_statistics(symbol, weights):
        log.warning("zero_gamma is left out: the model has been trained already.")
        return {}
    scales = (_last_scale(branch.end) for branch in Structure(symbol, card.input_shape).branches)
    names = [scale.name for scale in scales if scale and scale.name in trainable]
    if not names:
        log.warning(
            f"zero_gamma changes nothing: no residual branch of {card.name} ends in a scale that trains."
        )
    return {name: np.zeros_like(weights[name]) for name in names}


def _last_scale(node: Node) -> Node | None:
    """Find the weight that scales a branch. A zero before a ReLU would get no gradient, so that hides it."""
    if node.op in ("BatchNorm", "Convolution"):
        return node.input(1)
    if node.op == "Dropout" or node.activation in ("leaky", "prelu"):
        return _last_scale(node.input(0))
    is_gated = node.op == "broadcast_mul" and node.input(0) in ancestors([node.input(1)], Node.sources)
    if is_gated:  # Squeeze and excitation
        return _last_scale(node.input(0))
    return None
