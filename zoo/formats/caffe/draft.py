"""A Caffe net while it is being written: its layers, their weights, and the blob that holds each value."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from zoo.formats.caffe.schema import new_message
from zoo.formats.plain.layers import Array, Input, PlainLayer, readers_of
from zoo.graph.translation import UniqueNames


class Blob(NamedTuple):
    name: str
    # Whether it has two axes rather than four
    is_flat: bool
    # Whether it shares its memory with another blob, or with the caller
    is_borrowed: bool = False


class CaffeDraft:
    def __init__(self, layers: Sequence[PlainLayer], stock_layers: bool, batch_size: int) -> None:
        self.net, self.stock_layers = new_message("Net"), stock_layers
        self.batch_size = batch_size
        self.arrays: dict[str, Sequence[Array]] = {}
        self.blobs: dict[PlainLayer, Blob] = {}
        self.readers = readers_of(layers)
        self.names = UniqueNames()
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
        name = self.names.take(name or "layer")
        if tops is None:
            tops = [name]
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

    def as_feature_map(self, layer: PlainLayer) -> Blob:
        blob = self.blobs[layer]
        if not blob.is_flat:
            return blob
        if blob not in self._reshaped:
            settings = {"shape": {"dim": [0, -1, 1, 1]}}
            name = self.add(f"{blob.name}_map", "Reshape", [blob], reshape_param=settings)
            self._reshaped[blob] = Blob(name, is_flat=False, is_borrowed=True)
        return self._reshaped[blob]

    def as_vector(self, layer: PlainLayer) -> Blob:
        blob = self.blobs[layer]
        if blob.is_flat:
            return blob
        return Blob(self.add(f"{blob.name}_flat", "Flatten", [blob]), is_flat=True, is_borrowed=True)

    def with_same_rank(self, layers: Sequence[PlainLayer]) -> list[Blob]:
        """Return the layers' blobs, all with two axes or else all with four."""
        blobs = [self.blobs[layer] for layer in layers]
        if all(blob.is_flat for blob in blobs):
            return blobs
        return list(map(self.as_feature_map, layers))
