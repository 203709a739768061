"""Finds the groups of operators for which PyTorch has one kernel: gated activations, and attention."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from zoo.formats.torch.layers import Function
from zoo.formats.torch.tensors import is_pytorchs_hard_sigmoid
from zoo.graph import Graph
from zoo.graph.node import Node, Port


class Fusion(NamedTuple):
    """One function that gives the result of a group's last operator."""

    function: Function
    inputs: tuple[Port, ...]
    # The group's other operators, which need not run
    absorbed: tuple[Node, ...]


def fusions_in(graph: Graph, attention: Function) -> dict[Node, Fusion]:
    """Return each group by its last operator. Nothing outside a group may read one of the others."""
    readers = graph.readers()
    fusions = {}
    for node in graph.operators:
        fusion = _gated_activation(node) or _attention(node, attention)
        if fusion and all(readers[inner] == 1 for inner in fusion.absorbed):
            fusions[node] = fusion
    return fusions


def _gated_activation(product: Node) -> Fusion | None:
    if product.op != "elemwise_mul" or product.input(1).inputs != product.inputs[:1]:
        return None
    x, gate = product.inputs[0], product.input(1)
    if gate.op == "sigmoid" or gate.activation == "sigmoid":
        return Fusion(functional.silu, (x,), (gate,))
    if is_pytorchs_hard_sigmoid(gate):
        return Fusion(functional.hardswish, (x,), (gate,))
    return None


def _attention(mixed: Node, kernel: Function) -> Fusion | None:
    """Match softmax(query x scale @ key.T + bias) @ value, in which the bias is optional."""
    if mixed.op != "batch_dot" or mixed["transpose_a"] or mixed["transpose_b"] or mixed.rank != 4:
        return None
    weights = mixed.input(0)
    if weights.op != "softmax" or weights.axis() != 3 or weights.settings().keys() - {"axis"}:
        return None
    logits = scores = weights.input(0)
    bias: tuple[Port, ...] = ()
    if logits.op == "broadcast_add":
        scores, bias = logits.input(0), logits.inputs[1:]
    if scores.op != "batch_dot" or scores["transpose_a"] or not scores["transpose_b"]:
        return None
    scaled = scores.input(0)
    if scaled.op != "_mul_scalar":
        return None
    # The kernel takes a bias of at least two axes, which is no larger than the scores.
    if bias and (scores.shape != logits.shape or len(logits.input_shapes[1]) < 2):
        return None
    scale = scaled["scalar"]

    def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
        return kernel(query, key, value, bias, scale=scale)

    inputs = (scaled.inputs[0], scores.inputs[1], mixed.inputs[1], *bias)
    return Fusion(attend, inputs, (scaled, scores, logits, weights))
