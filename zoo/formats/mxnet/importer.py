"""From an MXNet symbol and named weights to a classifier: one input, logits, float32."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from zoo.card import CLASSIFICATION, MULTI_LABEL, ImageShape
from zoo.errors import ZooError, raise_together, suggest
from zoo.formats import limits
from zoo.formats.files import read_definition
from zoo.formats.imported import FOR_OTHER_CLASSES, Imported, Request, first_fitting
from zoo.formats.mxnet.layouts import evidence_of_nhwc, fed_with_nchw, with_nchw_layers
from zoo.formats.mxnet.symbol_file import parse_symbol
from zoo.formats.params import read_named_arrays
from zoo.graph import INPUT, Arrays, Graph, array_shapes
from zoo.graph.heads import before_reshapes
from zoo.graph.node import Node, operator, variable
from zoo.runtime import Symbol

log = logging.getLogger(__name__)

_LOSS_SOFTMAXES = ("SoftmaxOutput", "Softmax")
# Besides the softmaxes, these only mark a model's end.
_ENDINGS = ("BlockGrad", "SVMOutput", "LinearRegressionOutput", "LogisticRegressionOutput")


def import_checkpoint(path: Path, request: Request) -> Imported:
    arrays = read_named_arrays(request.weights) if request.weights else None
    return import_symbol(parse_symbol(read_definition(path), path), arrays, request, str(path))


def symbol_beside(params: Path) -> Path:
    """Find ``net-symbol.json`` for ``net-0010.params``."""
    path = params.with_name(re.sub(r"-\d+$", "", params.stem) + "-symbol.json")
    if not path.is_file():
        raise ZooError(
            f"{params} holds weights, and there is no {path.name} beside it. Pass the symbol file or the "
            "architecture's name first, and this file as the weights."
        )
    return path


def import_symbol(symbol: Symbol, arrays: Arrays | None, request: Request, source: str) -> Imported:
    whole = Graph(symbol)
    output, task = _output(whole, request.output, source)
    graph = Graph(output)
    data = _input_variable(graph, arrays, source)
    symbol = _plain(graph, data, arrays or {})
    stated = tuple(map(int, re.findall(r"\d+", data.attrs.get("__shape__", ""))))[1:]
    nhwc = evidence_of_nhwc(symbol)
    symbol, turned = with_nchw_layers(symbol, arrays or {})
    arrays = arrays and turned
    given = request.input_shape
    if nhwc.is_sure and given and given[2] in (1, 3) and given[0] not in (1, 3):
        log.warning(
            f"With input_shape={given}, {source} keeps its NHWC input. For predict, put the channels first."
        )
    elif nhwc.is_sure:
        log.info(f"{source} takes NHWC. The model takes NCHW, as all do.")
        symbol, stated = fed_with_nchw(symbol), stated[2:] + stated[:2]

    def fit_to(candidate: Symbol, shape: ImageShape) -> Imported:
        limits.check_tensor(f"The input of {source}", shape)
        fitted = None if arrays is None else _fitted(candidate, shape, arrays, whole, request)
        array_shapes(candidate, (1, *shape))
        return Imported(candidate, fitted, shape, "mxnet", task=task)

    def fit(shape: ImageShape) -> Imported:
        try:
            return fit_to(symbol, shape)
        except ZooError:
            if not (nhwc.is_possible and given):
                raise
        log.info(f"The weights of {source} do not fit NCHW, so it is taken to want NHWC.")
        return fit_to(fed_with_nchw(symbol), shape)

    if request.input_shape:
        return fit(request.input_shape)
    if len(stated) == 3 and all(stated):
        return fit((stated[0], stated[1], stated[2]))
    return first_fitting(source, fit)


def _output(graph: Graph, name: str | int | None, source: str) -> tuple[Symbol, str | None]:
    """Find the output, and the task that a softmax or a sigmoid after it shows."""
    if name is not None:
        layers = {node.name: node for node in graph.operators}
        wanted = str(name) if name in layers else str(name).removesuffix("_output")
        if wanted not in layers:
            raise ZooError(f"{source} has no layer {name!r}. {suggest(wanted, layers)}")
        return graph.output(layers[wanted]), None
    heads = [head for head in graph.heads if before_reshapes(head[0]).kind.is_softmax] or graph.heads
    if len(heads) > 1:
        names = ", ".join(node.name for node, _ in heads)
        raise ZooError(f"{source} has {len(heads)} outputs ({names}). Choose one with output=.")
    head, temperature, task = heads[0], 1.0, None
    last = before_reshapes(head[0])
    while last.kind.is_softmax or last.op in _ENDINGS:
        if last.op == "LogisticRegressionOutput":
            task = MULTI_LABEL
        elif last.kind.is_softmax:
            task = CLASSIFICATION
        if "temperature" in last.kind.settings:
            temperature *= last["temperature"]
        head = last.inputs[0]
        last = before_reshapes(head[0])
    if temperature != 1:
        return graph.output(*head) / temperature, task
    return graph.output(*head), task


def _input_variable(graph: Graph, arrays: Arrays | None, source: str) -> Node:
    """Find "data", or else the variable at the start of the chain of first inputs."""
    variables = [node for node in graph.nodes if node.is_variable]
    if len({node.name for node in variables}) < len(variables):
        raise ZooError(f"{source} has several variables of one name. Give each layer its own name.")
    unfilled = [node for node in variables if node.name not in (arrays or {})]
    if not unfilled or not graph.operators:
        raise ZooError(f"{source} computes nothing from an input. Check the file and output=.")
    return next((node for node in unfilled if node.name == INPUT), unfilled[0])


def _plain(graph: Graph, data: Node, arrays: Arrays) -> Symbol:
    """Rename the input, compute in float32, and leave sizes to the operators so that they can change."""
    sized = {source for node in graph.operators if node.kind.is_layer for source, _ in node.inputs[1:]}

    def simplify(original: Node, node: Node) -> Node:
        if original is data:
            return variable(INPUT)
        if node.is_variable:
            kept = ["__lr_mult__", "__wd_mult__", "__init__"]
            if original not in sized:
                kept.append("__shape__")
            attrs = {key: value for key, value in node.attrs.items() if key in kept}
            if original not in sized and node.name in arrays:
                attrs["__shape__"] = str(arrays[node.name].shape)
            return replace(node, attrs=attrs)
        if node.op in _LOSS_SOFTMAXES:  # Without its label
            return operator(node.name, "softmax", node.inputs[0], axis=-1 if node["preserve_shape"] else 1)
        if node.op in ("Cast", "amp_cast") and node["dtype"] in ("float16", "float64"):
            return operator(node.name, "Cast", *node.inputs, dtype="float32")
        return node

    return graph.rewritten(simplify).symbol


def _fitted(symbol: Symbol, shape: ImageShape, arrays: Arrays, whole: Graph, request: Request) -> Arrays:
    shapes, _ = array_shapes(symbol, (1, *shape))
    file, known = request.weights or "the block", {node.name for node in whole.nodes}
    problems, remedy = [], "Pass the matching weights."
    for name, wanted in shapes.items():
        if name not in arrays and not request.backbone_only:
            problems.append(f"{name} should be {wanted}, but {file} lacks it. {remedy}")
    for name, array in arrays.items():
        wanted = shapes.get(name, array.shape)
        if wanted != array.shape:
            is_other_width = wanted[1:] == array.shape[1:]
            hint = f"{remedy} {FOR_OTHER_CLASSES}" if is_other_width else "Check the input shape."
            problems.append(f"{name} should be {wanted}, but is {array.shape} in {file}. {hint}")
    for name, array in arrays.items():
        if name not in known and not request.backbone_only:
            problems.append(f"{file} has {name} of {array.shape}, which the model lacks. {remedy}")
    raise_together(problems)
    fitted = {name: arrays[name].astype(np.float32) for name in shapes if name in arrays}
    return fitted | {name: np.ones(shapes[name], np.float32) for name in Graph(symbol).fixed_gammas()}
