"""The ATen operators that move numbers without changing them."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch

from zoo.formats.aten.net import LARGEST, AtenCall, Converter, Net, Result, Value
from zoo.formats.layer import Tensor
from zoo.graph.batch_axis import with_size
from zoo.graph.node import UnsupportedError
from zoo.graph.spatial import as_rows, pad_image
from zoo.runtime import mx

_RESHAPES = ("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten")
_EXPANDS = ("expand", "expand_as", "broadcast_to")
_SAME = ("alias", "clone", "contiguous", "lift_fresh_copy", "to", "_to_copy", "type_as")
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


def _reshape(call: AtenCall, x: Tensor, *_settings: Any) -> Result:
    return call.net.reshape(x, call.shape)


def _swap(call: AtenCall, x: Tensor, first: int = 0, second: int = -1) -> Result:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return call.net.permute(x, order)


def _move(call: AtenCall, x: Tensor, source: Any, destination: Any) -> Result:
    """Find the order from a stand-in whose axes all differ in size."""
    marked = torch.empty([axis + 2 for axis in range(x.rank)], device="meta")
    return call.net.permute(x, [size - 2 for size in marked.movedim(source, destination).shape])


def _slice(call: AtenCall, x: Tensor, axis: int, start: int | None, end: int | None, step: int) -> Result:
    kept = range(x.shape[axis])[start:end:step]
    return call.net.narrow(x, axis, kept.start, kept.stop, step)


def _narrow(call: AtenCall, x: Tensor, axis: int, start: int, length: int) -> Tensor:
    start %= x.shape[axis]
    return call.net.narrow(x, axis, start, start + length)


def _select(call: AtenCall, x: Tensor, axis: int, index: int) -> Result:
    return call.net.reshape(_narrow(call, x, axis, index, 1), call.shape)


def _split(call: AtenCall, x: Tensor, _sizes: Any, axis: int) -> list[Result]:
    sizes = [shape[axis] for shape in call.shapes]
    if len(sizes) > 1 and len(set(sizes)) == 1:
        return list(mx.sym.split(x.symbol, len(sizes), call.net.along(x, axis)))
    cuts = accumulate(sizes, initial=0)
    return [call.net.narrow(x, axis, start, end) for start, end in pairwise(cuts)]


def _unbind(call: AtenCall, x: Tensor, axis: int) -> list[Result]:
    axis = call.net.along(x, axis)
    if x.shape[axis] == 1 or x.rank == 1:
        return [_select(call, x, axis, index) for index in range(x.shape[axis])]
    return list(mx.sym.split(x.symbol, x.shape[axis], axis, squeeze_axis=True))


def _concat(call: AtenCall, parts: Sequence[Value], axis: int) -> Result:
    return call.net.concat([call.net.tensor(part) for part in parts if math.prod(part.shape)], axis)


def _stack(call: AtenCall, parts: Sequence[Value], axis: int) -> Result:
    shape = with_size(call.shape, axis % len(call.shape), 1)
    return call.net.concat([call.net.reshape(call.net.tensor(part), shape) for part in parts], axis)


def _repeat(call: AtenCall, x: Tensor, _counts: Sequence[int]) -> Result:
    net = call.net
    x = net.with_rank(x, len(call.shape))
    for axis, size in enumerate(call.shape):
        x = _repeated(net, x, axis, size // x.shape[axis], tiles=True)
    return x


def _repeat_interleave(call: AtenCall, x: Tensor, count: Any, axis: int | None, _size: Any) -> Result:
    if not isinstance(count, int) or axis is None:
        raise UnsupportedError("other than by one count along an axis")
    return _repeated(call.net, x, axis % x.rank, count, tiles=False)


def _repeated(net: Net, x: Tensor, axis: int, count: int, tiles: bool) -> Tensor:
    """Repeat an axis as a whole, as ``tile`` does, or else each element, as ``repeat_interleave`` does."""
    if count == 1:
        return x
    cut = axis if tiles else axis + 1
    before, after = math.prod(x.shape[:cut]), math.prod(x.shape[cut:])
    copies = net.expand(net.reshape(x, (before, 1, after)), (before, count, after))
    return net.reshape(copies, with_size(x.shape, axis, x.shape[axis] * count))


def _roll(call: AtenCall, x: Tensor, shifts: Sequence[int], axes: Sequence[int]) -> Result:
    if not axes:
        raise UnsupportedError("without an axis")
    net = call.net
    for shift, axis in zip(shifts, axes, strict=True):
        cut = -shift % x.shape[axis]
        if cut:
            x = net.concat([net.narrow(x, axis, cut, x.shape[axis]), net.narrow(x, axis, 0, cut)], axis)
    return x


def _flip(call: AtenCall, x: Tensor, axes: Sequence[int]) -> Result:
    return mx.sym.reverse(x.symbol, axis=tuple(call.net.along(x, axis) for axis in axes))


def pad(
    call: AtenCall, x: Tensor, widths: Sequence[int], mode: str = "constant", value: Any = None
) -> Tensor:
    """Pad from the last axis backwards. A negative width cuts."""
    if mode not in _PAD_MODES:
        raise UnsupportedError(f"with mode={mode}")
    net, sides = call.net, {}
    for place in range(len(widths) // 2):
        axis, (before, after) = x.rank - 1 - place, widths[2 * place : 2 * place + 2]
        x = net.narrow(x, axis, max(0, -before), x.shape[axis] - max(0, -after))
        if max(before, after) > 0:
            sides[net.along(x, axis)] = max(0, before), max(0, after)
    shape = tuple(size + sum(sides.get(axis, ())) for axis, size in enumerate(x.shape))
    mode, value = _PAD_MODES[mode], max(-LARGEST, min(value or 0, LARGEST))
    if sides and x.rank == 4 and sides.keys() <= {2, 3}:
        return Tensor(pad_image(x.symbol, sides, mode, value), shape)
    sizes = list(x.shape)
    for axis, pair in sides.items():
        rows = net.reshape(x, as_rows(sizes, axis))
        sizes[axis] = shape[axis]
        x = Tensor(pad_image(rows.symbol, {2: pair}, mode, value), as_rows(sizes, axis))
    return net.reshape(x, shape)


def _index(call: AtenCall, x: Value, indices: Sequence[Value | None]) -> Result:
    """Index neighbouring axes by constants, as one axis."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if isinstance(index, torch.Tensor) and index.dtype != torch.bool]
    if not isinstance(x, Tensor) or len(given) != len(axes) or axes[-1] - axes[0] != len(axes) - 1:
        raise UnsupportedError("other than by constant numbers on neighbouring axes")
    sizes = x.shape[axes[0] : axes[-1] + 1]
    merged = call.net.reshape(x, (*x.shape[: axes[0]], math.prod(sizes), *x.shape[axes[-1] + 1 :]))
    call.net.along(merged, axes[0])
    return call.net.take(merged, axes[0], torch.arange(math.prod(sizes)).reshape(sizes)[tuple(given)])


