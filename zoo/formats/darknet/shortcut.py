"""Darknet's shortcut, which adds feature maps of different shapes where they overlap."""

from zoo.errors import ZooError
from zoo.formats.darknet.layer import DarknetLayer
from zoo.graph import Shape
from zoo.graph.spatial import pad_sides
from zoo.runtime import Symbol, mx


def shortcut(layer: DarknetLayer) -> Symbol:
    if len(layer.inputs) < 2:
        raise ZooError("it needs from=. Add it.")
    alpha, beta = layer.section.real("alpha", 1), layer.section.real("beta", 1)
    x = layer.inputs[0]
    for number, (other, shape) in enumerate(zip(layer.inputs[1:], layer.shapes[1:], strict=True), 1):
        if alpha != 1:  # Applies only where something is added.
            x = x * (1 + (alpha - 1) * _placed(mx.sym.ones_like(other), shape, layer.shape))
        added = _placed(other if beta == 1 else other * beta, shape, layer.shape)
        x = mx.sym.elemwise_add(x, added, name=layer.name + (f"_{number}" if number > 1 else ""))
    return layer.activated(x)


def _placed(x: Symbol, shape: Shape, target: Shape) -> Symbol:
    """Put ``x`` on the target's grid: sampled if it is larger, spread out if smaller, and zero elsewhere."""
    if shape == target:
        return x
    step, spread = max(1, shape[3] // target[3]), max(1, target[3] // shape[3])
    if (step, spread) != (max(1, shape[2] // target[2]), max(1, target[2] // shape[2])):
        raise ZooError(
            f"it cannot add {shape[1:]} to {target[1:]}: height and width differ in ratio. Check from=."
        )
    channels, height, width = map(min, shape[1:], target[1:])
    ends = (None, channels, height * step, width * step)
    x = mx.sym.slice(x, begin=(None,) * 4, end=ends, step=(1, 1, step, step))
    if spread > 1:
        x = pad_sides(mx.sym.reshape(x, (-1, height * width, 1, 1)), (0, 0), (spread - 1, spread - 1))
        x = mx.sym.transpose(mx.sym.reshape(x, (-1, width, spread, spread)), (0, 2, 1, 3))
        height, width = height * spread, width * spread
        x = mx.sym.reshape(x, (-1, channels, height, width))
    x = pad_sides(x, (0, 0), (target[2] - height, target[3] - width))
    if channels < target[1]:  # MXNet pads only the last two axes.
        x = pad_sides(mx.sym.reshape(x, (0, 1, channels, -1)), (0, 0), (target[1] - channels, 0))
        x = mx.sym.reshape(x, (0, *target[1:]))
    return x
