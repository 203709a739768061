"""A model as a prototxt and its caffemodel."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from google.protobuf import text_format

from zoo.card import Card
from zoo.formats import limits
from zoo.formats.caffe.caffemodel import CARD_MARK
from zoo.formats.caffe.draft import Blob, CaffeDraft
from zoo.formats.caffe.rewrites import in_caffes_terms
from zoo.formats.caffe.schema import message_classes
from zoo.formats.caffe.write_layers import SHUFFLE, WRITERS
from zoo.formats.opencv import THIN_DEPTHWISE
from zoo.formats.plain.layers import Convolution, PlainLayer, ResponseNorm, Softmax
from zoo.formats.plain.lowering import lowered
from zoo.formats.plain.written import Written, ends_in_softmax, has_thin_depthwise, opening_comment, refuse
from zoo.graph import Arrays
from zoo.graph.node import UnsupportedError
from zoo.graph.translation import Unsupported
from zoo.runtime import Symbol

STOCK, WITH_SHUFFLE = "stock BVLC Caffe", f"a Caffe with the {SHUFFLE} layer"
# Packed floats have the same bytes as a string, which is far quicker to fill.
_MESSAGES = {
    "Net": "1 name string; 100 layer Layer[]",
    "Layer": "1 name string; 2 type string; 7 blobs Blob[]",
    "Blob": "5 data bytes; 7 shape BlobShape",
    "BlobShape": "1 dim int64[]",
}


def to_caffe(symbol: Symbol, arrays: Arrays, card: Card, stock_layers: bool, batch_size: int) -> Written:
    """Write a deploy net. It takes what ``model(batch)`` takes."""
    limits.check_protobuf_size(arrays, card.name, "a caffemodel")
    unsupported = Unsupported()
    layers = in_caffes_terms(lowered(symbol, arrays, card.input_shape, {}, unsupported))
    if ends_in_softmax(card):
        layers.append(Softmax("prob", [layers[-1]], layers[-1].shape))
    draft = CaffeDraft(layers, stock_layers, batch_size)
    draft.net.name = card.name
    for layer in layers:
        try:
            draft.blobs[layer] = draft.blobs.get(layer) or WRITERS[type(layer)](draft, layer)
        except UnsupportedError as error:
            unsupported.add(type(layer).__name__, error, layer.name)
            draft.blobs[layer] = Blob(layer.name, is_flat=False)
    refuse(unsupported, "Caffe")
    needs = WITH_SHUFFLE if any(layer.type == SHUFFLE for layer in draft.net.layer) else STOCK
    text = opening_comment(card, card.preprocess, needs)
    text += text_format.MessageToString(draft.net, as_utf8=True)
    files = {".prototxt": text.encode(), ".caffemodel": _caffemodel(draft, card)}
    return Written(files, needs, card.preprocess, _why_opencv_errs(layers), bool(draft.arrays))


def _why_opencv_errs(layers: Sequence[PlainLayer]) -> str | None:
    for layer in layers:
        if isinstance(layer, ResponseNorm) and layer.k != 1:
            return "it ignores LRN's k"
        if isinstance(layer, Convolution) and layer.weight.shape[1] == 1 and max(layer.kernel.dilation) > 1:
            return "it pads a dilated depthwise convolution wrongly"
    return THIN_DEPTHWISE if has_thin_depthwise(layers) else None


def _caffemodel(draft: CaffeDraft, card: Card) -> bytes:
    """Write the weights. The net's name, which Caffe does not read from this file, holds the model card."""
    name = CARD_MARK + json.dumps(replace(card, origin={}).to_json())
    net = message_classes(_MESSAGES, {})["Net"](name=name)
    for layer in (layer for layer in draft.net.layer if layer.name in draft.arrays):
        stored = net.layer.add(name=layer.name, type=layer.type)
        for array in draft.arrays[layer.name]:
            stored.blobs.add(shape={"dim": array.shape}, data=np.asarray(array, "<f4").tobytes())
    return net.SerializeToString()
