"""Pads each convolution's channels to whole blocks, and moves channel shuffles into the weights.

MXNet refuses oneDNN's fast kernels for a width such as 58. The added channels are zero, and so are their
weights and their gradients, which keeps them zero under every optimizer.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from zoo.errors import ZooError
from zoo.execution.tuning.channels import (
    Channels,
    FeatureMap,
    Gatherer,
    feature_maps_of,
    fill_their_feature_maps,
    in_blocks,
    is_on_channels,
    laid_out,
    places_of,
)
from zoo.execution.tuning.wide_weights import Widened, WidePosition
from zoo.graph import INPUT, Graph, symbol_of
from zoo.graph.node import Node, Port
from zoo.runtime import Symbol

# An unusual size, by which the batch's axis is known
_BATCH = 11
_MOST_PIECES = 8
_ONE_EACH = "a group for each channel"
# The width of a weight's second axis, and the places on it of each filter's inputs
_Columns = tuple[int, NDArray[np.int64]] | None
_KEEP_ZERO = {
    "Activation": ("relu", "tanh", "softsign"),
    "LeakyReLU": ("leaky", "elu", "prelu"),
    "Pooling": ("max", "avg", "sum"),
}


def widened(graph: Graph, block: int) -> tuple[Graph, Widened]:
    """Give the graph in whole blocks, and its weights' positions. With a ``block`` of 0, nothing changes."""
    if block and any(_is_narrow(node, block) or _groups_of_shuffle(node) for node in graph.operators):
        image_shape = (graph.input_shapes or {})[INPUT][1:]
        with suppress(ZooError):  # A graph for one batch size stays as it is.
            symbol, wide = _Rewriter(Graph(graph.symbol, (_BATCH, *image_shape)), block).result()
            return Graph(symbol, graph.input_shapes), wide
    return graph, Widened()


