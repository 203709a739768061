"""A Caffe net while it is being written: its layers, their arrays, and the blob that holds each value."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from zoo.formats.caffe.schema import new_message
from zoo.formats.plain.layers import Array, Input, PlainLayer, readers_of


class Blob(NamedTuple):
    name: str
    # Whether it has two axes rather than four
    is_flat: bool
    # Whether it shares its memory with another blob, or with the caller
    is_borrowed: bool = False


class CaffeDraft:
    def __init__(self, layers: Sequence[PlainLayer], stock_layers: bool) -> None:
        self.net, self.stock_layers = new_message("Net"), stock_layers
        self.arrays: dict[str, Sequence[Array]] = {}
        self.blobs: dict[PlainLayer, Blob] = {}
        self.readers = readers_of(layers)
        self._names: set[str] = set()
        self._reshaped: dict[Blob, Blob] = {}

    def add(
        self,
        name: str,
        kind: str,
        bottoms: Sequence[Blob],
        arrays: Sequence[Array] = (),
        tops: Sequence[str] | None = None,
        **settings: Any,
    ) -> str:
        """Append a layer, whose one top has its name unless ``tops`` are given. Returns that name."""
        name = self.free_name(name)
        tops = [name] if tops is None else tops
        stated = {key: value for key, value in settings.items() if value}
        self.net.layer.add(name=name, type=kind, bottom=[one.name for one in bottoms], top=tops, **stated)
        if arrays:
            self.arrays[name] = arrays
        return name

    def add_in_place(
        self, layer: PlainLayer, kind: str, arrays: Sequence[Array] = (), **settings: Any
    ) -> Blob:
        """Append a layer that writes over its input, unless something else still needs that."""
        bottom = self.blobs[layer.source]
        if len(self.readers[layer.source]) > 1 or bottom.is_borrowed or isinstance(layer.source, Input):
            return Blob(self.add(layer.name, kind, [bottom], arrays, **settings), bottom.is_flat)
        self.add(layer.name, kind, [bottom], arrays, [bottom.name], **settings)
        return bottom

    def free_name(self, wanted: str) -> str:
        wanted = wanted or "layer"
        names = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in self._names)
        self._names.add(name)
        return name

    def as_map(self, layer: PlainLayer) -> Blob:
        blob = self.blobs[layer]
        if blob.is_flat and blob not in self._reshaped:
            name = self.add(
                f"{blob.name}_map", "Reshape", [blob], reshape_param={"shape": {"dim": [0, -1, 1, 1]}}
            )
            self._reshaped[blob] = Blob(name, is_flat=False, is_borrowed=True)
        return self._reshaped[blob] if blob.is_flat else blob

    def as_vector(self, layer: PlainLayer) -> Blob:
        blob = self.blobs[layer]
        return blob if blob.is_flat else Blob(self.add(f"{blob.name}_flat", "Flatten", [blob]), True, True)

    def alike(self, layers: Sequence[PlainLayer]) -> list[Blob]:
        """Give the blobs with one number of axes."""
        blobs = [self.blobs[layer] for layer in layers]
        return blobs if all(blob.is_flat for blob in blobs) else list(map(self.as_map, layers))
