"""A Darknet section as its converter sees it."""

from dataclasses import dataclass

from zoo.errors import ZooError, suggest
from zoo.formats.darknet.activations import ACTIVATIONS
from zoo.formats.darknet.cfg import Section
from zoo.formats.layer import SourceLayer
from zoo.runtime import Symbol


@dataclass
class DarknetLayer(SourceLayer):
    """``inputs`` are the previous layer and those in ``from``; for a route, those in ``layers``."""

    section: Section

    def strides(self) -> tuple[int, int]:
        stride = self.section.integer("stride", 1, least=1)
        down = self.section.integer("stride_y", stride, least=1)
        return down, self.section.integer("stride_x", stride, least=1)

    def activated(self, x: Symbol, default: str = "linear") -> Symbol:
        name = self.section.options.get("activation", default)
        if "#" in name or ";" in name:
            raise ZooError(
                f"Darknet takes the comment in activation={name} for part of the name, and runs relu. "
                "Move the comment to its own line, and write relu if the weights were trained with this file."
            )
        if name not in ACTIVATIONS:
            raise ZooError(f"there is no activation {name!r}. {suggest(name, ACTIVATIONS)}")
        return ACTIVATIONS[name](x)
