"""A model as a cfg, its weights and its names."""

import json
import struct
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from zoo.card import Card, MeanImage, Preprocess
from zoo.formats.darknet.activations import ACTIVATIONS
from zoo.formats.darknet.cfg import CARD_COMMENT
from zoo.formats.darknet.draft import DarknetDraft, DraftSection
from zoo.formats.darknet.rewrites import in_darknets_terms
from zoo.formats.darknet.write_layers import WRITERS
from zoo.formats.opencv import THIN_DEPTHWISE
from zoo.formats.plain.layers import Softmax
from zoo.formats.plain.lowering import lowered
from zoo.formats.plain.written import (
    Written,
    comment,
    ends_in_softmax,
    has_thin_depthwise,
    on_one_line,
    opening_comment,
    refuse,
)
from zoo.graph import Arrays
from zoo.graph.node import UnsupportedError
from zoo.graph.translation import Unsupported
from zoo.runtime import Symbol

ORIGINAL, FORK = "pjreddie's Darknet", "AlexeyAB's Darknet"
# Version 0.2.0, with no images seen
_HEADER = struct.pack("<iiiq", 0, 2, 0, 0)
_IGNORED_BY_OPENCV = ("dilation", "stride_x")


def to_darknet(symbol: Symbol, arrays: Arrays, card: Card) -> Written:
    """Write a net that takes RGB from 0 to 1, unless the model subtracts a whole mean image."""
    is_foldable = not isinstance(card.preprocess.mean, MeanImage)
    # A net from Darknet keeps its own sections. Another gets the fork's only if it needs some anyway.
    draft = _drafted(symbol, arrays, card, is_foldable, avoids_fork=card.origin.get("format") != "darknet")
    if draft.avoids_fork and draft.needs_of_the_fork():
        draft = _drafted(symbol, arrays, card, is_foldable, avoids_fork=False)
    additions = draft.needs_of_the_fork()
    needs = f"{FORK}, since it has {', '.join(additions)}" if additions else ORIGINAL
    preprocess = Preprocess() if is_foldable else card.preprocess
    weights = (np.asarray(array, "<f4").tobytes() for section in draft.sections for array in section.arrays)
    text = opening_comment(card, preprocess, needs) + _cfg(card, draft.sections)
    # Without its model card, an import would misread such a net, or lose its licence.
    if card.thresholds or card.licence or not is_foldable:
        stated = replace(card, preprocess=preprocess, origin={}).to_json()
        text += f"\n{CARD_COMMENT}{json.dumps(stated)}\n"
    files = {
        ".cfg": text.encode(),
        ".weights": b"".join([_HEADER, *weights]),
        ".names": "".join(f"{on_one_line(name)}\n" for name in card.classes).encode(),
    }
    ignored = next((f"it ignores {key}" for key in _IGNORED_BY_OPENCV if key in additions), None)
    if has_thin_depthwise(list(draft.places)):
        ignored = THIN_DEPTHWISE
    return Written(files, needs, preprocess, ignored)


def _drafted(
    symbol: Symbol, arrays: Arrays, card: Card, is_foldable: bool, avoids_fork: bool
) -> DarknetDraft:
    unsupported = Unsupported()
    functions = {name: one for name, one in ACTIVATIONS.items() if not (avoids_fork and name == "relu6")}
    layers = lowered(symbol, arrays, card.input_shape, functions, unsupported)
    layers = in_darknets_terms(layers, card.preprocess if is_foldable else None)
    if ends_in_softmax(card):
        layers.append(Softmax("", [layers[-1]], layers[-1].shape))
    draft = DarknetDraft(layers, avoids_fork)
    for layer in (layer for layer in layers if layer not in draft.places):
        try:
            if type(layer) not in WRITERS:
                raise UnsupportedError
            WRITERS[type(layer)](draft, layer)
        except UnsupportedError as error:
            unsupported.add(type(layer).__name__, error, layer.name)
        draft.places[layer] = len(draft.sections) - 1
    refuse(unsupported, "Darknet")
    return draft


def _cfg(card: Card, sections: Sequence[DraftSection]) -> str:
    channels, height, width = card.input_shape
    net = {"batch": 1, "subdivisions": 1, "height": height, "width": width, "channels": channels}
    lines = []
    for section in (DraftSection("", "net", dict(net), ()), *sections):
        lines += ["\n", comment(section.name) if section.name else "", f"[{section.kind}]\n"]
        lines += [f"{key}={value}\n" for key, value in section.options.items()]
    return "".join(lines)
