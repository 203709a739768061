"""The ONNX operators that move numbers without changing them."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from zoo.formats.onnx.call import OnnxCall
from zoo.formats.onnx.values import Known, OnnxTensor
from zoo.graph import Shape
from zoo.graph.node import UnsupportedError
from zoo.runtime import Symbol, mx

_MOST_AXES = 6
# A short list of indices becomes slices, which the CPU's passes know.
_MOST_INDICES = 64


def _to_shapes(call: OnnxCall, shapes: list[Shape]) -> Symbol:
    if all(
        new == (old[0], math.prod(old[1:])) for old, new in zip(call.tensor().shapes, shapes, strict=True)
    ):
        return mx.sym.flatten(call.x)
    return call.reshaped(call.x, shapes)


def _reshape(call: OnnxCall) -> Symbol:
    call.attribute("allowzero")  # An axis of size 0 is refused anyway.
    tensor, target = call.tensor(), call.known(1)
    first = _resolved(tensor.shape, target.arrays[0].tolist())
    if call.fixed_batch and target.is_fixed:
        return _to_shapes(call, [first, _for_other_batch(tensor, first, call.fixed_batch)])
    return _to_shapes(call, [first, _resolved(tensor.shapes[1], target.arrays[1].tolist())])


def _resolved(shape: Shape, target: list[int]) -> Shape:
    sizes = [size or (shape[axis] if axis < len(shape) else 0) for axis, size in enumerate(target)]
    if sizes.count(-1) == 1 and all(sizes):
        sizes[sizes.index(-1)] = math.prod(shape) // -math.prod(sizes)
    if math.prod(sizes) != math.prod(shape) or min(sizes, default=1) < 1:
        raise UnsupportedError(f"from {shape} to {tuple(target)}")
    return tuple(sizes)


def _for_other_batch(tensor: OnnxTensor, target: Shape, batch: int) -> Shape:
    """Work out a built-in shape for the other batch size.

    The batch takes the axis that keeps the images apart.
    """
    source = tensor.batch_axis or 0
    for axis, size in enumerate(target):
        if math.prod(target[:axis]) == math.prod(tensor.shape[:source]) and size % batch == 0:
            return (
                *target[:axis],
                size * tensor.shapes[1][source] // tensor.shape[source],
                *target[axis + 1 :],
            )
    raise UnsupportedError("that folds a fixed batch size into another axis")


def _flatten(call: OnnxCall) -> Symbol:
    axis = call.attribute("axis", 1)
    return _to_shapes(call, [(math.prod(one[:axis]), math.prod(one[axis:])) for one in call.tensor().shapes])


def _squeeze(call: OnnxCall) -> Symbol:
    axes = call.setting("axes", 1) or [axis for axis, size in enumerate(call.shape) if size == 1]
    axes = sorted(map(call.axis, axes))
    if len(axes) == len(call.shape):
        raise UnsupportedError("to a single number")
    return mx.sym.squeeze(call.x, axis=tuple(axes)) if axes else call.x


def _unsqueeze(call: OnnxCall) -> Symbol:
    x, axes = call.x, np.ravel(call.setting("axes", 1)).tolist()
    for axis in sorted(axis % (len(call.shape) + len(axes)) for axis in axes):
        x = mx.sym.expand_dims(x, axis)
    return x


def _transpose(call: OnnxCall) -> Symbol:
    if len(call.shape) > _MOST_AXES:
        raise UnsupportedError(f"of more than {_MOST_AXES} axes")
    return mx.sym.transpose(call.x, tuple(call.attribute("perm", reversed(range(len(call.shape))))))


def _concat(call: OnnxCall) -> Symbol:
    """Join the inputs. A constant, such as a class token, is repeated for each image."""
    tensor = next(one for one in call.inputs if isinstance(one, OnnxTensor))
    axis, parts = call.axis(call.attribute("axis", 1), tensor), []
    for slot, value in enumerate(call.inputs):
        if isinstance(value, Known) and not value.arrays[0].size:
            continue
        part = call.operand(slot)
        if isinstance(value, Known) and (batch := tensor.batch_axis) is not None:
            part = mx.sym.broadcast_like(part, call.symbol(tensor), lhs_axes=(batch,), rhs_axes=(batch,))
        parts.append(part)
    return mx.sym.concat(*parts, dim=axis)


def _split(call: OnnxCall) -> list[Symbol]:
    axis, count = call.axis(call.attribute("axis", 0)), call.attribute("num_outputs", call.output_count)
    sizes = call.setting("split", 1) or [-(-call.shape[axis] // count)] * count
    cuts = [min(cut, call.shape[axis]) for cut in accumulate(sizes, initial=0)]
    return [_cut(call.x, call.shape, axis, range(begin, end)) for begin, end in pairwise(cuts)]


def _cut(x: Symbol, shape: Shape, axis: int, kept: range) -> Symbol:
    if not kept:
        raise UnsupportedError("with an empty result")
    if kept.step < 0:
        return mx.sym.reverse(_cut(x, shape, axis, kept[::-1]), axis=axis)
    if kept.step == 1:
        return x if len(kept) == shape[axis] else mx.sym.slice_axis(x, axis, kept.start, kept.stop)
    whole = (None,) * axis
    return mx.sym.slice(x, (*whole, kept.start), (*whole, kept[-1] + 1), (*[1] * axis, kept.step))


def _slice(call: OnnxCall) -> Symbol:
    x, starts, ends = call.x, call.setting("starts", 1), call.setting("ends", 2)
    axes, steps = call.setting("axes", 3, range(len(starts))), call.setting("steps", 4, [1] * len(starts))
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        kept = [range(shape[axis])[slice(*bounds)] for shape in call.tensor().shapes]
        if any(one != range(shape[axis]) for one, shape in zip(kept, call.tensor().shapes, strict=True)):
            x = _cut(x, call.shape, call.axis(axis), kept[0])
    return x


def _reads_all_in_order(call: OnnxCall) -> bool:
    """Say whether a Gather only gives a flat tensor a shape, which is how PyTorch writes ``as_strided``."""
    indices = call.known(1)
    sizes = [math.prod(shape) for shape in call.tensor().shapes]
    pairs = list(zip(indices.arrays, sizes, strict=True))[: 1 if call.fixed_batch and indices.is_fixed else 2]
    return len(call.shape) == 1 and all(
        array.ndim > 1 and np.array_equal(array.ravel(), np.arange(size)) for array, size in pairs
    )


def _gather(call: OnnxCall) -> Symbol:
    if _reads_all_in_order(call):
        call.attribute("axis")
        first, second = (array.shape for array in call.known(1).arrays)
        if call.fixed_batch and first == second:
            second = _for_other_batch(call.tensor(), first, call.fixed_batch)
        return call.reshaped(call.x, [first, second])
    axis, indices = call.axis(call.attribute("axis", 0)), call.known(1).fixed()
    if not indices.size or indices.ndim + len(call.shape) == 1:
        raise UnsupportedError("that gives nothing, or a single number")
    places = [range(call.shape[axis])[index] for index in indices.ravel().tolist()]
    if indices.ndim > 1 or indices.size > _MOST_INDICES:
        return mx.sym.take(call.x, call.constant("indices", np.reshape(places, indices.shape)), axis)
    parts = [mx.sym.slice_axis(call.x, axis, place, place + 1) for place in places]
    return mx.sym.concat(*parts, dim=axis) if indices.ndim else mx.sym.squeeze(parts[0], axis=axis)


def _expand(call: OnnxCall) -> Symbol:
    tensor = call.tensor()
    pairs = zip(tensor.shapes, call.known(1).arrays, strict=True)
    first, second = (np.broadcast_shapes(shape, tuple(target.tolist())) for shape, target in pairs)
    sizes = [size if size == other else 1 for size, other in zip(first, second, strict=True)]
    if [size for size, other in zip(first, second, strict=True) if size != other] != [
        tensor.shape[axis] for axis in [tensor.batch_axis] if axis is not None
    ]:
        raise UnsupportedError("along the batch")
    return mx.sym.broadcast_add(call.x, call.constant("zeros", np.zeros(sizes, np.float32)))


def _pad(call: OnnxCall) -> Symbol:
    mode, pads = call.require("mode", "constant", "edge", "reflect"), call.setting("pads", 1)
    options = {"mode": mode, "constant_value": np.ravel(call.setting("value", 2, 0))[0].item()}
    axes = call.setting("axes", 3, range(len(call.shape)))
    widths = {
        call.axis(axis): pair for axis, *pair in zip(axes, pads, pads[len(axes) :], strict=False) if any(pair)
    }
    if min(pads) < 0 or (
        mode == "reflect" and any(max(pair) >= call.shape[axis] for axis, pair in widths.items())
    ):
        raise UnsupportedError("with a negative pad, or one that reflects more than there is")
    if len(call.shape) == 4 and widths.keys() <= {2, 3}:
        return mx.sym.pad(
            call.x, pad_width=(0, 0, 0, 0, *widths.get(2, (0, 0)), *widths.get(3, (0, 0))), **options
        )
    x, shapes = call.x, [list(shape) for shape in call.tensor().shapes]
    for axis, pair in widths.items():  # MXNet pads only the last two of four axes.
        x = call.reshaped(
            x, [(math.prod(one[:axis]), 1, one[axis], math.prod(one[axis + 1 :])) for one in shapes]
        )
        for shape in shapes:
            shape[axis] += sum(pair)
        x = call.reshaped(mx.sym.pad(x, pad_width=(0, 0, 0, 0, *pair, 0, 0), **options), shapes)
    return x


def _depth_to_space(call: OnnxCall) -> Symbol:
    """Move channels into space with MXNet's codes for axes, so that it runs at any image size."""
    side = call.attribute("blocksize")
    if call.require("mode", "DCR", "CRD") == "CRD":
        x, order = mx.sym.reshape(call.images, (0, -4, -1, side * side, -2)), (0, 1, 4, 2, 5, 3)
        x = mx.sym.reshape(x, (0, 0, -4, side, side, -2))
    else:
        x, order = mx.sym.reshape(call.images, (0, -4, side * side, -1, -2)), (0, 3, 4, 1, 5, 2)
        x = mx.sym.reshape(x, (0, -4, side, side, -2))
    return mx.sym.reshape(mx.sym.transpose(x, order), (0, 0, -3, -3))


def _space_to_depth(call: OnnxCall) -> Symbol:
    side, is_crd = call.attribute("blocksize"), call.require("mode", "DCR", "CRD") == "CRD"
    x = mx.sym.reshape(call.images, (0, 0, -4, -1, side, -4, -1, side))
    x = mx.sym.transpose(x, (0, 1, 3, 5, 2, 4) if is_crd else (0, 3, 5, 1, 2, 4))
    return mx.sym.reshape(mx.sym.reshape(x, (0, -3, -2)), (0, -3, -2))


SHAPES: dict[str, Callable[[OnnxCall], Any]] = {
    "Concat": _concat,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "Identity": lambda call: call.x,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
