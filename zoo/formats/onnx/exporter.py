"""A model as an ONNX file."""

import json
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from zoo.card import Card
from zoo.errors import ZooError
from zoo.formats.onnx.builder import Builder
from zoo.formats.onnx.write_layers import LAYERS
from zoo.formats.onnx.write_tensors import TENSORS
from zoo.graph import INPUT, Arrays, Graph
from zoo.graph.program import Operator, from_table, program_of, translate_each
from zoo.runtime import Symbol

OPSET, _IR_VERSION = 21, 10
CARD_KEY, MULTIPLIERS_KEY = "symbol_zoo.card", "symbol_zoo.multipliers"
WRITERS = LAYERS | TENSORS
_MOST_BYTES = (1 << 31) - (16 << 20)


def to_onnx(symbol: Symbol, arrays: Arrays, card: Card, preprocess: bool) -> Any:
    """Values have the names of their layers, and initializers those of the arrays."""
    if sum(array.nbytes for array in arrays.values()) > _MOST_BYTES:
        raise ZooError(
            f"{card.name} is above the 2 GB that one ONNX file can hold. Export a .pt2 file instead."
        )
    program, other = (program_of(symbol, {INPUT: (batch, *card.input_shape)}) for batch in (2, 3))
    graph = Builder(program, other)
    source = _pixels(graph, card) if preprocess else _value(INPUT, (-1, *card.input_shape))
    translate_each(program, lambda operator: _write(graph, operator), "ONNX")
    result = _result_name(graph, program.result, "logits" if card.classes else "output")
    ones = [
        one.inputs[1] for one in program.operators if one.op == "BatchNorm" and one.flag("fix_gamma", True)
    ]
    arrays = arrays | {name: np.ones_like(arrays[name]) for name in ones if name in arrays}
    read = {name for node in graph.nodes for name in node.input}
    initializers = [numpy_helper.from_array(array, name) for name, array in arrays.items() if name in read]
    output = _value(result, graph.free_shape(program.result))
    model = helper.make_model(
        helper.make_graph(graph.nodes, card.name or "model", [source], [output], initializers),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="symbol-zoo",
    )
    helper.set_model_props(
        model, {CARD_KEY: json.dumps(card.to_json()), MULTIPLIERS_KEY: _multipliers(symbol)}
    )
    return model


def _write(graph: Builder, operator: Operator) -> None:
    graph.layer, first = operator.outputs[0], len(graph.nodes)
    results = from_table(WRITERS, operator)(graph, operator, *operator.inputs)
    graph.name_results(operator, results if isinstance(results, list) else [results], first)


def _pixels(graph: Builder, card: Card) -> Any:
    """From uint8 NHWC RGB to the model's input."""
    graph.layer = "preprocess"
    (channels, height, width), (mean, std) = card.input_shape, card.preprocess.mean_and_std()
    name = graph.new_name("images") if "images" in graph.shapes else "images"
    x = graph.add("Transpose", graph.add("Cast", name, to=TensorProto.FLOAT), perm=[0, 3, 1, 2])
    if card.preprocess.channel_order == "bgr":
        x = graph.add("Gather", x, list(range(channels))[::-1], axis=1)
    graph.add("Div", graph.add("Sub", x, mean), std)
    graph.nodes[-1].output[0] = INPUT
    return _value(name, (-1, height, width, channels), TensorProto.UINT8)


def _result_name(graph: Builder, result: str, usual: str) -> str:
    if usual in graph.shapes and usual != result:
        return result
    if usual != result:
        graph.nodes.append(helper.make_node("Identity", [result], [usual], name=usual))
    return usual


def _value(name: str, shape: tuple[int, ...], kind: int = TensorProto.FLOAT) -> Any:
    return helper.make_tensor_value_info(name, kind, ["batch" if size == -1 else size for size in shape])


def _multipliers(symbol: Symbol) -> str:
    """Each array's (lr_mult, wd_mult) unless both are 1. ONNX has no way to say that one is frozen."""
    graph = Graph(symbol)
    trainable, statistics = set(graph.trainable()), {INPUT, *symbol.list_auxiliary_states()}
    pairs = {
        node.name: (node.multiplier("lr_mult") * (node in trainable), node.multiplier("wd_mult"))
        for node in graph.nodes
        if node.is_variable and node.name not in statistics
    }
    return json.dumps({name: pair for name, pair in pairs.items() if pair != (1, 1)})
