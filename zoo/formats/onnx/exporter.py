"""A model as an ONNX file."""

import json
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from zoo.card import CARD_KEY, Card
from zoo.card.class_names import listed
from zoo.errors import ZooError
from zoo.formats import limits
from zoo.formats.onnx.builder import OnnxBuilder
from zoo.formats.onnx.write_layers import GRID_SAMPLE_OPSET, LAYER_NORM_OPSET, LAYERS
from zoo.formats.onnx.write_tensors import TENSORS
from zoo.graph import INPUT, Arrays, Graph
from zoo.graph.normalization import normalization
from zoo.graph.translation import translate_each
from zoo.runtime import Symbol

OPSETS = range(11, 22)
MULTIPLIERS_KEY = "symbol_zoo.multipliers"
WRITERS = LAYERS | TENSORS
_SAMPLERS = ("BilinearSampler", "SpatialTransformer")


def lowest_opset(symbol: Symbol) -> int:
    """Give the first opset in which LayerNorm stays one operator, and every other layer can be written."""
    operators = {node.op for node in Graph(symbol).operators}
    if "LayerNorm" in operators:
        return LAYER_NORM_OPSET
    if operators.intersection(_SAMPLERS):
        return GRID_SAMPLE_OPSET
    return OPSETS[0]


def to_onnx(
    symbol: Symbol,
    arrays: Arrays,
    card: Card,
    *,
    opset: int | None = None,
    batch_size: int | None = None,
    half: bool = False,
) -> Any:
    """Build the ONNX model. Values keep the names of their layers, and initializers those of the weights.

    With ``half``, the weights and all between the input and the output are float16.
    """
    limits.check_protobuf_size(arrays, card.name, "one ONNX file")
    opset = opset or lowest_opset(symbol)
    graph = Graph(symbol, (batch_size or 2, *card.input_shape))
    _check_opset(graph, opset)
    builder = OnnxBuilder(graph, Graph(symbol, (batch_size or 3, *card.input_shape)), opset, half)
    fed = builder.narrowed(INPUT)
    builder.names |= {node: [fed] for node in graph.nodes if node.is_variable and node.name == INPUT}
    translate_each(graph, WRITERS, builder.write, "ONNX")
    outputs = []
    for (head, slot), name in zip(graph.heads, _output_names(card, len(graph.heads)), strict=True):
        result = _result_name(builder, builder.widened(builder.names[head][slot]), name)
        outputs.append(_value(result, builder.free_shape(head, slot)))
    arrays = arrays | {name: np.ones_like(arrays[name]) for name in graph.fixed_gammas() if name in arrays}
    body = helper.make_graph(
        builder.nodes,
        card.name or "model",
        [_value(INPUT, (batch_size or -1, *card.input_shape))],
        outputs,
        _initializers(builder, arrays),
    )
    model = helper.make_model_gen_version(
        body, opset_imports=[helper.make_opsetid("", opset)], producer_name="symbol-zoo"
    )
    metadata = {CARD_KEY: json.dumps(card.to_json()), MULTIPLIERS_KEY: _multipliers(symbol)}
    helper.set_model_props(model, metadata)
    return model


def add_preprocessing(model: Any, card: Card) -> None:
    """Make an export take uint8 NHWC RGB images. The steps are in float32, whatever follows them."""
    body = model.graph
    taken = {one.name for one in body.initializer}.union(*(node.output for node in body.node))
    images = "preprocess/images" if "images" in taken else "images"
    steps, constants = normalization(card, images)
    builder = OnnxBuilder(steps, steps, model.opset_import[0].version)
    translate_each(steps, WRITERS, builder.write, "ONNX")
    for node in reversed(builder.nodes):
        body.node.insert(0, node)
    body.initializer.extend(_initializers(builder, constants))
    channels, height, width = card.input_shape
    batch_size = fixed_batch_size(model) or -1
    body.input[0].CopyFrom(_value(images, (batch_size, height, width, channels), TensorProto.UINT8))


def fixed_batch_size(model: Any) -> int | None:
    """Give the batch size that a graph's input states, if it states one."""
    sizes = [axis.dim_value for one in model.graph.input[:1] for axis in one.type.tensor_type.shape.dim]
    return sizes[0] if sizes and sizes[0] > 0 else None


def _check_opset(graph: Graph, opset: int) -> None:
    if opset not in OPSETS:
        raise ZooError(f"Opset {opset} cannot be written. Ask for one from {OPSETS[0]} to {OPSETS[-1]}.")
    samplers = [node.name for node in graph.operators if node.op in _SAMPLERS]
    if samplers and opset < GRID_SAMPLE_OPSET:
        raise ZooError(
            f"Opset {opset} has no GridSample, which {listed(samplers)} needs. "
            f"Ask for opset {GRID_SAMPLE_OPSET} or later."
        )


def _initializers(builder: OnnxBuilder, arrays: Arrays) -> list[Any]:
    read = {name for node in builder.nodes for name in node.input}
    initializers = []
    for name, array in arrays.items():
        if name in read:
            dtype = "f4" if name in builder.unrounded else builder.floats
            initializers.append(numpy_helper.from_array(np.asarray(array, dtype), name))
    return initializers


def _output_names(card: Card, count: int) -> list[str]:
    if card.classes:
        return ["logits", "novelty"][:count]
    if count == 1:
        return ["output"]
    return [f"stage_{number + 1}" for number in range(count)]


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