class _Rewriter:
    """Widens a graph. Each rule takes a node and returns its channels, or None to run it as it is."""

    def __init__(self, graph: Graph, block: int) -> None:
        self._graph, self._block = graph, block
        # Two variables of one name share a weight.
        self._readers = Counter(node.name for node in graph.readers().elements() if node.is_variable)
        self._from_images = graph.computed_from_images()
        self._gatherer = Gatherer(
            next(node for node in graph.nodes if node.is_variable and node.name == INPUT), block
        )
        self._positions: dict[str, WidePosition] = {}
        self._pieces: dict[str, tuple[str, slice]] = {}
        self._channels: dict[Node, Channels] = {}
        self._copies: dict[Node, Node] = {}

    def result(self) -> tuple[Symbol, Widened]:
        rules: dict[str, Callable[[Node], Channels | None]] = {
            "Convolution": self._convolution,
            "BatchNorm": self._batch_norm,
            "Concat": self._concat,
            "slice_axis": self._slice,
            "Reshape": self._shuffle,
            "elemwise_add": self._sum,
            **dict.fromkeys(_KEEP_ZERO, self._each_channel_alone),
        }
        for node in self._graph.nodes:
            channels = None
            if node.op in rules and self._is_feature_map(node):
                channels = rules[node.op](node)
            if channels:
                self._channels[node] = channels
            else:
                self._copy(node)
        heads = [self._exact(port) for port in self._graph.heads]
        symbol = symbol_of(heads, self._gatherer.nodes)  # It leaves out what nothing reads.
        constants = self._gatherer.constants
        used = {name: constants[name] for name in symbol.list_inputs() if name in constants}
        return symbol, Widened(used, self._positions, self._pieces)

    def _convolution(self, node: Node) -> Channels | None:
        source = self._input(node)
        if not source or not self._owns_its_weights(node):
            return None
        filters, groups = node.shape[1], node["num_group"]
        if 1 < groups == filters == len(source):
            return self._channelwise(node)
        parts = self._input_of_each_group(node, source, groups)
        pieces = [part[0].feature_map for part in parts]
        group, member = np.divmod(np.arange(filters), filters // groups)
        room, input_room = in_blocks(filters // groups, self._block), len(pieces) * pieces[0].width // groups
        columns = np.reshape([places_of(part) for part in parts], (groups, -1))[group] % input_room
        widths = [groups * room // len(pieces)] * len(pieces)
        node = node.changed(num_group=groups // len(pieces))
        return self._layer(node, pieces, widths, (group * room + member).tolist(), (input_room, columns))

    def _input_of_each_group(self, node: Node, source: Channels, groups: int) -> list[Channels]:
        """Gather a convolution's input: one feature map for all groups, or one for each of a few.

        oneDNN's fast kernel for 1x1 takes no groups, so each of a few becomes a layer.
        """
        size = len(source) // groups
        if 1 < groups <= _MOST_PIECES and node["kernel"] == (1, 1) and size >= self._block:
            parts = [
                self._gatherer.in_groups(source[at : at + size], 1) for at in range(0, len(source), size)
            ]
            if len({part[0].feature_map.width for part in parts}) == 1:
                return parts
        return [self._gatherer.in_groups(source, groups)]

    def _batch_norm(self, node: Node) -> Channels | None:
        if not is_on_channels(node) or node["eps"] < 1e-20:  # The padding would be divided by zero.
            return None
        return self._channelwise(node)

    def _each_channel_alone(self, node: Node) -> Channels | None:
        kind = node.activation or node["pool_type"]
        return self._channelwise(node) if kind in _KEEP_ZERO[node.op] else None

    def _channelwise(self, node: Node) -> Channels | None:
        source = self._input(node)
        if not source or not self._owns_its_weights(node):
            return None
        if any(weight.shape[0] != len(source) for weight, _ in node.inputs[1:]):
            return None
        pieces = feature_maps_of(source)
        are_whole_blocks = all(in_blocks(one.width, self._block) == one.width for one in pieces)
        is_ragged = node.op == "Convolution" and not are_whole_blocks
        if is_ragged or len(pieces) > _MOST_PIECES + 1 or not fill_their_feature_maps(source):
            source = self._gatherer.in_groups(source, 1)
            pieces = feature_maps_of(source)
        if node.op == "Convolution":
            node = node.changed(num_group=_ONE_EACH)
        return self._layer(node, pieces, [one.width for one in pieces], places_of(source))

    def _sum(self, node: Node) -> Channels | None:
        one, other = self._input(node, 0), self._input(node, 1)
        if not one or not other:
            return None
        # The newer is a branch's last layer, whose layout the next branch's is likely to share.
        older, newer = sorted((one, other), key=lambda channels: feature_maps_of(channels)[0].age)
        if not fill_their_feature_maps(newer):
            return None
        pieces = feature_maps_of(newer)
        ports = []
        for number, port in enumerate(self._gatherer.like(older, newer)):
            name = _piece(node.name, number, len(pieces))
            ports.append(self._emit(replace(node, name=name, inputs=(port, pieces[number].port))))
        return laid_out(ports, [whole.width for whole in pieces], places_of(newer))

    def _concat(self, node: Node) -> Channels | None:
        parts = [self._input(node, slot) for slot in range(len(node.inputs))]
        if node["dim"] != 1 or not all(parts):
            return None
        return sum(filter(None, parts), ())

    def _slice(self, node: Node) -> Channels | None:
        source = self._input(node)
        if not source or node["axis"] != 1:
            return None
        return source[node["begin"] :][: node.shape[1]]

    def _shuffle(self, node: Node) -> Channels | None:
        groups = _groups_of_shuffle(node)
        source = groups and self._input(node.input(0).input(0))
        if not source:
            return None
        order = np.arange(len(source)).reshape(groups, -1).T
        return tuple(source[index] for index in order.flat)

    def _layer(
        self,
        node: Node,
        sources: list[FeatureMap],
        widths: list[int],
        places: list[int],
        columns: _Columns = None,
    ) -> Channels:
        """Emit the node once for each source, with the rows of its weights at ``places``."""
        weights = [self._placed(weight, widths, places, columns) for weight, _ in node.inputs[1:]]
        ports = []
        for number, (source, width) in enumerate(zip(sources, widths, strict=True)):
            attrs = dict(node.attrs)
            if node.op == "Convolution":
                attrs["num_filter"] = str(width)
            if attrs.get("num_group") == _ONE_EACH:
                attrs["num_group"] = str(width)
            inputs = source.port, *((variables[number], 0) for variables in weights)
            ports.append(self._emit(Node(_piece(node.name, number, len(widths)), node.op, attrs, inputs)))
        return laid_out(ports, widths, places)

    def _placed(self, weight: Node, widths: list[int], places: list[int], columns: _Columns) -> list[Node]:
        """Make a variable for each piece of the layer."""
        shape, rows = weight.shape, np.array(places)
        row_shape, index = shape[1:], [rows]
        if columns and len(shape) > 1:
            row_shape, index = (columns[0], *shape[2:]), [rows[:, None], columns[1]]
        wide_shape = sum(widths), *row_shape
        is_in_order = all((np.diff(one) == 1).all() for one in (rows, *index))
        if wide_shape != shape or not is_in_order:
            self._positions[weight.name] = WidePosition(shape, wide_shape, tuple(index))
        names = [_piece(weight.name, number, len(widths)) for number in range(len(widths))]
        if len(names) > 1:
            for name, bounds in zip(names, pairwise(accumulate(widths, initial=0)), strict=True):
                self._pieces[name] = weight.name, slice(*bounds)
        return [
            Node(name, "null", weight.attrs | {"__shape__": str((width, *row_shape))}, ())
            for name, width in zip(names, widths, strict=True)
        ]

    def _copy(self, node: Node) -> None:
        copy = node if node.is_variable else replace(node, inputs=tuple(map(self._exact, node.inputs)))
        self._copies[node] = self._emit(copy)[0]
        if self._is_feature_map(node):
            self._channels[node] = laid_out([(copy, 0)], [node.shape[1]], range(node.shape[1]))

    def _emit(self, node: Node) -> Port:
        self._gatherer.nodes.append(node)
        return node, 0

    def _exact(self, port: Port) -> Port:
        node, output = port
        if node in self._copies:
            return self._copies[node], output
        return self._gatherer.in_order(self._channels[node])

    def _input(self, node: Node, slot: int = 0) -> Channels | None:
        source, output = node.inputs[slot]
        return None if output else self._channels.get(source)

    def _is_feature_map(self, node: Node) -> bool:
        shape = node.shape
        has_other_layout = "layout" in node.kind.settings and node["layout"] != "NCHW"
        return len(shape) == 4 and not has_other_layout and shape[0] == _BATCH and node in self._from_images

    def _owns_its_weights(self, node: Node) -> bool:
        return all(weight.is_variable and self._readers[weight.name] == 1 for weight, _ in node.inputs[1:])


def _piece(name: str, number: int, count: int) -> str:
    return name if count == 1 else f"{name}[{number}]"


def _is_narrow(node: Node, block: int) -> bool:
    if node.op != "Convolution":
        return False
    filters, groups = node["num_filter"], node["num_group"]
    width = filters if filters == groups else filters // groups
    return in_blocks(width, block) != width


def _groups_of_shuffle(node: Node) -> int:
    """Give the groups of the ``channel_shuffle`` that the node ends, or 0."""
    if _numbers(node, "Reshape", "shape") != (0, -3, -2):
        return 0
    if _numbers(node.input(0), "transpose", "axes") != (0, 2, 1, 3, 4):
        return 0
    match _numbers(node.input(0).input(0), "Reshape", "shape"):
        case [0, -4, groups, -1, -2]:
            return groups
    return 0


def _numbers(node: Node, op: str, key: str) -> tuple[int, ...]:
    is_reversed = node.op == "Reshape" and node["reverse"]
    if node.op != op or is_reversed:
        return ()
    return node[key]
