"""Rewrites the sizes that are built into a program which was exported for one batch size."""

from typing import Any

from torch.fx import Node

from zoo.formats.aten.net import Net
from zoo.formats.layer import Tensor
from zoo.graph.batch_axis import axis_after_reshape

_VIEWS = ("view", "reshape", "_unsafe_view")


def for_other_batch(node: Node, op: str, arguments: Any, traced_batch: int, net: Net) -> Any:
    """Return a node's arguments for the net's batch size. The import's check shows a wrong guess."""
    if op not in (*_VIEWS, "expand") or not isinstance(arguments[0], Tensor):
        return arguments
    x, sizes = arguments[0], list(node.meta["val"].shape)
    source = min(net.batch_axes(x.shape), default=None)
    if op == "expand" and source is not None:
        sizes[source - x.rank] = x.shape[source]
    elif op == "expand" and sizes[0] == traced_batch and (x.rank < len(sizes) or x.shape[0] == 1):
        sizes[0] = net.batch  # As for a class token
    elif source is not None:
        axis = axis_after_reshape(x.shape, source, sizes, traced_batch) or 0
        sizes[axis] = sizes[axis] // traced_batch * net.batch
    return x, sizes, *arguments[2:]