def _index_select(call: AtenCall, x: Value, axis: int, index: Value) -> Result:
    return _index(call, x, [*[None] * (axis % len(x.shape)), index])


def _unfold(call: AtenCall, x: Tensor, axis: int, size: int, step: int) -> Result:
    axis = call.net.along(x, axis)
    patches = call.net.take(x, axis, torch.arange(x.shape[axis]).unfold(0, size, step))
    return call.net.permute(patches, [*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1])


def _patch_indices(sizes: Sequence[int], *geometry: Sequence[int]) -> torch.Tensor:
    """Return the index of each patch's pixels in a padded feature map, as (place in the kernel, patch)."""
    kernel, dilation, padding, stride = geometry
    padded = [size + 2 * side for size, side in zip(sizes, padding, strict=True)]
    places = torch.arange(math.prod(padded), dtype=torch.float64).reshape(1, 1, *padded)
    return torch.ops.aten.im2col(places, kernel, dilation, (0, 0), stride)[0].long()


def _im2col(call: AtenCall, x: Tensor, *geometry: Sequence[int]) -> Result:
    down, across = geometry[2]
    padded = pad(call, x, (across, across, down, down))
    flat = call.net.reshape(padded, (*x.shape[:-2], math.prod(padded.shape[-2:])))
    return call.net.reshape(call.net.take(flat, -1, _patch_indices(x.shape[-2:], *geometry)), call.shape)


