"""The structure of a network: its residual branches, its stages, and whether it takes other image sizes.

Analyse the model's own graph. One that was rewritten for training or for speed hides all of these.
"""

import math
from functools import cached_property
from typing import NamedTuple

from zoo.card import ImageShape
from zoo.errors import ZooError
from zoo.graph import INPUT, Graph
from zoo.graph.node import Node
from zoo.runtime import Symbol

# A prime, so that a first axis of this size is the batch's
_BATCH = 251


class Branch(NamedTuple):
    """A residual branch: the input of a sum that is not its shortcut."""

    sum: Node
    slot: int
    # Whether the shortcut has operators of its own, such as a projection to another width
    has_projection: bool

    @property
    def end(self) -> Node:
        return self.sum.input(self.slot)


class Structure:
    def __init__(self, symbol: Symbol, input_shape: ImageShape) -> None:
        self.graph = Graph(symbol, (_BATCH, *input_shape))
        # For each node that the images reach: the last node that all their ways to it pass,
        self._dominator: dict[Node, Node] = {}
        # and the fewest and the most layers with weights on those ways
        self._fewest_layers: dict[Node, int] = {}
        self._most_layers: dict[Node, int] = {}
        self._places = {node: place for place, node in enumerate(self.graph.nodes)}
        for node in self.graph.descendants({INPUT}):
            self._follow_images_to(node)

    @cached_property
    def branches(self) -> list[Branch]:
        """The residual branches, in running order."""
        sums = filter(self._adds_two_feature_maps, self.graph.operators)
        candidates = (self._branch(node, slot) for node in sums for slot in (0, 1))
        return [branch for branch in candidates if branch]

    @cached_property
    def stages(self) -> list[str]:
        """The name of the last block's feature map at each stride."""
        feature_maps = {node.shape for node in self.graph.operators if node.op in ("Convolution", "Pooling")}
        trunk = [self.graph.heads[0][0]]  # The nodes that all ways from the images to the output pass
        while not trunk[0].is_variable:
            trunk.insert(0, self._dominator[trunk[0]])
        last_of_size = {
            node.shape[2:]: place
            for place, node in enumerate(trunk[1:], 1)
            if node.shape in feature_maps and math.prod(node.shape[2:]) > 1
        }
        return [_end_of_block(trunk, place).name for place in last_of_size.values()]

    def takes(self, input_shape: ImageShape) -> bool:
        """Say whether the same weights compute the same thing for images of another size."""
        try:
            nodes = Graph(self.graph.symbol, (_BATCH, *input_shape)).nodes
        except ZooError:
            return False
        own_nodes = self.graph.nodes
        if own_nodes[-1].shapes != nodes[-1].shapes:
            return False
        return not any(map(self._has_size_built_in, own_nodes, nodes))

    def _has_size_built_in(self, own: Node, resized: Node) -> bool:
        """Compare a node at the model's own image size with the same node at another."""
        if own not in self._dominator:  # A weight, or something computed from weights alone
            return own.shapes != resized.shapes
        if not all(shape and all(shape) for shape in resized.shapes):
            return True
        if own.shape[0] == _BATCH and resized.shape[0] != _BATCH:
            return True
        if own.kind.only_reshapes:  # MXNet's shape inference does not check this, and then crashes.
            return math.prod(resized.shape) != math.prod(resized.input_shapes[0])
        return _averages_over(own) not in (None, _terms_summed(resized))

    def _follow_images_to(self, node: Node) -> None:
        sources = [source for source in node.sources() if source in self._dominator]
        own_layers = int(bool(node.kind.width))
        self._dominator[node] = self._fork_of(sources) if sources else node
        self._fewest_layers[node] = own_layers + min(map(self._fewest_layers.__getitem__, sources), default=0)
        self._most_layers[node] = own_layers + max(map(self._most_layers.__getitem__, sources), default=0)

    def _fork_of(self, nodes: list[Node]) -> Node:
        """Find the last node that the images pass on their way to each of these."""
        walkers = set(nodes)
        while len(walkers) > 1:
            latest = max(walkers, key=self._places.__getitem__)
            walkers.remove(latest)
            walkers.add(self._dominator[latest])
        return walkers.pop()

    def _adds_two_feature_maps(self, node: Node) -> bool:
        if not node.kind.is_sum or node.input_shapes != [node.shape] * 2:
            return False
        return node.shape[0] == _BATCH and all(source in self._dominator for source in node.sources())

    def _branch(self, total: Node, slot: int) -> Branch | None:
        """Take one input of a sum for its branch, if the other is the identity or one projection."""
        end, shortcut, fork = total.input(slot), total.input(1 - slot), self._dominator[total]
        if shortcut is fork:
            is_branch = self._most_layers[end] > self._most_layers[fork]
        else:
            in_shortcut = self._most_layers[shortcut] - self._most_layers[fork]
            in_branch = self._fewest_layers[end] - self._fewest_layers[fork]
            is_branch = in_shortcut <= 1 < in_branch
        return Branch(total, slot, has_projection=shortcut is not fork) if is_branch else None


def _end_of_block(trunk: list[Node], place: int) -> Node:
    """Step back from the last feature map of its size, over what belongs to the block that shrinks it."""
    start = place
    while start and not (trunk[start].kind.width or trunk[start].kind.is_sum):
        start -= 1
    first = trunk[start]
    if first.kind.is_sum and any(node.op.endswith("Norm") for node in trunk[start : place + 1]):
        return first  # The norm is the next block's, as in ConvNeXt and ResNet v2.
    shrinking = next((node for node in trunk[place + 1 :] if node.op != "Pad"), first)
    is_expansion = first.op == "Convolution" and math.prod(first["kernel"]) == 1
    is_expansion = is_expansion and first.shape[1] > first.input_shapes[0][1]
    if is_expansion and shrinking.op == "Convolution" and shrinking["num_group"] > 1:
        return trunk[start - 1]  # The next block is an inverted residual, as in MobileNet v2.
    return trunk[place]


def _terms_summed(node: Node) -> int | None:
    """Count the values in each sum, if the node scales the result of one."""
    if node.op not in ("_div_scalar", "_mul_scalar") or node.input(0).op != "sum":
        return None
    return math.prod(node.input(0).input_shapes[0]) // math.prod(node.shape)


def _averages_over(node: Node) -> int | None:
    """Give the count of values, if the node divides their sum by that count."""
    terms = _terms_summed(node)
    if terms is None:
        return None
    average = terms if node.op == "_div_scalar" else 1 / terms
    return terms if math.isclose(node["scalar"], average, rel_tol=1e-5) else None
