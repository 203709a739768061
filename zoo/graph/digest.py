"""A digest of what a graph computes and how it trains, however its file spells that."""

import ast
import hashlib
import json
from typing import Any

from zoo.graph import Graph
from zoo.graph.node import Node
from zoo.runtime import Symbol


def graph_digest(symbol: Symbol) -> str:
    """Hash a graph, leaving out its operators' names and its notes."""
    graph = Graph(symbol)
    places = {node: place for place, node in enumerate(graph.nodes)}
    nodes = [(_meaning(node), [(places[one], slot) for one, slot in node.inputs]) for node in graph.nodes]
    heads = [(places[node], slot) for node, slot in graph.heads]
    return hashlib.sha256(json.dumps([nodes, heads], sort_keys=True).encode()).hexdigest()[:12]


def _meaning(node: Node) -> list[Any]:
    if node.is_variable:
        return [node.name, node.multiplier("lr_mult"), node.multiplier("wd_mult")]
    return [node.op, {key: _value(text) for key, text in node.settings().items()}]


def _value(text: str) -> Any:
    """Parse a setting, so that "(3, 3)" equals "[3,3]", and "True" equals "1"."""
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
    return float(value) if isinstance(value, int) else value
