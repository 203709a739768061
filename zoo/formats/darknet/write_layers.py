"""One small function for each plain layer, which appends its sections."""

from collections.abc import Callable
from typing import Any

import numpy as np

from zoo.formats.darknet import write_weighted
from zoo.formats.darknet.activations import ACTIVATIONS
from zoo.formats.darknet.draft import LATE_ACTIVATIONS, DarknetDraft
from zoo.formats.darknet.layers import darknet_grid
from zoo.formats.darknet.write_weighted import by_channel, convolution, strides
from zoo.formats.plain import layers as plain
from zoo.formats.plain import moves
from zoo.formats.plain.layers import PlainLayer
from zoo.formats.plain.written import unless
from zoo.graph.node import UnsupportedError


def _section(draft: DarknetDraft, layer: PlainLayer, kind: str, **options: Any) -> None:
    draft.continue_from(layer.source)
    draft.add(layer.name, kind, **options)


def _input(draft: DarknetDraft, layer: plain.Input) -> None:
    """Only the first section can read the images, so copy them if several layers do, or a route does."""
    match draft.readers[layer]:
        case [plain.Move() as move]:
            needs_copy = _block_of(draft, move) is not None or _is_placed(draft, move)
        case readers:
            needs_copy = len(readers) != 1 or len(readers[0].inputs) > 1
    if needs_copy:
        draft.add("the images", "maxpool", size=1, stride=1, padding=0)


def _affine(draft: DarknetDraft, layer: plain.Affine) -> None:
    if not layer.is_by_channel:
        raise UnsupportedError("with a number for each pixel")
    by_channel(draft, layer, *layer.by_channel())


def _function(draft: DarknetDraft, layer: plain.Function) -> None:
    if layer.kind not in ACTIVATIONS:
        raise UnsupportedError(layer.kind)
    if layer.kind in LATE_ACTIVATIONS:
        by_channel(draft, layer)
    else:
        _section(draft, layer, "activation", activation=layer.kind)


def _pool(draft: DarknetDraft, layer: plain.Pool) -> None:
    kernel, channels, outputs = layer.kernel, layer.shape[0], layer.shape[1:]
    if layer.divisors is None:
        _section(draft, layer, "maxpool", **_pool_options(layer))
        return
    divisors = np.outer(*layer.divisors)
    if not np.ptp(divisors) and layer.grid.outputs() == outputs:
        weight = np.full((channels, 1, *kernel.size), 1 / divisors[0, 0])
        mean = plain.Convolution(layer.name, layer.inputs, layer.shape, weight, None, kernel, channels)
        convolution(draft, mean, layer)
        return
    if not all(map(np.array_equal, layer.grid.covered(outputs), layer.divisors)):
        raise UnsupportedError("that rounds up and counts its padding")
    _section(draft, layer, "local_avgpool", **_pool_options(layer))


def _pool_options(layer: plain.Pool) -> dict[str, object]:
    """Find the padding, which is the total of both sides with any odd pixel after."""
    kernel, size, before = layer.kernel, layer.kernel.size[0], layer.kernel.pad[0]
    for padding in (size - 1, 2 * before, 2 * before + 1):
        grid = darknet_grid(layer.source.shape[1:], size, kernel.stride, padding)
        if (grid.kernel, grid.before, grid.outputs()) == (kernel.size, kernel.pad, layer.shape[1:]):
            return {"size": size, **strides(kernel.stride), **unless(size - 1, padding=padding)}
    raise UnsupportedError("with kernels that Darknet cannot place")


def _global_pool(draft: DarknetDraft, layer: plain.GlobalPool) -> None:
    _, height, width = layer.source.shape
    if not layer.is_maximum:
        _section(draft, layer, "avgpool")
    elif height == width:
        _section(draft, layer, "maxpool", size=height, stride=height, padding=0)
    else:
        raise UnsupportedError("that takes the maximum of a feature map that is not square")


