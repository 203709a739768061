"""Writes the sections that have weights, each with the BatchNorm and the activation after it."""

from dataclasses import replace

import numpy as np

from zoo.formats.darknet.activations import ACTIVATIONS
from zoo.formats.darknet.draft import LATE_ACTIVATIONS, DarknetDraft
from zoo.formats.darknet.layers import BATCH_NORM_EPSILON
from zoo.formats.darknet.rewrites import bias_of
from zoo.formats.plain.layers import Array, BatchNorm, Convolution, Dense, Function, PlainLayer, Weighted
from zoo.formats.plain.written import unless
from zoo.graph.geometry import Kernel
from zoo.graph.node import UnsupportedError

_POINT = Kernel((1, 1), (1, 1), (0, 0), (1, 1))
# From this variance on, every program's epsilon is lost in float32's rounding.
_LEAST_VARIANCE = 256


def convolution(draft: DarknetDraft, layer: Convolution, last: PlainLayer | None = None) -> None:
    """Write a convolution. If it stands in for another layer of the net, ``last`` is that layer."""
    if layer.is_transposed:
        raise UnsupportedError("that is transposed")
    last, layer = last or layer, _with_square_kernel(layer, may_dilate=not draft.avoids_fork)
    draft.continue_from(layer.source)
    (size, _), stride, (pad, _) = layer.kernel.size, layer.kernel.stride, layer.kernel.pad
    if size == 1 and stride != (1, 1):  # pjreddie's ignores the stride of a 1 x 1 convolution.
        draft.add(f"{layer.name}: its stride", "maxpool", (), size=1, **strides(stride), padding=0)
        stride = (1, 1)
    dilation = layer.kernel.dilation[0]
    options = {"filters": layer.shape[0], **unless(1, groups=layer.groups), "size": size, **strides(stride)}
    if pad == size // 2 * dilation:
        options["pad"] = 1
    else:
        options["padding"] = pad
    _add(draft, layer, last, "convolutional", **options, **unless(1, dilation=dilation))


def dense(draft: DarknetDraft, layer: Dense) -> None:
    draft.continue_from(layer.source)
    _add(draft, layer, layer, "connected", output=layer.shape[0])


def by_channel(
    draft: DarknetDraft, layer: PlainLayer, scale: Array | float = 1, shift: Array | None = None
) -> None:
    """Write a layer that treats each channel by itself as a 1 x 1 convolution in as many groups.

    The forks store a [batchnorm] section differently, and OpenCV reads none.
    """
    channels = layer.shape[0]
    weight = np.broadcast_to(scale, channels).reshape(-1, 1, 1, 1)
    depthwise = Convolution(layer.name, layer.inputs, layer.shape, weight, shift, _POINT, channels)
    convolution(draft, depthwise, layer)


def strides(stride: tuple[int, ...]) -> dict[str, object]:
    if stride[0] == stride[1]:
        return {"stride": stride[0]}
    return {"stride_x": stride[1], "stride_y": stride[0]}


def _add(draft: DarknetDraft, layer: Weighted, last: PlainLayer, kind: str, **options: object) -> None:
    def is_allowed(activation: str) -> bool:
        return activation in ACTIVATIONS and (kind == "convolutional" or activation not in LATE_ACTIVATIONS)

    if isinstance(last, Function):
        draft.add(layer.name, kind, [bias_of(layer), layer.weight], **options, activation=last.kind)
        return
    norm = last if isinstance(last, BatchNorm) else draft.take_next(last, BatchNorm)
    activation = draft.take_activation(norm or last, is_allowed)
    if not norm:
        draft.add(layer.name, kind, [bias_of(layer), layer.weight], **options, activation=activation)
        return
    weight, statistics = _for_any_epsilon(layer, norm)
    arrays = [norm.beta, *statistics, weight] if kind == "convolutional" else [norm.beta, weight, *statistics]
    draft.add(layer.name, kind, arrays, batch_normalize=1, **options, activation=activation)


def _for_any_epsilon(layer: Weighted, norm: BatchNorm) -> tuple[Array, list[Array]]:
    """Make the variance large, by scaling each filter and its statistics with an exact power of two.

    Darknet's epsilon is fixed, and its programs differ on what it is and where it is added.
    """
    variance = norm.variance.astype(np.float64) + norm.eps
    factor = 2 ** np.ceil(np.log2(_LEAST_VARIANCE / variance) / 2)
    mean = (norm.mean - bias_of(layer)) * factor
    return (layer.weight.T * factor).T, [norm.gamma, mean, variance * factor**2 - BATCH_NORM_EPSILON]


def _with_square_kernel(layer: Convolution, may_dilate: bool) -> Convolution:
    """Fill the kernel up with zeros until it is square, and has one pad on both axes."""
    kernel, weight = layer.kernel, layer.weight
    is_square = kernel.size[0] == kernel.size[1] and kernel.pad[0] == kernel.pad[1]
    keeps_size = 2 * kernel.pad[0] == (kernel.size[0] - 1) * kernel.dilation[0] and kernel.size[0] % 2
    has_fit_dilation = kernel.dilation == ((kernel.dilation[0],) * 2 if may_dilate else (1, 1))
    if is_square and keeps_size and has_fit_dilation and kernel.size[0] > 1:
        return layer
    spans = [(size - 1) * step + 1 for size, step in zip(kernel.size, kernel.dilation, strict=True)]
    least_pad = max(kernel.pad) + int(spans == [1, 1] and any(kernel.pad))  # Nor does pjreddie's pad 1 x 1.
    top, left = (least_pad - pad for pad in kernel.pad)
    size = max(top + spans[0], left + spans[1])
    sides = list(zip(layer.source.shape[1:], kernel.stride, layer.shape[1:], strict=True))
    size = max(size, *(side + 2 * least_pad - count * stride + 1 for side, stride, count in sides))
    if any((side + 2 * least_pad - size) // stride + 1 != count for side, stride, count in sides):
        raise UnsupportedError("whose kernel and padding fit no square one")
    square = np.zeros((*weight.shape[:2], size, size), weight.dtype)
    down, across = kernel.dilation
    square[..., top : top + spans[0] : down, left : left + spans[1] : across] = weight
    return replace(layer, weight=square, kernel=Kernel((size, size), kernel.stride, (least_pad,) * 2, (1, 1)))
