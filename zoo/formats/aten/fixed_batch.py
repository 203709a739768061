"""Frees a program that was exported for one batch size, by rewriting the sizes that are built into it."""

import math
from typing import Any

from torch.fx import Node

from zoo.formats.aten.net import Net, Tensor

_VIEWS = ("view", "reshape", "_unsafe_view")


def for_other_batch(node: Node, op: str, arguments: Any, traced_batch: int, net: Net) -> Any:
    """Give a node's arguments for the net's batch size. The import's check shows a wrong guess."""
    x = arguments[0] if arguments else None
    if op not in (*_VIEWS, "expand") or not isinstance(x, Tensor):
        return arguments
    sizes = list(node.meta["val"].shape)
    source = next((axis for axis, size in enumerate(x.shape) if net.has_batch(size)), None)
    if op == "expand" and source is not None:
        sizes[source - x.rank] = x.shape[source]
    elif op == "expand" and sizes[0] == traced_batch and (x.rank < len(sizes) or x.shape[0] == 1):
        sizes[0] = net.batch  # As for a class token
    elif source is not None:
        # The batch takes the axis that keeps the images apart.
        outer = math.prod(x.shape[:source])
        fitting = (axis for axis, size in enumerate(sizes) if size % traced_batch == 0)
        axis = next((axis for axis in fitting if math.prod(sizes[:axis]) == outer), 0)
        sizes[axis] = sizes[axis] // traced_batch * net.batch
    return x, sizes, *arguments[2:]
