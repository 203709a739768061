"""Joins neighbouring layers for inference, so that a map crosses the memory bus fewer times."""

import json
from dataclasses import replace

import numpy as np

from zoo.execution.tuning.channels import is_on_channels
from zoo.graph import Arrays, Graph, Node, symbol_of
from zoo.runtime import Symbol, json_of, mx

_CONVOLUTION_INPUTS = ("data", "weight", "bias")
_SUM = "elemwise_add"


def with_batch_norm_folded(symbol: Symbol, params: Arrays) -> tuple[Symbol, Arrays]:
    """A BatchNorm after a convolution becomes part of its weight and bias."""
    graph, arrays = Graph(symbol), dict(params)
    readers = graph.readers()

    def fold(original: Node, node: Node) -> Node:
        if not is_on_channels(node) or readers[original.input(0)] > 1:
            return node
        convolution = node.input(0)
        sources = [source for source, _ in (*node.inputs[1:], *convolution.inputs[1:])]
        if not _is_usual_convolution(convolution) or not all(
            one.is_variable and one.name in arrays for one in sources
        ):
            return node
        gamma, beta, mean, variance, weight, *bias = (arrays[source.name] for source in sources)
        scale = 1 / np.sqrt(variance.astype(np.float64) + float(node.attrs.get("eps", 1e-3)))
        scale *= 1 if node.flag("fix_gamma", default=True) else gamma
        names = f"folded/weight{len(arrays)}", f"folded/bias{len(arrays)}"
        arrays[names[0]] = weight * scale.astype(np.float32).reshape(-1, 1, 1, 1)
        arrays[names[1]] = (beta + scale * (sum(bias) - mean)).astype(np.float32)
        inputs = convolution.inputs[0], *((Node(name, "null", {}, ()), 0) for name in names)
        return Node(node.name, "Convolution", convolution.attrs | {"no_bias": "False"}, inputs)

    with np.errstate(all="ignore"):  # A diverged model gives NaN either way.
        return graph.rewritten(fold), arrays


def with_layers_in_convolution(symbol: Symbol, block: int) -> Symbol:
    """A convolution also does the sum, the activation or both that follow it.

    This comes last, since ``Graph`` does not keep what is inside the fused nodes. They are those of
    MXNet's ``optimize_for``, which also fuses much that is less well tried.
    """
    graph, chains = Graph(symbol), dict[str, list[Node]]()
    readers = graph.readers()

    def fuse(original: Node, node: Node) -> Node:
        for slot, (source, _) in enumerate(node.inputs):
            chain = chains.get(source.name, [source])
            if readers[original.input(slot)] == 1 and _continues(chain, node, block):
                chains[name := f"fused/{len(chains)}"] = [*chain, node]
                inputs = source.inputs + node.inputs[:slot] + node.inputs[slot + 1 :]
                return Node(name, "add_n", {"num_args": str(len(inputs))}, inputs)
        return node

    content = json.loads(json_of(graph.rewritten(fuse)))
    for entry in content["nodes"]:
        if entry["name"] in chains:
            entry |= _fused_operator(*chains[entry["name"]])
    return mx.sym.load_json(json.dumps(content, ensure_ascii=False))


def _continues(chain: list[Node], node: Node, block: int) -> bool:
    convolution, *others = chain
    if not _is_usual_convolution(convolution):
        return False
    if not all(source.is_variable for source, _ in convolution.inputs[1:]):
        return False  # It would keep the first weight that it saw.
    if node.op == _SUM:  # It is written over the other term, which has no room for a padded block.
        is_dense = convolution.attrs.get("num_group", "1") == "1"
        return not others and is_dense and not int(convolution.attrs["num_filter"]) % block
    return _activation(node) in ("relu", "leaky") and all(one.op == _SUM for one in others)


def _fused_operator(convolution: Node, *others: Node) -> dict[str, object]:
    def variable(name: str) -> tuple[Node, int]:
        return Node(name, "null", {}, ()), 0

    last = replace(convolution, inputs=tuple(map(variable, _CONVOLUTION_INPUTS[: len(convolution.inputs)])))
    attrs: dict[str, str] = {}
    for node in others:
        last = replace(node, inputs=((last, 0), variable("term"))[: len(node.inputs)])
        attrs["with_sum" if node.op == _SUM else "with_postsum_act" if attrs else "with_act"] = "true"
    body = json.loads(json_of(symbol_of([(last, 0)], [])))
    return {"op": "_sg_mkldnn_conv", "attrs": attrs, "subgraphs": [body]}


def _activation(node: Node) -> str | None:
    return node.attrs.get("act_type", "leaky") if node.op in ("Activation", "LeakyReLU") else None


def _is_usual_convolution(node: Node) -> bool:
    is_nchw = node.attrs.get("layout", "None") in ("None", "NCHW")
    return node.op == "Convolution" and is_nchw and len(node.numbers("kernel")) == 2
