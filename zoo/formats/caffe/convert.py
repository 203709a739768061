"""Turns a Caffe definition into a symbol, one layer after another."""

import difflib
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
    blobs, layers = {wiring.input: data}, []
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
        layers += [layer, layer.scale] if layer.scale else [layer]
    owners = _owners(layers, definition.source)
    return ConvertedNet(_with_one_variable_a_name(blobs[wiring.output].symbol, owners), layers, owners)


def refuse_unsupported(definition: Definition, wiring: Wiring) -> None:
    problems = []
    for entry in filter(None, [wiring.input[0], *wiring.layers]):
        if wiring.reads[entry] and entry.message.type not in CONVERTERS:
            near = difflib.get_close_matches(
                entry.message.type.lower(), {kind.lower() for kind in CONVERTERS}, 1, 1
            )
            remedy = (
                "Check its capitals." if near else "Use zoo.register_layer, or cut before it with output=."
            )
            problems.append(f"{definition.locate(entry)} is not supported. {remedy}")
        elif entry.flaw:
            problems.append(
                f"{definition.source}, {entry.flaw} (layer {entry.message.name!r}). Correct or remove it."
            )
    raise_together(problems)


def _scales_to_merge(wiring: Wiring) -> dict[LayerEntry, LayerEntry]:
    """Find each BatchNorm whose only reader is a Scale by channel, with that Scale."""
    readers = Counter(blob for entry in wiring.layers for blob in wiring.reads[entry])
    merges = {}
    for entry in wiring.layers:
        (source, _), *others = wiring.reads[entry]
        settings = entry.message.scale_param
        by_channel = (
            entry.message.type == "Scale" and not others and (settings.axis, settings.num_axes) == (1, 1)
        )
        after_batch_norm = source and CONVERTERS.get(source.message.type) is weighted.batch_norm
        is_free = source and readers[source, 0] == 1 and not weighted.has_own_scale(source.message)
        if source and by_channel and after_batch_norm and is_free:
            merges[source] = entry
    return merges


def _owners(layers: list[CaffeLayer], source: str) -> dict[str, str]:
    arrays = [array for layer in layers for array in layer.stored]
    shapes = dict(arrays)
    if len(shapes) < len(arrays):
        name = Counter(array.name for array in arrays).most_common(1)[0][0]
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


def _with_one_variable_a_name(symbol: Symbol, owners: dict[str, str]) -> Symbol:
    variables: dict[str, Node] = {}

    def merge(_: Node, node: Node) -> Node:
        name = owners.get(node.name, node.name)
        return variables.setdefault(name, replace(node, name=name)) if node.is_variable else node

    return Graph(symbol).rewritten(merge).symbol
