"""Reads ``.caffemodel`` and ``.binaryproto`` files.

Forks give the same field numbers different meanings, so only names, blobs and preprocessing are decoded.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from zoo.card import CARD_KEY, Card
from zoo.errors import ZooError, raise_together
from zoo.formats.caffe.convert import ConvertedNet
from zoo.formats.caffe.schema import message_classes
from zoo.formats.imported import FOR_OTHER_CLASSES
from zoo.graph import Arrays, Shape
from zoo.system.storage import read_file

log = logging.getLogger(__name__)

_MESSAGES = {
    "Net": "1 name bytes; 2 layers V1Layer[]; 100 layer Layer[]",
    "Layer": "1 name bytes; 7 blobs Blob[]; 100 transform_param Transform",
    "V1Layer": "1 layer V0Layer; 4 name bytes; 6 blobs Blob[]; 11 data_param OldTransform;"
    "36 transform_param Transform",
    "V0Layer": "1 name bytes; 50 blobs Blob[]",
    "Blob": "1 num int32; 2 channels int32; 3 height int32; 4 width int32; 5 data float[]; 7 shape BlobShape;"
    "8 double_data double[]; 10 raw_data_type int32; 12 raw_data bytes",
    "BlobShape": "1 dim int64[]",
    "Transform": "1 scale float = 1; 3 crop_size uint32; 4 mean_file string; 5 mean_value float[]",
    "OldTransform": "2 scale float = 1; 3 mean_file string; 5 crop_size uint32",
}
_CLASSES = message_classes(_MESSAGES, {})
# The name of a net that the zoo has written starts so, and goes on with its model card.
CARD_MARK = f"{CARD_KEY} "
# NVCaffe stores plain bytes, of one of these types.
_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}
_LEGACY_DIMS = ("num", "channels", "height", "width")
# The field of a layer in the net -> the field of the name in that layer
_NAME_FIELDS = {100: 1, 2: 4}


@dataclass(frozen=True)
class Caffemodel:
    path: Path
    blobs: dict[str, Any]
    # The preprocessing of the training net's data layer, if the file has one
    transform: Any
    card: Card | None = None

    def arrays_for(self, converted: ConvertedNet, partial: bool) -> Arrays:
        """Read the weights of the converted layers. With ``partial``, the file may lack some layers."""
        arrays: Arrays = {}
        problems = []
        for layer in converted.layers:
            name, shapes = layer.message.name, [array.shape for array in layer.stored]
            blobs = self.blobs.get(name, [])
            if not shapes or (partial and not blobs):
                continue
            problem = _mismatch(blobs, shapes)
            if problem:
                problems.append(f"Layer {name!r} needs {_listed(shapes)}, but {self.path} {problem}")
                continue
            pairs = zip(layer.stored, blobs, strict=True)
            loaded = {one.name: _values(blob).reshape(one.shape) for one, blob in pairs}
            for edit in layer.after_loading:
                edit(loaded)
            arrays.update((converted.owners.get(key, key), array) for key, array in loaded.items())
        raise_together(problems)
        return arrays

    def input_channels(self, layers: list[Any]) -> int | None:
        """Count the channels that the first convolution reads, going by its stored weight."""
        for layer in layers:
            shape = self._weight_shape(layer)
            if layer.type == "Convolution" and len(shape) == 4:
                return shape[1] * layer.convolution_param.group
        return None

    def outputs_of(self, layer: Any) -> int | None:
        """Count a dense layer's outputs, going by its stored weight."""
        shape = self._weight_shape(layer)
        return shape[-2] if len(shape) > 1 else None

    def _weight_shape(self, layer: Any) -> Shape:
        return _shape(self.blobs[layer.name][0]) if layer.name in self.blobs else ()

    def match_nvcaffe(self, batch_norms: list[Any]) -> None:
        """Put the five blobs of each of these layers into the order of NVCaffe 0.16, and set scale_bias.

        Until 0.15, as in DIGITS, every BatchNorm held a scale, a bias, the mean, the variance and a number.
        """
        layers = [one for one in batch_norms if len(self.blobs.get(one.name, ())) == 5]
        if any(_values(self.blobs[one.name][2]).size > 1 for one in layers):
            for layer in layers:
                scale, bias, *rest = self.blobs[layer.name]
                self.blobs[layer.name] = [*rest, scale, bias]
                layer.batch_norm_param.scale_bias = True

    def warn_of_surplus(self, defined: set[str]) -> None:
        """Warn of weights without a layer. Training nets often have heads that the deploy file leaves out."""
        unused = [name for name in self.blobs if name not in defined]
        surplus = "; ".join(f"{name} ({_listed(map(_shape, self.blobs[name]))})" for name in unused)
        if surplus:
            log.warning(f"{self.path} has weights for layers that the definition lacks: {surplus}.")


