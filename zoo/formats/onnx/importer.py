"""Imports an ONNX file: finds its input and its output, and reads the metadata of the zoo's own exports."""

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import inliner

from zoo.card import CARD_KEY, Card, ImageShape
from zoo.card.class_names import listed
from zoo.errors import ZooError, suggest
from zoo.formats import limits
from zoo.formats.imported import Imported, Request, first_fitting
from zoo.formats.onnx.call import Variables
from zoo.formats.onnx.cleanup import drop_nan_guards, sort_nodes
from zoo.formats.onnx.exporter import MULTIPLIERS_KEY, fixed_batch_size
from zoo.formats.onnx.read_arithmetic import FLOATS
from zoo.formats.onnx.reader import OnnxReader, needed_nodes, opset_of
from zoo.formats.onnx.values import OnnxTensor
from zoo.graph import INPUT, Shape
from zoo.graph.heads import before_probabilities
from zoo.runtime import Symbol, mx
from zoo.system.storage import reading

OLDEST_OPSET = 7


@dataclass(frozen=True)
class OnnxInput:
    """The input that the file declares. A size of 0 is free."""

    name: str
    sizes: Shape

    @property
    def has_channels_last(self) -> bool:
        return len(self.sizes) == 4 and self.sizes[3] in (1, 3) and self.sizes[1] not in (1, 3)

    @property
    def image_sizes(self) -> Shape:
        if len(self.sizes) == 3:  # Grey images, without an axis for their channel
            return 1, *self.sizes[1:]
        if self.has_channels_last:
            return self.sizes[3], *self.sizes[1:3]
        return self.sizes[1:]

    def laid_out(self, batch: Any) -> Any:
        """Lay NCHW images out as the file takes them."""
        if len(self.sizes) == 2:
            return batch.reshape(len(batch), -1)
        if len(self.sizes) == 3:
            return batch[:, 0]
        if self.has_channels_last:
            return batch.transpose(0, 2, 3, 1)
        return batch


@dataclass(frozen=True)
class Translation:
    imported: Imported
    model: Any
    source: OnnxInput
    # By their names in the file and in its order, up to the output
    tensors: dict[str, OnnxTensor]


def import_onnx(path: Path, request: Request) -> Imported:
    return translate(path, request).imported


def read_export(path: Path) -> tuple[Any, Card]:
    """Read one of the zoo's own files as it is."""
    model = _load(path)
    card, _ = _own_metadata(model, path)
    if not card:
        raise ZooError(f"{path} has lost its model card. Export it again.")
    return model, card


def translate(path: Path, request: Request) -> Translation:
    if request.weights:
        raise ZooError(f"{path} holds its own weights. Leave the weights out.")
    model = _load(path)
    card, multipliers = _own_metadata(model, path)
    if card and card.classes:  # Any further output follows from the model card.
        del model.graph.output[1:]
    output = _output_name(model.graph, request.output, path)
    if card:
        source = OnnxInput(INPUT, (fixed_batch_size(model) or 0, *card.input_shape))
    else:
        source = _input(model.graph, output, path)

    def attempt(shape: ImageShape) -> Translation:
        limits.check_tensor(f"The input of {path}", shape)
        variables = Variables(multipliers)
        reader = OnnxReader(model, str(path), variables, source.sizes[0] or None)
        (last,) = reader.read({source.name: _fed(source, shape, path)}, [output])
        symbol, task = last.symbol, None
        if not card and request.output is None:
            symbol, task = before_probabilities(symbol, shape)
        nodes, _ = needed_nodes(model.graph, [output], [source.name])
        tensors = _tensors_up_to(symbol, nodes, reader)
        if not tensors:
            raise ZooError(f"{path} computes nothing from its input. Check the file and output=.")
        arrays = {name: variables.arrays[name] for name in symbol.list_inputs() if name != INPUT}
        imported = Imported(symbol, arrays, shape, "onnx", task=task)
        if card:
            imported = replace(imported, preprocess=card.preprocess, card=card)
        else:
            imported = _with_others_metadata(imported, model)
        return Translation(imported, model, source, tensors)

    stated = source.image_sizes
    if request.input_shape or (len(stated) == 3 and all(stated)):
        return attempt(request.input_shape or (stated[0], stated[1], stated[2]))
    if len(stated) == 3 and stated[0]:
        return first_fitting(path, attempt, channels=stated[:1])
    return first_fitting(path, attempt)


def _tensors_up_to(symbol: Symbol, nodes: list[Any], reader: OnnxReader) -> dict[str, OnnxTensor]:
    """List what the nodes compute from the images, as far as ``symbol``. Nothing, if none computes that."""
    tensors = {}
    for name in (name for node in nodes for name in node.output):
        if isinstance(tensor := reader.values.get(name), OnnxTensor):
            tensors[name] = tensor
            if tensor.symbol.name == symbol.name:
                return tensors
    return {}


