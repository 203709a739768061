"""Faster ways to train two kinds of layer on the CPU. Results change only by rounding."""

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from zoo.execution.tuning.strips import is_strided, is_wide_depthwise, strips_of
from zoo.formats.torch.layers import LAYERS, Function
from zoo.formats.torch.module import TRANSLATORS, Kernels
from zoo.graph.geometry import Kernel, kernel_of
from zoo.graph.node import Node

_ONLY_INPUT, _ONLY_WEIGHT = [True, False, False], [False, True, False]


def cpu_kernels(precision: str) -> Kernels:
    translators = TRANSLATORS | {"Convolution": partial(_convolution, precision=precision)}
    if precision == "bfloat16":
        return Kernels(translators, _attention_by_products)
    return Kernels(translators)


def _attention_by_products(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *, scale: float
) -> Tensor:
    """Attend by two matrix products. In bfloat16, PyTorch's fused kernel takes two to six times as long."""
    scores = (query * scale) @ key.transpose(-1, -2)
    if bias is not None:
        scores = scores + bias
    return scores.softmax(-1) @ value


def _convolution(node: Node, precision: str) -> Function:
    # In bfloat16 the usual way is so slow that the strips pay even for a stride's copies.
    if not is_wide_depthwise(node) or (is_strided(node) and precision != "bfloat16"):
        return LAYERS[node.op](node)
    kernel, convolve = kernel_of(node), cast(Function, _WideDepthwise.apply)
    return lambda x, weight, bias=None: convolve(x, weight, bias, kernel)


class _WideDepthwise(torch.autograd.Function):
    """A depthwise convolution whose weight gets its gradient in strips of three columns."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, kernel: Kernel) -> Tensor:
        result = functional.conv2d(x, weight, bias, kernel.stride, kernel.pad, groups=len(weight))
        context.kernel = kernel
        context.save_for_backward(x.to(result.dtype), weight.to(result.dtype))  # As autocast has cast them
        return result

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradients[0].contiguous(memory_format=torch.channels_last)
        (x, weight), kernel = context.saved_tensors, context.kernel
        of_input = of_weight = of_bias = None
        if context.needs_input_grad[0]:
            of_input = _backward(gradient, x, weight, kernel.stride, kernel.pad, _ONLY_INPUT)[0]
        if context.needs_input_grad[1]:
            of_weight = _gradient_by_strips(gradient, x, kernel)
        if context.needs_input_grad[2]:
            of_bias = gradient.sum((0, 2, 3))
        return of_input, of_weight, of_bias, None


def _gradient_by_strips(gradient: Tensor, x: Tensor, kernel: Kernel) -> Tensor:
    """Give the weight's gradient. Each strip of its columns is a narrow convolution of a shifted input."""
    (height, width), (above, beside) = kernel.size, kernel.pad
    padded = functional.pad(x, (beside, beside))
    span = (gradient.shape[3] - 1) * kernel.stride[1]
    strips = []
    for first, end in strips_of(width):
        shifted = padded[..., first : end + span].contiguous(memory_format=torch.channels_last)
        strip = x.new_empty(x.shape[1], 1, height, end - first)  # Only its shape is read.
        strips.append(_backward(gradient, shifted, strip, kernel.stride, (above, 0), _ONLY_WEIGHT)[1])
    return torch.cat(strips, 3)


def _backward(gradient: Tensor, x: Tensor, weight: Tensor, stride: Any, pad: Any, wanted: list[bool]) -> Any:
    dilation, is_transposed, output_padding, groups = (1, 1), False, (0, 0), len(weight)
    return torch.ops.aten.convolution_backward(
        gradient, x, weight, None, stride, pad, dilation, is_transposed, output_padding, groups, wanted
    )
