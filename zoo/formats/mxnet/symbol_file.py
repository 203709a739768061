"""Reads symbol JSON of any age. MXNet trusts such a file, and a damaged one can crash the process."""

import json
import re
from pathlib import Path
from typing import Any

from zoo.errors import ZooError, raise_together
from zoo.formats import limits
from zoo.graph import Graph
from zoo.graph.node import Node
from zoo.runtime import Symbol, explained, mx, operator_named

_REMEDY = "Export or copy it again."
# Shape inference divides by these.
_POSITIVE = ("stride", "dilate", "num_group", "num_outputs", "num_filter", "num_hidden", "num_args")


def parse_symbol(text: str, path: Path) -> Symbol:
    try:
        content = json.loads(text)
        _check_structure(content, path)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ZooError(f"{path} is not a valid symbol: {error!r}. {_REMEDY}") from error
    _refuse_unknown_operators(content["nodes"], text, path)
    content.pop("node_row_ptr", None)
    content["arg_nodes"] = [index for index, node in enumerate(content["nodes"]) if node["op"] == "null"]
    with explained(f"{path} is not a valid symbol", _REMEDY):
        # Loading upgrades an old file. Composing it again checks each operator's inputs.
        return _recomposed(Graph(mx.sym.load_json(json.dumps(content, ensure_ascii=False))), path)


def _check_structure(content: Any, path: Path) -> None:
    nodes = content["nodes"]
    limits.check_layer_count(len(nodes) // 5, path)  # An operator brings up to four variables.
    for place, references in enumerate([*(node["inputs"] for node in nodes), content["heads"]]):
        if not all(0 <= index < place and 0 <= output < 1024 for index, output, *_ in references):
            raise ValueError(f"node {place} reads a node that does not come before it")
    if not content["heads"]:
        raise ValueError("it has no output")
    for node in nodes:
        is_named = isinstance(node["name"], str) and node["name"].isprintable()
        if not is_named or (node["op"] == "null" and node["inputs"]):
            raise ValueError(f"node {node['name']!r} is malformed")


def _refuse_unknown_operators(nodes: list[Any], text: str, path: Path) -> None:
    """Custom operators run Python that the file does not hold; control flow hides graphs inside a node."""
    problems = []
    for node, found in zip(nodes, re.finditer(r'"op"\s*:', text), strict=False):
        if _is_unknown(node):
            line = text.count("\n", 0, found.start()) + 1
            problems.append(
                f"{path}, line {line}: layer {node['name']!r} ({node['op']}) is not a plain operator "
                "of MXNet 1.9.1. Export the model without it."
            )
    raise_together(problems)


def _is_unknown(node: Any) -> bool:
    op = str(node["op"])
    return op != "null" and (op == "Custom" or "subgraphs" in node or operator_named(mx.sym, op) is None)


def _recomposed(graph: Graph, path: Path) -> Symbol:
    symbols: dict[Node, Symbol] = {}
    try:
        for node in graph.nodes:
            operands = [symbols[source][output] for source, output in node.inputs]
            symbols[node] = _composed(node, operands)
        node = graph.heads[0][0]
        return mx.sym.Group([symbols[head][output] for head, output in graph.heads])
    except (AssertionError, IndexError, TypeError, ValueError) as error:
        reason = str(error).strip().splitlines()[-1:]
        raise ZooError(f"{path}: layer {node.name!r} is malformed ({''.join(reason)}). {_REMEDY}") from error


def _composed(node: Node, operands: list[Symbol]) -> Symbol:
    hidden = {key: value for key, value in node.attrs.items() if key.startswith("__")}
    if node.is_variable:
        for name in ("lr_mult", "wd_mult"):
            node.multiplier(name)  # Raises unless it is a number.
        return mx.sym.var(node.name, attr=hidden)
    settings = node.settings()
    for key in set(settings) & set(_POSITIVE):
        is_positive = all(0 < int(number) < 1 << 24 for number in re.findall(r"-?\d+", settings[key]))
        if not is_positive and (node.op, key) != ("UpSampling", "num_filter"):
            raise ValueError(f"{key} is {settings[key]}")
    op = "BatchNorm" if node.op == "BatchNorm_v1" else node.op  # The same arithmetic and defaults
    return operator_named(mx.sym, op)(*operands, name=node.name, **settings)
