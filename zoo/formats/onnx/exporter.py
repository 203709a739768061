"""A model as an ONNX file."""

import json
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from zoo.card import CARD_KEY, Card
from zoo.formats import limits
from zoo.formats.onnx.builder import OnnxBuilder
from zoo.formats.onnx.write_layers import LAYERS
from zoo.formats.onnx.write_tensors import TENSORS
from zoo.graph import INPUT, Arrays, Graph
from zoo.graph.normalization import normalization
from zoo.graph.translation import translate_each
from zoo.runtime import Symbol

OPSET, _IR_VERSION = 21, 10
MULTIPLIERS_KEY = "symbol_zoo.multipliers"
WRITERS = LAYERS | TENSORS


def to_onnx(symbol: Symbol, arrays: Arrays, card: Card, preprocess: bool) -> Any:
    """Build the ONNX model. Values keep the names of their layers, and initializers those of the weights."""
    limits.check_protobuf_size(arrays, card.name, "one ONNX file")
    graph, images = Graph(symbol, (2, *card.input_shape)), INPUT
    if preprocess:
        images = "preprocess/images" if any(node.name == "images" for node in graph.nodes) else "images"
        first, constants = normalization(card, images)
        graph, arrays = Graph(symbol(**{INPUT: first.symbol}), first.input_shapes), arrays | constants
    image_shape = (graph.input_shapes or {})[images][1:]
    builder = OnnxBuilder(graph, Graph(graph.symbol, {images: (3, *image_shape)}))
    translate_each(graph, WRITERS, builder.write, "ONNX")
    source = _value(images, (-1, *image_shape), TensorProto.UINT8 if preprocess else TensorProto.FLOAT)
    head, slot = graph.heads[0]
    result = _result_name(builder, builder.names[head][slot], "logits" if card.classes else "output")
    output = _value(result, builder.free_shape(head, slot))
    arrays = arrays | {name: np.ones_like(arrays[name]) for name in graph.fixed_gammas() if name in arrays}
    read = {name for node in builder.nodes for name in node.input}
    initializers = [numpy_helper.from_array(array, name) for name, array in arrays.items() if name in read]
    model = helper.make_model(
        helper.make_graph(builder.nodes, card.name or "model", [source], [output], initializers),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="symbol-zoo",
    )
    metadata = {CARD_KEY: json.dumps(card.to_json()), MULTIPLIERS_KEY: _multipliers(symbol)}
    helper.set_model_props(model, metadata)
    return model


def _result_name(builder: OnnxBuilder, result: str, usual: str) -> str:
    if usual in builder.taken:
        return result
    builder.nodes.append(helper.make_node("Identity", [result], [usual], name=usual))
    return usual


def _value(name: str, shape: tuple[int, ...], kind: int = TensorProto.FLOAT) -> Any:
    return helper.make_tensor_value_info(name, kind, ["batch" if size == -1 else size for size in shape])


def _multipliers(symbol: Symbol) -> str:
    """List each parameter's (lr_mult, wd_mult) unless both are 1. ONNX cannot say that one is frozen."""
    graph = Graph(symbol)
    trainable, statistics = set(graph.trainable()), {INPUT, *symbol.list_auxiliary_states()}
    pairs = {
        node.name: (node.multiplier("lr_mult") if node in trainable else 0.0, node.multiplier("wd_mult"))
        for node in graph.nodes
        if node.is_variable and node.name not in statistics
    }
    return json.dumps({name: pair for name, pair in pairs.items() if pair != (1, 1)})
