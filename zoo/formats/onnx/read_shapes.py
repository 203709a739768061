"""The ONNX operators that move numbers without changing them."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from zoo.formats.onnx.call import OnnxCall
from zoo.formats.onnx.values import Known, OnnxTensor
from zoo.graph import Shape
from zoo.graph.batch_axis import axis_after_reshape, differing_axes, with_size
from zoo.graph.node import UnsupportedError
from zoo.graph.spatial import as_rows, pad_image, slice_range
from zoo.runtime import Symbol, mx

_MOST_AXES = 6
# A short list of indices becomes slices, which the CPU's passes know.
_MOST_INDICES = 64


def _to_shapes(call: OnnxCall, shapes: list[Shape]) -> Symbol:
    if shapes == [(old[0], math.prod(old[1:])) for old in call.tensor().shapes]:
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
    """Work out, for the second batch size, a target shape that has the first built in."""
    source = min(tensor.batch_axes, default=0)
    axis = axis_after_reshape(tensor.shape, source, target, batch)
    if axis is None:
        raise UnsupportedError("that folds a fixed batch size into another axis")
    return with_size(target, axis, target[axis] * tensor.shapes[1][source] // tensor.shape[source])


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
        if isinstance(value, Known) and tensor.batch_axes:
            batch = tuple(tensor.batch_axes)
            part = mx.sym.broadcast_like(part, call.symbol(tensor), lhs_axes=batch, rhs_axes=batch)
        parts.append(part)
    return mx.sym.concat(*parts, dim=axis)


def _split(call: OnnxCall) -> list[Symbol]:
    axis, count = call.axis(call.attribute("axis", 0)), call.attribute("num_outputs", call.output_count)
    sizes = call.setting("split", 1) or [-(-call.shape[axis] // count)] * count
    cuts = [min(cut, call.shape[axis]) for cut in accumulate(sizes, initial=0)]
    return [slice_range(call.x, axis, range(*ends), call.shape[axis]) for ends in pairwise(cuts)]


def _slice(call: OnnxCall) -> Symbol:
    x, starts, ends = call.x, call.setting("starts", 1), call.setting("ends", 2)
    axes, steps = call.setting("axes", 3, range(len(starts))), call.setting("steps", 4, [1] * len(starts))
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        kept = [range(shape[axis])[slice(*bounds)] for shape in call.tensor().shapes]
        if any(one != range(shape[axis]) for one, shape in zip(kept, call.tensor().shapes, strict=True)):
            x = slice_range(x, call.axis(axis), kept[0], call.shape[axis])
    return x


def _reads_all_in_order(call: OnnxCall) -> bool:
    """Say whether a Gather only gives a flat tensor a shape, which is how PyTorch writes ``as_strided``."""
    indices = call.known(1)
    if len(call.shape) != 1 or len(indices.shape) < 2:
        return False
    pairs = list(zip(indices.arrays, call.tensor().shapes, strict=True))
    if call.fixed_batch and indices.is_fixed:
        pairs = pairs[:1]
    return all(np.array_equal(array.ravel(), np.arange(size)) for array, (size,) in pairs)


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
    if not indices.ndim:
        return mx.sym.squeeze(parts[0], axis=axis)
    return mx.sym.concat(*parts, dim=axis)


def _expand(call: OnnxCall) -> Symbol:
    tensor = call.tensor()
    pairs = zip(tensor.shapes, call.known(1).arrays, strict=True)
    first, second = (np.broadcast_shapes(shape, tuple(target.tolist())) for shape, target in pairs)
    batch_axes = differing_axes(first, second)
    if [first[axis] for axis in batch_axes] != [tensor.shape[axis] for axis in tensor.batch_axes]:
        raise UnsupportedError("along the batch")
    sizes = [1 if axis in batch_axes else size for axis, size in enumerate(first)]
    return mx.sym.broadcast_add(call.x, call.constant("zeros", np.zeros(sizes, np.float32)))


def _pad(call: OnnxCall) -> Symbol:
    mode, pads = call.require("mode", "constant", "edge", "reflect"), call.setting("pads", 1)
    value = np.ravel(call.setting("value", 2, 0))[0].item()
    axes = call.setting("axes", 3, range(len(call.shape)))
    sides = zip(axes, pads, pads[len(axes) :], strict=False)
    widths = {call.axis(axis): pair for axis, *pair in sides if any(pair)}
    exceeds_input = any(max(pair) >= call.shape[axis] for axis, pair in widths.items())
    if min(pads) < 0 or (mode == "reflect" and exceeds_input):
        raise UnsupportedError("with a negative pad, or one that reflects more than there is")
    if len(call.shape) == 4 and widths.keys() <= {2, 3}:
        return pad_image(call.x, widths, mode, value)
    x, shapes = call.x, list(call.tensor().shapes)
    for axis, pair in widths.items():
        rows = call.reshaped(x, [as_rows(shape, axis) for shape in shapes])
        shapes = [with_size(shape, axis, shape[axis] + sum(pair)) for shape in shapes]
        x = call.reshaped(pad_image(rows, {2: pair}, mode, value), shapes)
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