def read_caffemodel(path: Path) -> Caffemodel:
    content = read_file(path)
    try:
        net = _CLASSES["Net"].FromString(content)
    except DecodeError as error:
        raise ZooError(f"{path} {_damage(memoryview(content))}. Download or copy it again.") from error
    layers = [*net.layer, *(old.layer if old.HasField("layer") else old for old in net.layers)]
    blobs = {layer.name.decode(errors="replace"): layer.blobs for layer in layers if layer.blobs}
    if not blobs:
        raise ZooError(f"{path} holds no Caffe weights. Pass a .caffemodel.")
    transforms = [layer.transform_param for layer in (*net.layer, *net.layers)]
    transforms += [old.data_param for old in net.layers]
    before, _, stated = net.name.partition(CARD_MARK.encode())
    card = Card.parse(stated, f"The model card in {path}") if stated and not before else None
    return Caffemodel(path, blobs, next((one for one in transforms if one.ListFields()), None), card)


def read_mean(path: Path) -> NDArray[np.float32]:
    """Read a ``mean.binaryproto`` as (channels, height, width)."""
    try:
        blob = _CLASSES["Blob"].FromString(read_file(path))
        shape = _shape(blob)
        return _values(blob).reshape((1,) * (3 - len(shape)) + shape[-3:])
    except (DecodeError, ValueError) as error:
        raise ZooError(f"{path} is not a whole mean.binaryproto. Copy it again, or pass numbers.") from error


def _shape(blob: Any) -> Shape:
    if any(map(blob.HasField, _LEGACY_DIMS)):
        return tuple(getattr(blob, name) for name in _LEGACY_DIMS)
    return tuple(blob.shape.dim)


def _values(blob: Any) -> NDArray[np.float32]:
    if blob.raw_data and blob.raw_data_type in _RAW_TYPES and not (blob.double_data or blob.data):
        kind = np.dtype(_RAW_TYPES[blob.raw_data_type])
        return np.frombuffer(blob.raw_data, kind, len(blob.raw_data) // kind.itemsize).astype(np.float32)
    return np.array(blob.double_data or blob.data, np.float32)


def _listed(shapes: Any) -> str:
    return " and ".join("x".join(map(str, shape)) or "1" for shape in shapes)


def _mismatch(blobs: Any, shapes: list[Shape]) -> str | None:
    def fits(stored: Shape, shape: Shape) -> bool:
        """Allow for legacy blobs, which have four dimensions, and for cuDNN's vectors of (1, C, 1, 1)."""
        is_vector = len(shape) == 1 and stored == (1, *shape, 1, 1)
        return is_vector or (1,) * (4 - len(stored)) + stored == (1,) * (4 - len(shape)) + shape

    if not blobs:
        return "has nothing for it. Pass the matching weights, or backbone_only=True to start it afresh."
    stored = _shape(blobs[0])
    if len(blobs) != len(shapes) or not all(map(fits, map(_shape, blobs), shapes)):
        problem = f"has {_listed(map(_shape, blobs))}. Pass the matching weights and input shape."
        inputs = shapes[0][1:]
        if inputs and stored[-len(inputs) :] == inputs and len(blobs) == len(shapes):
            return f"{problem} {FOR_OTHER_CLASSES}"
        return problem
    for blob, shape in zip(blobs, shapes, strict=True):
        count = len(blob.double_data or blob.data) or _values(blob).size
        if count != math.prod(shape):
            return f"holds {count:,} of a blob's {math.prod(shape):,} values. Save it with BVLC Caffe."
    return None


def _damage(content: memoryview) -> str:
    """Find the layer that a truncated file ends in; protobuf only says that something is wrong."""
    for number, declared, body in _fields(content):
        if len(body) < declared and number in _NAME_FIELDS:
            names = (bytes(text) for field, _, text in _fields(body) if field == _NAME_FIELDS[number])
            layer = next(names, b"?")[:80].decode(errors="replace")
            return f"is cut short: layer {layer!r} should have {declared:,} bytes and has {len(body):,}"
    return "is damaged, or is not a caffemodel"


def _fields(content: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """Return the number, declared length and bytes of each leading field that has a length."""
    while content:
        tag, content = _varint(content)
        length, content = _varint(content)
        if tag & 7 == 2:
            yield tag >> 3, length, content[:length]
            content = content[length:]
        elif tag & 7 or not tag:
            return


def _varint(content: memoryview) -> tuple[int, memoryview]:
    size = next((place for place, byte in enumerate(content[:10], 1) if byte < 128), 10)
    return sum((byte & 127) << 7 * place for place, byte in enumerate(content[:size])), content[size:]