def _col2im(call: AtenCall, x: Tensor, sizes: Sequence[int], *geometry: Sequence[int]) -> Result:
    """Sum patches into a feature map. Each pixel gathers its terms, and a zero for each that it lacks."""
    net, (down, across) = call.net, geometry[2]
    pixels = _patch_indices(sizes, *geometry).flatten()
    counts = torch.bincount(pixels, minlength=(sizes[0] + 2 * down) * (sizes[1] + 2 * across))
    order = pixels.argsort(stable=True)
    turns = torch.arange(len(pixels)) - (counts.cumsum(0) - counts)[pixels[order]]
    terms = torch.full((int(counts.max()), len(counts)), len(pixels))
    terms[turns, pixels[order]] = order
    terms = terms.unflatten(1, (sizes[0] + 2 * down, -1))
    inside = terms.narrow(1, down, sizes[0]).narrow(2, across, sizes[1])
    with_zero = pad(call, net.reshape(x, (*call.shape[:-2], 1, len(pixels))), (0, 1))
    picked = net.take(net.reshape(with_zero, (*call.shape[:-2], len(pixels) + 1)), -1, inside)
    return mx.sym.sum(picked.symbol, axis=picked.rank - 3)


def _pixel_shuffle(call: AtenCall, x: Tensor, side: int) -> Result:
    net, (*_, height, width) = call.net, x.shape
    blocks = net.reshape(x, (math.prod(call.shape[:-2]), side, side, height, width))
    return net.reshape(net.permute(blocks, (0, 3, 1, 4, 2)), call.shape)


def _pixel_unshuffle(call: AtenCall, x: Tensor, side: int) -> Result:
    net, (*_, height, width) = call.net, call.shape
    blocks = net.reshape(x, (math.prod(x.shape[:-2]), height, side, width, side))
    return net.reshape(net.permute(blocks, (0, 2, 4, 1, 3)), call.shape)


def _slice_scatter(
    call: AtenCall, x: Value, part: Value, axis: int, start: Any, end: Any, step: int
) -> Result:
    """Write into a slice."""
    if step != 1:
        raise UnsupportedError("with a step")
    net, size = call.net, call.shape[axis]
    whole, covered = net.tensor(x), range(size)[start:end]
    parts = [net.tensor(part)]
    if covered.start:
        parts.insert(0, net.narrow(whole, axis, 0, covered.start))
    if covered.stop < size:
        parts.append(net.narrow(whole, axis, covered.stop, size))
    return net.concat(parts, axis)


def _select_scatter(call: AtenCall, x: Value, part: Value, axis: int, index: int) -> Result:
    shape, start = with_size(call.shape, axis % len(call.shape), 1), index % call.shape[axis]
    return _slice_scatter(call, x, call.net.reshape(call.net.tensor(part), shape), axis, start, start + 1, 1)


SHAPES: dict[str, Converter] = {
    **dict.fromkeys((*_RESHAPES, *_SAME, "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(_EXPANDS, lambda call, x, *_: call.net.expand(x, call.shape)),
    **dict.fromkeys(("transpose", "swapaxes", "t"), _swap),
    **dict.fromkeys(("split", "split_with_sizes", "chunk", "tensor_split"), _split),
    **dict.fromkeys(("cat", "concat"), _concat),
    **dict.fromkeys(("repeat", "tile"), _repeat),
    **dict.fromkeys(("movedim", "moveaxis"), _move),
    "col2im": _col2im,
    "constant_pad_nd": lambda call, x, widths, value: pad(call, x, widths, "constant", value),
    "copy": lambda call, _, source, *_rest: call.net.expand(call.net.tensor(source), call.shape),
    "detach": lambda _, x: mx.sym.BlockGrad(x.symbol),
    "embedding": lambda call, table, indices, *_: _index(call, table, [indices]),
    "flip": _flip,
    "im2col": _im2col,
    "index": _index,
    "index_select": _index_select,
    "mT": lambda call, x: _swap(call, x, -2, -1),
    "narrow": _narrow,
    "numpy_T": lambda call, x: call.net.permute(x, range(x.rank)[::-1]),
    "pad": pad,
    "permute": lambda call, x, order: call.net.permute(x, order),
    "pixel_shuffle": _pixel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
    "repeat_interleave": _repeat_interleave,
    "roll": _roll,
    "select": _select,
    "select_scatter": _select_scatter,
    "slice": _slice,
    "slice_scatter": _slice_scatter,
    "stack": _stack,
    "unbind": _unbind,
    "unfold": _unfold,
    "zero": lambda call, _: call.net.tensor(torch.zeros(()).expand(call.shape)),
}
