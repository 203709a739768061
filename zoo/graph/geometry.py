"""What MXNet's settings mean for windows, axes and shapes. Both exporters read them through this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from zoo.graph.program import Operator, UnsupportedError


@dataclass(frozen=True)
class Window:
    """Of a convolution or a pool. ``pad`` is on both sides."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    pad: tuple[int, ...]
    dilation: tuple[int, ...]
    rounds_up: bool = False

    def overhang(self, sizes: Sequence[int]) -> list[int]:
        """How far the last window reaches beyond the padding."""
        axes = zip(sizes, self.kernel, self.stride, self.pad, strict=True)
        return [(k - size - 2 * p) % s if self.rounds_up else 0 for size, k, s, p in axes]

    def ends_in_padding(self, sizes: Sequence[int]) -> list[bool]:
        """Whether the last window holds no pixel. MXNet keeps such a window, and the others drop it."""
        return [p + over >= k for k, p, over in zip(self.kernel, self.pad, self.overhang(sizes), strict=True)]


def window_of(operator: Operator) -> Window:
    operator.require("layout", "NCHW", "NCW", "NCDHW")
    operator.require("pooling_convention", "valid", "full")
    ones = (1,) * (operator.rank - 2)
    window = Window(
        operator.integers("kernel", ones),
        operator.integers("stride", ones),
        operator.integers("pad", (0,) * len(ones)),
        operator.integers("dilate", ones),
        operator.text("pooling_convention") == "full",
    )
    if operator.op == "Pooling" and any(p >= k for p, k in zip(window.pad, window.kernel, strict=True)):
        raise UnsupportedError("with a pad as large as its kernel")
    return window


def output_padding(operator: Operator) -> tuple[int, ...]:
    """A deconvolution's."""
    if any(operator.integers("target_shape")):
        raise UnsupportedError("with target_shape")
    return operator.integers("adj", (0,) * (operator.rank - 2))


def reduced_axes(operator: Operator) -> list[int]:
    named = {axis % operator.rank for axis in operator.integers("axis")}
    return [axis for axis in range(operator.rank) if not named or (axis in named) != operator.flag("exclude")]


def normalized_axes(operator: Operator) -> list[int]:
    """L2Normalization's."""
    first = {"channel": 1, "instance": 1, "spatial": 2}[mode := operator.text("mode", "instance")]
    return [1] if mode == "channel" else list(range(first, operator.rank))


def softmax_axis(operator: Operator) -> int:
    operator.require("use_length", "False", "0")
    if operator.op != "SoftmaxActivation":
        return operator.axis(default=-1)
    if operator.rank > 2 and operator.text("mode") != "channel":  # MXNet's code and its manual disagree.
        raise UnsupportedError("of a map, with mode=instance")
    return 1


def permutation(operator: Operator) -> list[int]:
    """Of transpose or SwapAxis."""
    axes = list(range(operator.rank))
    if operator.op == "transpose":
        return [axis % len(axes) for axis in operator.integers("axes")] or axes[::-1]
    first, second = operator.axis("dim1"), operator.axis("dim2")
    axes[first], axes[second] = second, first
    return axes


def slices(operator: Operator) -> tuple[slice, ...]:
    """Of slice or slice_axis, as Python writes them."""
    begins, ends = operator.bounds("begin"), operator.bounds("end")
    if operator.op == "slice_axis":
        return (*[slice(None)] * operator.axis(), slice(begins[0], ends[0] if ends else None))
    steps = operator.bounds("step") or [None] * len(begins)
    if any(step is not None and step < 1 for step in steps):
        raise UnsupportedError("with a step below 1")
    return tuple(slice(*one) for one in zip(begins, ends, steps, strict=True))


def matched_axes(operator: Operator) -> dict[int, int]:
    """For broadcast_like and slice_like: which axis of the second input sizes each of the first."""
    own = operator.integers("lhs_axes") or operator.integers("axes", tuple(range(operator.rank)))
    other = operator.integers("rhs_axes", own)
    return {one % operator.rank: two % len(operator.shapes[1]) for one, two in zip(own, other, strict=True)}


def reshaped(sizes: Sequence[Any], codes: Sequence[int]) -> list[Any]:
    """MXNet's Reshape: 0 keeps an axis, -2 the rest, -3 joins two and -4 splits one. One -1 may remain."""
    result: list[Any] = []
    axis = place = 0
    while place < len(codes):
        code, place = codes[place], place + 1
        if code == -2:
            result, axis = result + list(sizes[axis:]), len(sizes)
        elif code == -3:
            result, axis = [*result, sizes[axis] * sizes[axis + 1]], axis + 2
        elif code == -4:
            first, second = codes[place : place + 2]
            result += [
                sizes[axis] // second if first == -1 else first,
                sizes[axis] // first if second == -1 else second,
            ]
            axis, place = axis + 1, place + 2
        else:
            result, axis = [*result, code or sizes[axis]], axis + 1
    return result
