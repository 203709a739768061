"""Many arrays in a few flat buffers, so that one operator can work on dozens of layers at once."""

import math
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from zoo.graph import Graph, Shape
from zoo.runtime import Context, NDArray, mx

# In float32 numbers. A bucket's gradients are summed while the backward pass works on the next bucket.
_BUCKET_SIZE = 4 << 20
# cuDNN and oneDNN want each array to start on a round address.
_ALIGNMENT = 64


class Place(NamedTuple):
    bucket: int
    start: int
    shape: Shape

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape)


# Each array's place, by its name
Layout = dict[str, Place]


def needing_own_memory(graph: Graph) -> set[str]:
    """Name the arrays that cannot share a buffer. oneDNN's deconvolution relabels all of its weight's."""
    return {node.input(1).name for node in graph.operators if node.op == "Deconvolution"}


def in_groups(names: Iterable[str], shapes: Mapping[str, Shape], alone: Container[str]) -> list[list[str]]:
    """Cut a sequence of arrays into runs that each fill a bucket."""
    groups: list[list[str]] = []
    filled = _BUCKET_SIZE
    for name in names:
        if filled >= _BUCKET_SIZE or name in alone:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += _BUCKET_SIZE if name in alone else math.prod(shapes[name])
    return groups


def laid_out(groups: list[list[str]], shapes: Mapping[str, Shape]) -> Layout:
    """Place each group of arrays in a bucket of its own, in the order given."""
    layout = {}
    for bucket, names in enumerate(groups):
        start = 0
        for name in names:
            layout[name] = Place(bucket, start, shapes[name])
            start = math.ceil(layout[name].end / _ALIGNMENT) * _ALIGNMENT
    return layout


class Buckets:
    """Zeros on one device, to be seen as flat buffers or as named arrays.

    An array that is alone in its bucket is that buffer itself, in its own shape.
    """

    def __init__(self, layout: Layout, context: Context) -> None:
        self.layout = layout
        last_places = {place.bucket: place for place in layout.values()}.values()
        self.flat: list[NDArray] = [
            mx.nd.zeros(last.end if last.start else last.shape, context) for last in last_places
        ]
        self._shared = {last.bucket for last in last_places if last.start}
        self.named = {name: self._array(name, place) for name, place in layout.items()}

    def span(self, first: str, last: str) -> NDArray:
        """Give a view from one array to another of the same bucket."""
        begin, end = self.layout[first], self.layout[last]
        buffer = self.flat[begin.bucket]
        return buffer[begin.start : end.end] if begin.bucket in self._shared else buffer

    def _array(self, name: str, place: Place) -> NDArray:
        span = self.span(name, name)
        return span.reshape(place.shape) if place.bucket in self._shared else span
