"""Many tensors in a few flat buffers, so that one operator can work on dozens of layers at once."""

import math
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from zoo.graph import Graph, Shape
from zoo.runtime import Context, NDArray, mx

# In float32 numbers. A bucket's gradients are summed while the backward pass works on the next bucket.
_BUCKET_SIZE = 4 << 20
# cuDNN and oneDNN want each tensor to start on a round address.
_ALIGNMENT = 64


class BucketPosition(NamedTuple):
    bucket: int
    start: int
    shape: Shape

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape)


# Each tensor's position, by its name
BucketLayout = dict[str, BucketPosition]


def needing_own_memory(graph: Graph) -> set[str]:
    """Name the weights that cannot share a buffer: oneDNN's deconvolution relabels the whole buffer."""
    return {node.input(1).name for node in graph.operators if node.op == "Deconvolution"}


def in_groups(names: Iterable[str], shapes: Mapping[str, Shape], alone: Container[str]) -> list[list[str]]:
    """Cut a sequence of tensors into groups that each fill a bucket."""
    groups: list[list[str]] = []
    is_full, filled = True, 0
    for name in names:
        if is_full or name in alone:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += math.prod(shapes[name])
        is_full = filled >= _BUCKET_SIZE or name in alone
    return groups


def laid_out(groups: list[list[str]], shapes: Mapping[str, Shape]) -> BucketLayout:
    """Place each group of tensors in a bucket of its own, in the order given."""
    layout = {}
    for bucket, names in enumerate(groups):
        start = 0
        for name in names:
            layout[name] = BucketPosition(bucket, start, shapes[name])
            start = math.ceil(layout[name].end / _ALIGNMENT) * _ALIGNMENT
    return layout


class Buckets:
    """Zeros on one device, to be seen as flat buffers or as named tensors.

    A tensor that is alone in its bucket is that buffer itself, in its own shape.
    """

    def __init__(self, layout: BucketLayout, context: Context) -> None:
        self.layout = layout
        last_of_each = {position.bucket: position for position in layout.values()}.values()
        self.flat = [mx.nd.zeros(last.end if last.start else last.shape, context) for last in last_of_each]
        self._shared = {last.bucket for last in last_of_each if last.start}
        self.named = {name: self.span(name, name) for name in layout}
        for name, position in layout.items():
            if position.bucket in self._shared:
                self.named[name] = self.named[name].reshape(position.shape)

    def span(self, first: str, last: str) -> NDArray:
        """Give a view from one tensor to another of the same bucket."""
        begin, end = self.layout[first], self.layout[last]
        if begin.bucket in self._shared:
            return self.flat[begin.bucket][begin.start : end.end]
        return self.flat[begin.bucket]
