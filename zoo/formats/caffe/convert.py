"""Turns a Caffe definition into a symbol, one layer after another."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from zoo.errors import ZooError, raise_together
from zoo.formats.caffe import weighted
from zoo.formats.caffe.layer import CaffeLayer
from zoo.formats.caffe.layers import CONVERTERS
from zoo.formats.caffe.prototxt import Definition, LayerEntry
from zoo.formats.caffe.wiring import Wiring
from zoo.formats.layer import PLACE_NOTE, SCALE_NOTE, Tensor, attach
from zoo.graph import Graph
from zoo.graph.node import Node
from zoo.runtime import Symbol, mx


class ConvertedNet(NamedTuple):
    symbol: Symbol
    layers: list[CaffeLayer]
    # A variable that shares another's storage -> the first variable with that storage
    owners: dict[str, str]


def convert(
    definition: Definition, wiring: Wiring, data: Tensor, adjust: Callable[[CaffeLayer], None] | None = None
) -> ConvertedNet:
    """Build the symbol. ``adjust`` may edit each layer once its input shapes are known."""
    blobs, layers = {wiring.input: data}, list[CaffeLayer]()
    scales = _scales_to_merge(wiring)
    merged = set(scales.values())
    for position, entry in enumerate(entry for entry in wiring.layers if entry not in merged):
        inputs, last = [blobs[blob] for blob in wiring.reads[entry]], scales.get(entry, entry)
        shapes = [tensor.shape for tensor in inputs]
        layer = CaffeLayer(entry.message.name, shapes, entry.message)
        notes = {PLACE_NOTE: str(position)}
        if last is not entry:
            notes[SCALE_NOTE] = last.message.name
            layer.scale = CaffeLayer(layer.name, shapes, last.message)
        try:
            if adjust:
                adjust(layer)
            with mx.AttrScope(**notes):
                outputs = attach(layer, CONVERTERS[entry.message.type], inputs)
            if len(outputs) != len(last.message.top):
                raise ZooError(f"it has {len(last.message.top)} tops. Give it {len(outputs)}.")
        except ZooError as error:
            raise ZooError(f"{definition.locate(entry)}: {error}") from error
        blobs.update(((last, place), output) for place, output in enumerate(outputs))
        layers += filter(None, [layer, layer.scale])
    owners = _owners(layers, definition.source)
    return ConvertedNet(_with_shared_variables(blobs[wiring.output].symbol, owners), layers, owners)


def refuse_unsupported(definition: Definition, wiring: Wiring) -> None:
    problems = []
    for entry in filter(None, [wiring.input[0], *wiring.layers]):
        if wiring.reads[entry] and entry.message.type not in CONVERTERS:
            remedy = "Use zoo.register_layer, or cut before it with output=."
            if entry.message.type.lower() in map(str.lower, CONVERTERS):
                remedy = "Check its capitals."
            problems.append(f"{definition.locate(entry)} is not supported. {remedy}")
        elif entry.error:
            name = entry.message.name
            problems.append(f"{definition.source}, {entry.error} (layer {name!r}). Correct or remove it.")
    raise_together(problems)


def _scales_to_merge(wiring: Wiring) -> dict[LayerEntry, LayerEntry]:
    """Find each BatchNorm whose only reader is a Scale by channel, with that Scale."""
    readers = Counter(blob for entry in wiring.layers for blob in wiring.reads[entry])
    merges = {}
    for entry in wiring.layers:
        (source, _), *others = wiring.reads[entry]
        settings = entry.message.scale_param
        if entry.message.type != "Scale" or others or (settings.axis, settings.num_axes) != (1, 1):
            continue
        if not source or CONVERTERS.get(source.message.type) is not weighted.batch_norm:
            continue
        if readers[source, 0] == 1 and not weighted.has_own_scale(source.message):
            merges[source] = entry
    return merges


def _owners(layers: list[CaffeLayer], source: str) -> dict[str, str]:
    tensors = [tensor for layer in layers for tensor in layer.stored]
    shapes = dict(tensors)
    if len(shapes) < len(tensors):
        name = Counter(tensor.name for tensor in tensors).most_common(1)[0][0]
        raise ZooError(f"{source} has several layers that would own {name}. Give each layer its own name.")
    firsts: dict[str, str] = {}
    owners = {}
    for name, storage in (pair for layer in layers for pair in layer.shared.items()):
        owners[name] = firsts.setdefault(storage, name)
        if shapes[name] != shapes[owners[name]]:
            raise ZooError(
                f"{source} shares {storage!r} between the shapes {shapes[owners[name]]} and {shapes[name]}. "
                "Give them different param names."
            )
    return owners


def _with_shared_variables(symbol: Symbol, owners: dict[str, str]) -> Symbol:
    variables: dict[str, Node] = {}

    def merge(_: Node, node: Node) -> Node:
        if not node.is_variable:
            return node
        name = owners.get(node.name, node.name)
        return variables.setdefault(name, replace(node, name=name))

    return Graph(symbol).rewritten(merge).symbol
