"""Puts an ONNX graph into the form that the reader expects, without changing what it computes."""

import copy
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from zoo.errors import ZooError


def sort_nodes(graph: Any, path: Path) -> None:
    """Put the nodes into running order, which some converters do not keep."""
    producers = {name: place for place, node in enumerate(graph.node) for name in node.output if name}
    needs = {}
    for place, node in enumerate(graph.node):
        needs[place] = {producers[name] for name in node.input if name in producers}
    if all(earlier < place for place in needs for earlier in needs[place]):
        return
    try:
        nodes = [copy.copy(graph.node[place]) for place in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        raise ZooError(f"{path} is damaged: its nodes form a loop. Export it again.") from error
    graph.ClearField("node")
    graph.node.extend(nodes)


def drop_nan_guards(graph: Any) -> None:
    """Drop the ``Where(IsNaN(p), 0, p)`` that PyTorch puts behind an attention's softmax.

    It acts only on a row that a mask has made all minus infinity, and such a constant is refused anyway.
    """
    producers = {name: node for node in graph.node for name in node.output}

    def is_made_by(name: str, op: str) -> bool:
        return name in producers and producers[name].op_type == op

    for node in graph.node:
        if node.op_type != "Where" or len(node.input) != 3:
            continue
        test, _, weights = node.input
        is_guard = is_made_by(test, "IsNaN") and producers[test].input[:] == [weights]
        if is_guard and is_made_by(weights, "Softmax"):
            node.op_type = "Identity"
            node.input[:] = [weights]
