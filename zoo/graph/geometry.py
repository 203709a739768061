"""What MXNet's settings mean for kernels, axes and shapes. Both exporters read them through this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from zoo.graph.node import Node, Shape, UnsupportedError
from zoo.graph.spatial import KernelGrid


@dataclass(frozen=True)
class Kernel:
    """The size and steps of a convolution's or a pool's kernel. ``pad`` is on both sides."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    pad: tuple[int, ...]
    dilation: tuple[int, ...]
    rounds_up: bool = False

    def on(self, sizes: Shape) -> KernelGrid:
        return KernelGrid(sizes, self.size, self.stride, self.pad, self.pad)

    def overhang(self, sizes: Sequence[int]) -> list[int]:
        """Say how far the last output's kernel reaches beyond the padding."""
        axes = zip(sizes, self.size, self.stride, self.pad, strict=True)
        return [(k - size - 2 * p) % s if self.rounds_up else 0 for size, k, s, p in axes]

    def ends_in_padding(self, sizes: Sequence[int]) -> list[bool]:
        """Say whether the last output's kernel covers no pixel. Only MXNet keeps such an output."""
        return [p + over >= k for k, p, over in zip(self.size, self.pad, self.overhang(sizes), strict=True)]


def kernel_of(node: Node) -> Kernel:
    node.require("layout", "NCHW", "NCW", "NCDHW")
    ones = (1,) * (node.rank - 2)
    size, stride, pad = node["kernel"] or ones, node["stride"] or ones, node["pad"] or (0,) * len(ones)
    if node.op != "Pooling":
        return Kernel(size, stride, pad, node["dilate"] or ones)
    node.require("pooling_convention", "valid", "full")
    if any(p >= k for p, k in zip(pad, size, strict=True)):
        raise UnsupportedError("with a pad as large as its kernel")
    return Kernel(size, stride, pad, ones, rounds_up=node["pooling_convention"] == "full")


def output_padding(node: Node) -> tuple[int, ...]:
    """Return what a deconvolution adds at the end of each axis."""
    if any(node["target_shape"]):
        raise UnsupportedError("with target_shape")
    return node["adj"] or (0,) * (node.rank - 2)


def reduced_axes(node: Node) -> list[int]:
    named = {axis % node.rank for axis in node["axis"]}
    return [axis for axis in range(node.rank) if not named or (axis in named) != node["exclude"]]


def normalized_axes(node: Node) -> list[int]:
    """List the axes that L2Normalization sums over."""
    if node["mode"] == "channel":
        return [1]
    return list(range(2 if node["mode"] == "spatial" else 1, node.rank))


def softmax_axis_and_temperature(node: Node) -> tuple[int, float]:
    if node.op != "SoftmaxActivation":
        node.require("use_length", False)
        return node.axis(), node["temperature"]
    if node.rank > 2 and node["mode"] != "channel":  # MXNet's code and its manual disagree.
        raise UnsupportedError("of a feature map, with mode=instance")
    return 1, 1


def permutation(node: Node) -> list[int]:
    """Return the order of the axes after transpose or SwapAxis."""
    axes = list(range(node.rank))
    if node.op == "transpose":
        return [axis % len(axes) for axis in node["axes"]] or axes[::-1]
    first, second = node.axis("dim1"), node.axis("dim2")
    axes[first], axes[second] = second, first
    return axes


def slices(node: Node) -> tuple[slice, ...]:
    """Return a slice or a slice_axis as Python writes it."""
    if node.op == "slice_axis":
        return (*[slice(None)] * node.axis(), slice(node["begin"], node["end"]))
    steps = node["step"] or [None] * len(node["begin"])
    if any(step is not None and step < 1 for step in steps):
        raise UnsupportedError("with a step below 1")
    return tuple(slice(*one) for one in zip(node["begin"], node["end"], steps, strict=True))


def matched_axes(node: Node) -> dict[int, int]:
    """Say which axis of the second input sizes each of the first, in broadcast_like or slice_like."""
    own, other = (node["axes"], ()) if node.op == "slice_like" else (node["lhs_axes"], node["rhs_axes"])
    own = own or range(node.rank)
    pairs = zip(own, other or own, strict=True)
    return {one % node.rank: two % len(node.input_shapes[1]) for one, two in pairs}


def reshaped(sizes: Sequence[Any], codes: Sequence[int]) -> list[Any]:
    """Work out the sizes after MXNet's Reshape.

    0 keeps an axis, -2 the rest, -3 joins two and -4 splits one. One -1 may remain.
    """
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
