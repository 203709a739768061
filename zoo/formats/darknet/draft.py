"""A cfg while it is being written: its sections, their weights, and the section that holds each value."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from zoo.formats.plain.layers import Array, Function, PlainLayer, readers_of

_L = TypeVar("_L", bound=PlainLayer)
# AlexeyAB's fork has added these. It computes the first three only in some sections.
LATE_ACTIVATIONS = ("swish", "mish", "hard_mish")
_OF_THE_FORK = {*LATE_ACTIVATIONS, "relu6", "gelu", "local_avgpool", "sam", "scale_channels"}
_OF_THE_FORK |= {"dilation", "stride_x", "group_id"}


@dataclass(frozen=True)
class DraftSection:
    name: str
    kind: str
    options: dict[str, object]
    # In the order of the weights file
    arrays: Sequence[Array]


class DarknetDraft:
    def __init__(self, layers: Sequence[PlainLayer], avoids_fork: bool) -> None:
        # Whether to spend more sections or weights on what only AlexeyAB's fork has an option for
        self.avoids_fork = avoids_fork
        self.sections: list[DraftSection] = []
        self.readers = readers_of(layers)
        # The index of the section that holds each written layer. The images have -1.
        self.places: dict[PlainLayer, int] = {}

    def add(self, name: str, kind: str, arrays: Sequence[Array] = (), **options: object) -> None:
        self.sections.append(DraftSection(name, kind, options, arrays))

    def needs_of_the_fork(self) -> list[str]:
        words = {one.kind for one in self.sections}
        for section in self.sections:
            words.update(section.options, [str(section.options.get("activation"))])
        return sorted(_OF_THE_FORK & words)

    def offset(self, layer: PlainLayer) -> int:
        """Say how far before the next section a layer stands."""
        return self.places[layer] - len(self.sections)

    def continue_from(self, layer: PlainLayer) -> None:
        """Make a layer the input of the next section."""
        if self.offset(layer) != -1:
            self.add("", "route", layers=self.offset(layer))

    def take_next(
        self, layer: PlainLayer, kind: type[_L], fits: Callable[[_L], bool] = lambda _: True
    ) -> _L | None:
        """Return the layer's only reader, if it is of that kind, and count it as part of the next section."""
        readers = self.readers[layer]
        if len(readers) != 1 or not isinstance(readers[0], kind) or not fits(readers[0]):
            return None
        reader = readers[0]
        self.places[reader] = len(self.sections)
        return reader

    def take_activation(self, layer: PlainLayer, allowed: Callable[[str], bool]) -> str:
        function = self.take_next(layer, Function, lambda one: allowed(one.kind))
        return function.kind if function else "linear"
