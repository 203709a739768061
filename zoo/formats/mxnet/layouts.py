"""Brings an MXNet graph that has its channels last into the NCHW of every other model."""

import re
from dataclasses import replace
from typing import NamedTuple

from zoo.graph import INPUT, Arrays, Graph
from zoo.graph.node import Node, Port, operator
from zoo.runtime import Symbol, mx

_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_KEEPS_AXES = re.compile(r"(broadcast|elemwise)_.*|.*_scalar|Cast|_copy|BatchNorm|clip|reverse")


class Evidence(NamedTuple):
    """Whether the input is NHWC, going by the first layer that depends on the layout."""

    is_sure: bool = False
    # It swaps the channels' axis with the last, which a net for NCHW might do too.
    is_possible: bool = False


def evidence_of_nhwc(symbol: Symbol) -> Evidence:
    graph = Graph(symbol)
    untouched = {node for node in graph.nodes if node.is_variable and node.name == INPUT}
    for node in graph.operators:
        if not any(source in untouched for source in node.sources()):
            continue
        if node.op == "transpose":
            return Evidence(node["axes"] == _TO_NCHW, node["axes"] == (0, 3, 2, 1))
        if node.op == "SwapAxis":
            return Evidence(is_possible={node["dim1"] % 4, node["dim2"] % 4} == {1, 3})
        if "layout" in node.kind.settings:
            return Evidence(is_sure=node["layout"] == "NHWC")
        if not _KEEPS_AXES.fullmatch(node.op):
            break
        untouched.add(node)
    return Evidence()


def fed_with_nchw(symbol: Symbol) -> Symbol:
    images = mx.sym.transpose(mx.sym.var(INPUT), name="data_nhwc", axes=_TO_NHWC)
    return symbol(**{INPUT: images})


def with_nchw_layers(symbol: Symbol, arrays: Arrays) -> tuple[Symbol, Arrays]:
    """Run each NHWC convolution and pool between two transposes. Only cuDNN has them in that layout."""
    turned = dict(arrays)

    def between_transposes(_original: Node, node: Node) -> Node:
        if node.op not in ("Convolution", "Pooling") or node["layout"] != "NHWC":
            return node
        if node.op == "Convolution" and node.input(1).name in arrays:
            turned[node.input(1).name] = arrays[node.input(1).name].transpose(_TO_NCHW).copy()
        planes: Port = operator(f"{node.name}_nchw", "transpose", node.inputs[0], axes=_TO_NCHW), 0
        layer = replace(node, inputs=(planes, *node.inputs[1:])).changed(layout="NCHW")
        return operator(f"{node.name}_nhwc", "transpose", layer, axes=_TO_NHWC)

    return Graph(symbol).rewritten(between_transposes).symbol, turned