def _load(path: Path) -> Any:
    try:
        with reading(path):
            model = onnx.load(path, format="protobuf")
        if model.functions:
            model = inliner.inline_local_functions(model)
    except DecodeError as error:
        raise ZooError(f"{path} is not a whole ONNX file. Copy or export it again.") from error
    except (onnx.checker.ValidationError, ValueError, RuntimeError) as error:
        reason = str(error).rstrip(".")
        raise ZooError(f"Cannot read {path}: {reason}. Keep its data files beside it.") from error
    if not model.graph.node or not model.graph.output or not all(node.output for node in model.graph.node):
        raise ZooError(f"{path} holds no ONNX graph. Copy or export it again.")
    if not all(isinstance(name, str) for name in _names(model.graph)):  # Protobuf's way with bad UTF-8
        raise ZooError(f"{path} is damaged: a name in it is not text. Copy or export it again.")
    opset, newest = opset_of(model), onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opset <= newest:
        raise ZooError(
            f"{path} has opset {opset}, and {OLDEST_OPSET} to {newest} can be read. "
            "Convert it with onnx.version_converter, or upgrade onnx."
        )
    limits.check_layer_count(len(model.graph.node), path)
    sort_nodes(model.graph, path)
    drop_nan_guards(model.graph)
    return model


def _names(graph: Any) -> Iterator[Any]:
    yield from (one.name for one in (*graph.input, *graph.output, *graph.initializer))
    for node in graph.node:
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        yield from (one.name for one in node.attribute)


def _own_metadata(model: Any, path: Path) -> tuple[Card | None, dict[str, list[float]] | None]:
    """Read the model card and the multipliers of one of the zoo's own exports.

    Another tool may have edited the graph and kept the metadata.
    """
    stated = {one.key: one.value for one in model.metadata_props}
    names = {one.name for one in model.graph.input}
    names.update(name for node in model.graph.node for name in node.output)
    if CARD_KEY not in stated or INPUT not in names:
        return None, None
    try:
        pairs = json.loads(stated[MULTIPLIERS_KEY])
        multipliers = {name: [float(lr_mult), float(wd_mult)] for name, (lr_mult, wd_mult) in pairs.items()}
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise ZooError(f"The metadata of {path} is damaged ({error!r}). Export it again.") from error
    return Card.parse(stated[CARD_KEY], f"The model card in {path}"), multipliers


def _with_others_metadata(imported: Imported, model: Any) -> Imported:
    """Read Ultralytics' class names, and the order of the channels as ONNX's own image metadata has it."""
    stated = {one.key: one.value for one in model.metadata_props}
    if stated.get("Image.BitmapPixelFormat", "").lower() == "bgr8":
        imported = replace(imported, unstated=replace(imported.unstated, channel_order="bgr"))
    with suppress(SyntaxError, ValueError, TypeError, AttributeError, RecursionError):
        names = ast.literal_eval(stated.get("names", "{}"))
        return replace(imported, class_names={int(number): str(name) for number, name in names.items()})
    return imported


def _output_name(graph: Any, wanted: str | int | None, path: Path) -> str:
    """Find the value to end at. ``wanted`` names a value or a node."""
    outputs = [one.name for one in graph.output]
    if wanted is None:
        if len(outputs) > 1:
            raise ZooError(f"{path} has {len(outputs)} outputs ({listed(outputs)}). Choose one with output=.")
        return outputs[0]
    named = [node for node in graph.node if node.name]
    names = {name: node.output[0] for node in named for name in (node.name.strip("/"), node.name) if name}
    names |= {name: name for node in graph.node for name in node.output}
    if str(wanted) not in names:
        raise ZooError(f"{path} has no layer {wanted!r}. {suggest(str(wanted), names)}")
    return names[str(wanted)]


def _input(graph: Any, output: str, path: Path) -> OnnxInput:
    read = needed_nodes(graph, [output], ())[1] - {one.name for one in graph.initializer}
    inputs = [one for one in graph.input if one.name in read]
    if len(inputs) != 1:
        names = listed([one.name for one in inputs])
        raise ZooError(
            f"{path} has {len(inputs)} inputs ({names}), and a model takes one. Export it for images alone."
        )
    described = inputs[0].type.tensor_type
    sizes = tuple(max(0, one.dim_value) for one in described.shape.dim) or (0,) * 4
    if described.elem_type not in FLOATS or len(sizes) not in (2, 3, 4):
        kind = onnx.TensorProto.DataType.Name(described.elem_type)
        raise ZooError(
            f"{path} takes {kind} on {len(sizes)} axes. Export it for a batch of images, as floats."
        )
    return OnnxInput(inputs[0].name, sizes)


def _fed(source: OnnxInput, shape: ImageShape, path: Path) -> OnnxTensor:
    """Lay the model's NCHW input out as the file takes it."""
    batch, data = source.sizes[0] or 2, mx.sym.var(INPUT)
    sizes = source.laid_out(np.empty((1, *shape), bool)).shape[1:]
    shapes = (batch, *sizes), (2 * batch + 1, *sizes)
    if len(source.sizes) == 2:
        if source.sizes[1] not in (0, sizes[0]):
            raise ZooError(f"{path} takes {source.sizes[1]} numbers, and {shape} has {sizes[0]}.")
        return OnnxTensor(mx.sym.flatten(data, name="data_flat"), shapes)
    if len(source.sizes) == 3:
        if shape[0] != 1:
            raise ZooError(f"{path} takes grey images, as (N, H, W). Pass an input shape with 1 channel.")
        return OnnxTensor(mx.sym.squeeze(data, axis=1, name="data_grey"), shapes)
    if source.has_channels_last:
        data = mx.sym.transpose(data, (0, 2, 3, 1), name="data_nhwc")
    return OnnxTensor(data, shapes)
