"""What each value of a graph is while it is being lowered: a constant, or a view of a plain layer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from zoo.formats.layer import as_list
from zoo.formats.plain import moves
from zoo.formats.plain.layers import Array, Input, MapShape, Move, PlainLayer, Pool, Refused
from zoo.graph import INPUT, Arrays, Graph, Shape, symbol_of
from zoo.graph.node import Node, Port, UnsupportedError, variable
from zoo.runtime import mx

# The graph has shapes for two images, so that an operator which mixes them shows.
BATCH = 2


@dataclass(frozen=True)
class View:
    """A layer's values, as they are or moved about. It becomes a layer itself only when one reads it."""

    layer: PlainLayer
    # As a Move's, but for the whole batch and in the graph's own shape
    index: Array | None = None
    name: str = ""
    # Why no layer may read it
    flaw: str | None = None

    def as_move(self) -> Move:
        index = np.asarray(self.index)
        shape = map_shape(index.shape)
        return Move(self.name, [self.layer], shape, index[0].reshape(shape))

    def treats_images_alike(self) -> bool:
        index, size = np.asarray(self.index), np.prod(self.layer.shape)
        return len(index) == BATCH and np.array_equal(np.where(index[0], index[0] + size, 0), index[1])


class Values:
    def __init__(self, graph: Graph, arrays: Arrays) -> None:
        self.layers: list[PlainLayer] = []
        self.views: dict[Port, View] = {}
        self.constants: dict[Port, Array] = {}
        for node in graph.nodes:
            if node.is_variable and node.name == INPUT:
                self.add(node, Input(INPUT, [], map_shape(node.shape)))
            elif node.is_variable:
                self.constants[node, 0] = arrays[node.name]

    def add(self, node: Node, layer: PlainLayer, slot: int = 0) -> None:
        """Make a new layer the value of a node."""
        self.layers.append(layer)
        self.views[node, slot] = View(layer)

    def refuse(self, node: Node) -> None:
        inputs = [self.views[port].layer for port in node.inputs if port in self.views]
        for slot, shape in enumerate(node.shapes):
            channels, height, width = (*shape[1:], 1, 1, 1)[:3]
            self.add(node, Refused(node.name, inputs, (channels, height, width)), slot)

    def view(self, port: Port) -> View:
        if port in self.constants:
            raise UnsupportedError("of a constant")
        view = self.views[port]
        if view.flaw:
            raise UnsupportedError(f"after {view.flaw}")
        return view

    def array(self, node: Node, slot: int) -> Array:
        """Return an input that must not depend on the images, such as a weight."""
        array = self.constants.get(node.inputs[slot])
        if array is None:
            raise UnsupportedError("with weights that depend on the image")
        return array

    def fold(self, node: Node) -> bool:
        """Compute a node if it does not depend on the images' values, and say whether it has."""
        if node.op in ("ones_like", "zeros_like"):
            inputs = [np.zeros(node.shape, np.float32)]
        elif all(port in self.constants for port in node.inputs):
            inputs = [self.constants[port] for port in node.inputs]
        else:
            return False
        self.constants |= {(node, slot): array for slot, array in enumerate(outputs_of(node, inputs))}
        return True

    def move(self, node: Node) -> None:
        """Follow an operator that only moves values, by running it on their places."""
        view, shape = self.view(node.inputs[0]), node.input_shapes[0]
        if isinstance(view.layer, Refused):
            self.refuse(node)
            return
        places = moves.in_order(shape) if view.index is None else view.index
        others = [np.zeros(one) for one in node.input_shapes[1:]]
        for slot, index in enumerate(outputs_of(node, [places.astype(np.float64), *others])):
            moved = self.views[node, slot] = View(view.layer, index.astype(np.int64), node.name)
            is_feature_map = len(index) == BATCH and index.ndim == 4
            if is_feature_map and moves.shuffle_groups(moved.as_move()):
                self.layer((node, slot))  # Now, so that a slice after it stays a layer of its own

    def layer(self, port: Port) -> PlainLayer:
        """Return the layer that holds a value."""
        view = self.view(port)
        if view.index is None or isinstance(view.layer, Refused):
            return view.layer
        move, source = view.as_move(), view.layer
        if not view.treats_images_alike():
            raise UnsupportedError("after a reshape that mixes the images of a batch")
        if move.shape == source.shape and moves.only_reshapes(move):
            return source
        layer: PlainLayer = move
        top_left = moves.cropped(source.shape, 0, 0, move.shape)
        if isinstance(source, Pool) and np.array_equal(move.index, top_left):
            layer = source.cropped(move.shape)
        self.add(port[0], layer, port[1])
        return layer

    def shuffled_layer(self, port: Port) -> tuple[PlainLayer, Array | None]:
        """Return a value's layer. If the value only permutes or reshapes it, also return that index."""
        view = self.view(port)
        if view.index is not None and view.treats_images_alike():
            places = np.sort(view.index[0].ravel())
            if np.array_equal(places, moves.in_order(view.layer.shape).ravel()):
                return view.layer, view.index
        return self.layer(port), None


def outputs_of(node: Node, inputs: Sequence[Array]) -> list[Array]:
    """Run one node by itself."""
    sources = tuple((variable(f"input{slot}"), 0) for slot in range(len(inputs)))
    alone = Node("alone", node.op, node.settings(), sources)
    run = mx.nd.CachedOp(symbol_of([(alone, slot) for slot in range(len(node.shapes))], []))
    results = run(*(mx.nd.array(array, dtype=array.dtype) for array in inputs))
    return [one.asnumpy() for one in as_list(results)]


def map_shape(shape: Shape) -> MapShape:
    if len(shape) not in (2, 4) or shape[0] != BATCH:
        raise UnsupportedError("on anything but a feature map or a vector for each image")
    channels, height, width = (*shape[1:], 1, 1)[:3]
    return channels, height, width
