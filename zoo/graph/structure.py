"""The structure of a network: its residual branches, its stages, and whether it takes other image sizes.

Analyse the model's own graph. One that was rewritten for training or for speed hides all of these.
"""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from zoo.card import ImageShape
from zoo.errors import ZooError
from zoo.graph import INPUT, Graph, Shape
from zoo.graph.feature_maps import FeatureMap, Grid, as_tokens, grids_for
from zoo.graph.node import Node
from zoo.runtime import Symbol

# A prime, so that a first axis of this size is the batch's
_BATCH = 251
# In a model card's origin: the layers that the model's library has named as its stages
STAGES_KEY = "stages"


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
        self.graph, self._input_shape = Graph(symbol, (_BATCH, *input_shape)), input_shape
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
    def trunk(self) -> list[Node]:
        """The nodes that all ways from the images to the output pass, starting with the images."""
        trunk = [self.graph.heads[0][0]]
        while not trunk[0].is_variable:
            trunk.insert(0, self._dominator[trunk[0]])
        return trunk

    @cached_property
    def feature_maps(self) -> list[FeatureMap]:
        """The feature maps on the trunk, in running order. A transformer's start at its first block."""
        found = [FeatureMap(self.trunk[0], _grid_of(self.trunk[0].shape))]
        is_reordered = False
        for node in self.trunk[1:]:
            last, tokens = found[-1], as_tokens(node, self._grids)
            is_reordered |= node.op == "transpose" and node.rank > 4
            if node.shape in self._nchw_shapes:
                if math.prod(node.shape[2:]) > 1:
                    found.append(FeatureMap(node, _grid_of(node.shape)))
            elif tokens and node.kind.is_sum and any(one.sum is node for one in self.branches):
                if is_reordered and tokens.grid == last.grid:  # As Hiera does. They are no longer in rows.
                    break
                found.append(tokens)
            elif tokens and last.has_channels_last and _keeps_tokens_of(last.node, node):
                found.append(tokens)
            is_reordered &= found[-1] is last
        return found

    def stages(self, origin: Mapping[str, Any]) -> list[FeatureMap]:
        """Give the last block's feature map at each stride, unless the model card's origin names others."""
        layers = {node.name: node for node in self.graph.operators}
        stated = [self._as_feature_map(layers.get(name)) for name in origin.get(STAGES_KEY, ())]
        if stated and all(stated):
            return list(filter(None, stated))
        last_of_size = {one.grid: one for one in self.feature_maps[1:]}
        return [one._replace(node=self._end_of_stage(one)) for one in last_of_size.values()]

    def _as_feature_map(self, layer: Node | None) -> FeatureMap | None:
        if layer is None:
            return None
        if len(layer.shape) == 4 and layer.shape in self._nchw_shapes:
            return FeatureMap(layer, _grid_of(layer.shape))
        return as_tokens(layer, self._grids)

    @cached_property
    def _nchw_shapes(self) -> set[Shape]:
        operators = [node for node in self.graph.operators if len(node.shape) == 4]
        shapes = {node.shape for node in operators if node.op in ("Convolution", "Pooling")}
        grids = set(map(_grid_of, shapes))
        joined = (node.shape for node in operators if node.op == "Concat" and node.axis("dim") == 1)
        return shapes | {shape for shape in joined if _grid_of(shape) in grids}

    @cached_property
    def _grids(self) -> set[Grid]:
        return grids_for(self._input_shape) | set(map(_grid_of, self._nchw_shapes))

    def _end_of_stage(self, last: FeatureMap) -> Node:
        place = self.trunk.index(last.node)
        if last.has_channels_last:
            return _end_of_tokens(self.trunk, place)
        end = _end_of_block(self.trunk, place)
        return end if end.shape[2:] == last.grid and not end.is_variable else last.node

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


def _grid_of(nchw: Shape) -> Grid:
    return nchw[2], nchw[3]


def _keeps_tokens_of(earlier: Node, node: Node) -> bool:
    """Say whether a node keeps the tokens of the one before it in their places.

    It may normalise or reshape them, or concatenate them with the tokens of other blocks.
    """
    if node.op == "Concat":
        return all(shape == earlier.shape for shape in node.input_shapes)
    keeps_order = node.kind.only_reshapes or node.op in ("LayerNorm", "Dropout")
    return keeps_order and node.input(0) is earlier and node.shape[-1] == earlier.shape[-1]


def _end_of_tokens(trunk: list[Node], place: int) -> Node:
    """Step back from a transformer's last feature map of its size, to before any final norm."""
    start = place
    while not trunk[start].kind.is_sum:
        start -= 1
    while start < place and trunk[start + 1].op != "LayerNorm":
        start += 1
    return trunk[start]


def _end_of_block(trunk: list[Node], place: int) -> Node:
    """Step back from the last feature map of its size, over what belongs to the block that shrinks it."""
    start = _last_layer(trunk, place)
    first, later = trunk[start], [node for node in trunk[place + 1 :] if node.op != "Pad"]
    if first.kind.is_sum and any(node.op.endswith("Norm") for node in trunk[start : place + 1]):
        return first  # The norm is the next block's, as in ConvNeXt and ResNet v2.
    if first.op != "Convolution" or math.prod(first["kernel"]) > 1 or not later:
        return trunk[place]
    earlier = trunk[_last_layer(trunk, start - 1)]
    if earlier.op == "Concat" and later[0].op == "Pooling" and first is trunk[place]:
        return earlier  # The convolution is DenseNet's transition.
    if first.shape[1] <= first.input_shapes[0][1]:
        return trunk[place]
    if later[0].op == "Convolution" and later[0]["num_group"] > 1:
        return trunk[start - 1]  # It expands the next block, an inverted residual.
    if not _has_hidden_convolution(later):
        return trunk[start - 1]  # It widens the features for the head, as in EfficientNet.
    return trunk[place]


def _has_hidden_convolution(nodes: list[Node]) -> bool:
    """Say whether one has an activation behind it, as in MobileNetV3's head. A classifier has none."""
    convolutions = [place for place, node in enumerate(nodes) if node.op == "Convolution"]
    behind = nodes[convolutions[0] :] if convolutions else []
    return any(node.activation or (node.kind.is_pointwise and not node.kind.is_sum) for node in behind)


def _last_layer(trunk: list[Node], place: int) -> int:
    """Find the last node up to a place that has weights, or that joins branches."""
    while place and not (trunk[place].kind.width or trunk[place].kind.is_sum or trunk[place].op == "Concat"):
        place -= 1
    return place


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
