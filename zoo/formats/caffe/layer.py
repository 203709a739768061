"""A Caffe layer as its converter sees it, and the conventions that layers share."""

from dataclasses import dataclass, field
from typing import Any

from zoo.errors import ZooError
from zoo.formats.caffe import fillers
from zoo.formats.layer import SourceLayer
from zoo.graph import Shape
from zoo.runtime import Symbol


@dataclass
class CaffeLayer(SourceLayer):
    """``message`` is the layer's protobuf message. A BatchNorm may have the ``scale`` layer that joins it."""

    message: Any
    scale: "CaffeLayer | None" = None
    # The names under which this layer's parameters are shared with other layers
    shared: dict[str, str] = field(default_factory=dict, init=False)

    def blob(self, part: str, shape: Shape, filler: Any = None, default: float | None = None) -> Symbol:
        """Make a variable for the layer's next blob, with its filler and multipliers.

        With neither a filler nor a default it gets the zoo's initialisation: Caffe's zeros could not learn.
        """
        attributes = fillers.as_attribute(filler)
        if not attributes and default is not None:
            attributes = {fillers.ATTRIBUTE: f"value: {default}"}
        if len(self.stored) < len(self.message.param):
            spec = self.message.param[len(self.stored)]
            attributes |= {"__lr_mult__": f"{spec.lr_mult:.7g}", "__wd_mult__": f"{spec.decay_mult:.7g}"}
            if spec.name:
                self.shared[f"{self.name}_{part}"] = spec.name
        return self.weight(part, shape, attr=attributes)

    def axis(self, axis: int) -> int:
        """Count an axis of the input from the front. Batches may have any size, so axis 0 is refused."""
        rank = len(self.shape)
        if not -rank < axis < rank or axis == 0:
            raise ZooError(f"axis {axis} is the batch or not among its input's {rank} axes. Use another.")
        return axis % rank


def decimal(value: float) -> float:
    """Undo protobuf's rounding to float32, so that the graph says 1e-05 where the file did."""
    return float(f"{value:.7g}")


def kernel_stride_pad(settings: Any) -> tuple[Shape, Shape, Shape]:
    kernel = pair(settings, "kernel_size", default=0, least=1)
    return kernel, pair(settings, "stride", default=1, least=1), pair(settings, "pad", default=0, least=0)


def pair(settings: Any, name: str, default: int, least: int) -> tuple[int, int]:
    """Read height and width from a field such as ``kernel_size``, or from its ``_h`` and ``_w`` forms."""
    parts = [f"{name.removesuffix('_size')}_{axis}" for axis in "hw"]
    value = getattr(settings, name)
    if isinstance(value, int):  # A pool has one value where a convolution has a list.
        value = [value] if settings.HasField(name) else []
    values = list(value)
    if name != "dilation" and any(map(settings.HasField, parts)):
        if values:
            raise ZooError(f"it has both {name} and {' or '.join(parts)}. Keep one form.")
        values = [getattr(settings, part) for part in parts]
    values = values or [default]
    if len(values) > 2 or min(values) < least or max(values) >= 1 << 16:
        raise ZooError(f"{name} needs one or two values from {least} to 65535, not {values}. Correct it.")
    return values[0], values[-1]
