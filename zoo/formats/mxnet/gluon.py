"""Gluon blocks as symbols, with their own weights or those of a ``save_parameters`` file."""

import os
from collections.abc import Callable
from typing import Any

from zoo.errors import ZooError
from zoo.formats.imported import Imported, Request
from zoo.formats.mxnet.importer import import_symbol
from zoo.graph import INPUT, Arrays, Graph
from zoo.graph.node import Node
from zoo.runtime import Symbol, explained, mx


def import_block(block: Any, saved: Arrays | None, request: Request, main_first: bool = False) -> Imported:
    """Import a block. With ``main_first``, any outputs after the first are auxiliary heads."""
    symbol = trace(block)
    if main_first and request.output is None:  # The importer prefers an output that is a softmax.
        symbol = mx.sym.Group([mx.sym.softmax(symbol[0]), *list(symbol)[1:]])
    arrays, unset = _own_arrays(block) if saved is None else (by_variable_name(block, saved), [])
    if arrays and unset and not request.backbone_only:
        raise ZooError(
            f"The block has no values yet for {', '.join(unset[:5])}. Initialise it and run one batch, "
            "or pass backbone_only=True to start those afresh."
        )
    return import_symbol(symbol, arrays, request, type(block).__name__)


def trace(block: Any) -> Symbol:
    kind = type(block).__name__
    if not isinstance(block, mx.gluon.HybridBlock):
        raise ZooError(f"Cannot import a {kind}. Pass a path, a model's name or a Gluon HybridBlock.")
    remedy = "Its hybrid_forward must work on symbols, as after hybridize()."
    try:
        with explained(f"{kind} cannot be traced", remedy), mx.name.NameManager():
            outputs = block(mx.sym.var(INPUT))
    except (AttributeError, TypeError, ValueError, AssertionError) as error:
        raise ZooError(f"{kind} cannot be traced: {error}. {remedy}") from error
    frozen = {name for name, parameter in block.collect_params().items() if parameter.grad_req == "null"}

    def mark_frozen(_: Node, node: Node) -> Node:
        if node.is_variable and node.name in frozen:
            return node.changed(__lr_mult__=0)
        return node

    symbol = mx.sym.Group(list(outputs)) if isinstance(outputs, list | tuple) else outputs
    return Graph(symbol).rewritten(mark_frozen).symbol


def _own_arrays(block: Any) -> tuple[Arrays | None, list[str]]:
    """Return the block's weights, and the names of the parameters that are not initialised yet."""
    parameters = block.collect_params()
    ready = {name: one.list_data()[0].asnumpy() for name, one in parameters.items() if one._data is not None}
    return ready or None, [name for name in parameters if name not in ready]


def by_variable_name(block: Any, saved: Arrays) -> Arrays:
    """Rename a file's weights to the block's variables.

    Files name them by attribute path, or in older Gluon by name, with or without the prefix.
    """
    by_path = {path: one.name for path, one in block._collect_params_with_prefix().items()}
    full_names = set(block.collect_params())
    theirs = os.path.commonprefix(list(saved)).rpartition("_")[0] + "_"  # noqa: RUF071 - names, not paths
    namings: list[Callable[[str], Any]] = [
        by_path.get,
        lambda name: name,
        lambda name: block.prefix + name,
        lambda name: block.prefix + name.removeprefix(theirs),
    ]
    rename = max(namings, key=lambda naming: sum(naming(name) in full_names for name in saved))
    return {rename(name) if rename(name) in full_names else name: array for name, array in saved.items()}
