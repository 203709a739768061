"""Many arrays in a few flat buffers, so that one operator can work on dozens of layers at once."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from zoo.graph import Shape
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


def in_groups(names: Iterable[str], shapes: Mapping[str, Shape]) -> list[list[str]]:
    """Cut a sequence of arrays into runs that each fill a bucket."""
    groups: list[list[str]] = []
    filled = _BUCKET_SIZE
    for name in names:
        if filled >= _BUCKET_SIZE:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += math.prod(shapes[name])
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
    """Zeros on one device, to be seen as flat buffers or as named arrays."""

    def __init__(self, layout: Layout, context: Context) -> None:
        sizes = {place.bucket: place.end for place in layout.values()}
        self.layout = layout
        self.flat: list[NDArray] = [mx.nd.zeros(size, context) for size in sizes.values()]
        self.named = {name: self.span(name, name).reshape(place.shape) for name, place in layout.items()}

    def span(self, first: str, last: str) -> NDArray:
        """Give a flat view from one array to another of the same bucket."""
        begin, end = self.layout[first], self.layout[last]
        return self.flat[begin.bucket][begin.start : end.end]