def _combine(draft: DarknetDraft, layer: plain.Combine) -> None:
    if layer.kind not in ("add", "mul"):
        raise UnsupportedError(f"by {layer.kind}")
    earlier, later = sorted(layer.inputs, key=lambda one: -2 if _is_placed(draft, one) else draft.places[one])
    draft.continue_from(later)
    source = {"from": draft.offset(earlier.source if _is_placed(draft, earlier) else earlier)}
    if layer.kind == "mul":
        draft.add(layer.name, "sam", (), **source)
        return
    activation = draft.take_activation(layer, lambda kind: kind in ACTIVATIONS and kind != "hard_mish")
    draft.add(layer.name, "shortcut", (), **source, activation=activation)


def _is_placed(draft: DarknetDraft, layer: PlainLayer) -> bool:
    """Say whether it only fits a feature map to a sum of another shape, as a shortcut does by itself."""
    match draft.readers[layer]:
        case [plain.Combine(kind="add", inputs=[first, second])] if second is layer and first is not layer:
            return isinstance(layer, plain.Move) and np.array_equal(layer.index, _placement(layer))
    return False


def _placement(layer: PlainLayer) -> plain.Array:
    """Return the index by which a shortcut samples a larger feature map, or spreads a smaller one."""
    source, index = layer.source.shape, np.zeros(layer.shape, np.int64)
    step, spread = source[2] // layer.shape[2], layer.shape[2] // source[2]
    if (step, spread) == (source[1] // layer.shape[1], layer.shape[1] // source[1]):
        channels, height, width = map(min, source, layer.shape)
        step, spread = max(step, 1), max(spread, 1)
        sampled = moves.in_order(source)[:channels, : height * step : step, : width * step : step]
        index[:channels, : height * spread : spread, : width * spread : spread] = sampled
    return index


def _gate(draft: DarknetDraft, layer: plain.Gate) -> None:
    draft.continue_from(layer.inputs[1])
    draft.add(layer.name, "scale_channels", (), **{"from": draft.offset(layer.inputs[0])})


def _concat(draft: DarknetDraft, layer: plain.Concat) -> None:
    draft.add(layer.name, "route", layers=",".join(str(draft.offset(one)) for one in layer.inputs))


def _move(draft: DarknetDraft, layer: plain.Move) -> None:
    (channels, height, width), (_, rows, columns) = layer.source.shape, layer.shape
    block = _block_of(draft, layer)
    if _is_placed(draft, layer):
        return
    centre = moves.cropped(layer.source.shape, (height - rows) // 2, (width - columns) // 2, layer.shape)
    if block is not None:
        groups = channels // layer.shape[0]
        draft.add(layer.name, "route", layers=draft.offset(layer.source), groups=groups, group_id=block)
    elif np.array_equal(layer.index, centre):
        draft.continue_from(layer.source)
        options = {"crop_height": rows, "crop_width": columns}
        if not draft.take_next(layer, plain.Affine, _is_crop_adjustment):
            options["noadjust"] = 1
        draft.add(layer.name, "crop", (), **options)
    else:
        convolution(draft, moves.as_convolution(layer), layer)


def _is_crop_adjustment(layer: plain.Affine) -> bool:
    return layer.is_uniform and (layer.scale.item(), layer.shift.item()) == (2, -1)


def _block_of(draft: DarknetDraft, layer: plain.Move) -> int | None:
    """Say which of several equal blocks of channels it takes, if a route may do that."""
    run = moves.range_of(layer)
    if draft.avoids_fork or not run or layer.source.shape[0] % len(run) or run.start % len(run):
        return None
    return run.start // len(run)


def _softmax(draft: DarknetDraft, layer: plain.Softmax) -> None:
    if layer.shape[1:] != (1, 1):
        raise UnsupportedError("of a feature map")
    _section(draft, layer, "softmax", groups=1)


WRITERS: dict[type, Callable[[DarknetDraft, Any], None]] = {
    plain.Input: _input,
    plain.Refused: lambda *_: None,
    plain.Convolution: convolution,
    plain.Dense: write_weighted.dense,
    plain.BatchNorm: by_channel,
    plain.Affine: _affine,
    plain.Function: _function,
    plain.Pool: _pool,
    plain.GlobalPool: _global_pool,
    plain.Combine: _combine,
    plain.Gate: _gate,
    plain.Concat: _concat,
    plain.Move: _move,
    plain.Dropout: lambda draft, layer: _section(draft, layer, "dropout", probability=layer.rate),
    plain.Softmax: _softmax,
}
