"""ATen's convolutions, pools and resizing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from zoo.formats.aten.net import AtenCall, Converter, Result, Value
from zoo.formats.aten.read_products import dense
from zoo.formats.aten.read_shapes import pad
from zoo.formats.layer import Tensor
from zoo.graph.node import UnsupportedError
from zoo.graph.spatial import KernelGrid, global_pool
from zoo.runtime import mx

Sizes = Sequence[int]


def _for_each(values: Sizes | int, count: int) -> tuple[int, ...]:
    """Return a setting for each axis, where PyTorch allows one for all."""
    if isinstance(values, int):
        return (values,) * count
    return tuple(values) * count if len(values) == 1 else tuple(values)


def _convolution(
    call: AtenCall,
    given: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    output_padding: Sizes | None = None,
) -> Result:
    """Build a convolution, which is transposed if it has an ``output_padding``."""
    net, kernel = call.net, tuple(weight.shape[2:])
    x, count = net.tensor(given), len(kernel)
    if x.rank != count + 2 or net.batch_axes((*weight.shape, *x.shape[1:])):
        raise UnsupportedError("whose first axis is not the batch")
    dilation = _for_each(dilation, count)
    if padding == "same":
        totals = [spacing * (size - 1) for size, spacing in zip(kernel, dilation, strict=True)]
        x = pad(call, x, [width for total in reversed(totals) for width in (0, total % 2)])
        padding = [total // 2 for total in totals]
    if isinstance(padding, str):  # "valid"
        padding = [0]
    options = {
        "kernel": kernel,
        "stride": _for_each(stride, count),
        "pad": _for_each(padding, count),
        "dilate": dilation,
        "num_filter": call.shape[1],
        "num_group": groups,
        "no_bias": bias is None,
    }
    inputs = [net.symbol(one) for one in (x, weight, bias) if one is not None]
    if output_padding is None:
        return mx.sym.Convolution(*inputs, name=call.name, **options)
    return mx.sym.Deconvolution(*inputs, name=call.name, adj=_for_each(output_padding, count), **options)


def _transposed(call: AtenCall, *arguments: Any) -> Result:
    *first, output_padding, groups, dilation = arguments
    return _convolution(call, *first, dilation, groups, output_padding)  # type: ignore[call-arg]


def _either_convolution(call: AtenCall, *arguments: Any) -> Result:
    *first, is_transposed, output_padding, groups = arguments
    return _convolution(call, *first, groups, output_padding if is_transposed else None)  # type: ignore[call-arg]


def _pool(call: AtenCall, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, **options: Any) -> Result:
    """Pool the last one or two axes. The result's shape says whether PyTorch has rounded up."""
    net, count = call.net, _spatial_rank(call)
    kernel, stride, padding = (_for_each(one, count) for one in (kernel, stride or kernel, padding))
    if count == 1:
        kernel, stride, padding = (1, *kernel), (1, *stride), (0, *padding)
    maps, wanted = _as_feature_maps(call, x), (1, *call.shape[-count:])[-2:]
    grid = KernelGrid(maps.shape[2:], kernel, stride, padding, padding).fitted()
    rounds_up = not grid.fits_mxnet(wanted)
    if "count_include_pad" in options and not rounds_up and not any(padding):
        options["count_include_pad"] = True  # It makes no difference, but MXNet prints a line for False.
    symbol = grid.pool(maps.symbol, rounds_up, name=call.name, **options)
    pooled = Tensor(symbol, (*maps.shape[:2], *grid.outputs(rounds_up)))
    for axis, size in enumerate(wanted, 2):  # MXNet keeps a last output whose kernel starts in the padding.
        pooled = net.narrow(pooled, axis, 0, size)
    return net.reshape(pooled, call.shape)


def _spatial_rank(call: AtenCall) -> int:
    return 1 if "1d" in call.op else 2


def _as_feature_maps(call: AtenCall, x: Tensor) -> Tensor:
    count = _spatial_rank(call)
    for axis in range(-count, 0):
        call.net.along(x, axis)
    return call.net.reshape(x, (*(1, *x.shape[:-count])[-2:], *(1, *x.shape[-count:])[-2:]))


def _max_pool(
    call: AtenCall, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, _: bool
) -> Result:
    if max(_for_each(dilation, 1)) > 1:
        raise UnsupportedError("with dilation")
    return _pool(call, x, kernel, stride, padding, pool_type="max")


def _average_pool(call: AtenCall, x: Tensor, *settings: Any) -> Result:
    kernel, stride, padding, _, counts_padding, *divisor = settings
    if any(divisor):
        raise UnsupportedError("with divisor_override")
    counts_padding = counts_padding and any(_for_each(padding, 1))
    return _pool(call, x, kernel, stride, padding, pool_type="avg", count_include_pad=counts_padding)


def _average_pool_in_depth(call: AtenCall, x: Tensor, *settings: Any) -> Result:
    """Pool along the first of three axes only, as LocalResponseNorm does."""
    kernel, stride, padding, *others = settings
    kernel, stride, padding = (_for_each(one, 3) for one in (kernel, stride or kernel, padding))
    if (kernel[1:], stride[1:], padding[1:]) != ((1, 1), (1, 1), (0, 0)):
        raise UnsupportedError("along more than its first axis")
    columns = call.net.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))
    flat = replace(call, shapes=[(*call.shape[:-2], columns.shape[-1])])
    pooled = _average_pool(flat, columns, kernel[:2], stride[:2], padding[:2], *others)
    assert isinstance(pooled, Tensor)
    return call.net.reshape(pooled, call.shape)


def _adaptive_pool(call: AtenCall, x: Tensor, _sizes: Sizes) -> Result:
    count, kind = _spatial_rank(call), "max" if "max" in call.op else "avg"
    sizes, wanted = x.shape[-count:], call.shape[-count:]
    if max(wanted) == 1:
        maps = _as_feature_maps(call, x)
        pooled = global_pool(maps.symbol, kind, call.name)
        return call.net.reshape(Tensor(pooled, (*maps.shape[:2], 1, 1)), call.shape)
    if sizes == wanted:
        return x
    if not any(size % cells for size, cells in zip(sizes, wanted, strict=True)):
        kernel = [size // cells for size, cells in zip(sizes, wanted, strict=True)]
        return _pool(call, x, kernel, kernel, [0], pool_type=kind)
    if kind == "max" or count == 1:
        raise UnsupportedError("to a size that does not divide its input's")
    return _separable(call, x, lambda probe: call.target(probe, wanted))


def _resize(call: AtenCall, x: Tensor, *settings: Any) -> Result:
    factors = {new / old for new, old in zip(call.shape[2:], x.shape[2:], strict=True)}
    factor = factors.pop()
    if call.op == "upsample_nearest2d" and not factors and factor.is_integer():
        if factor == 1:
            return x
        return mx.sym.UpSampling(x.symbol, scale=int(factor), sample_type="nearest")
    return _separable(call, x, lambda probe: call.target(probe, *settings))


def _resize_line(call: AtenCall, x: Tensor, *settings: Any) -> Result:
    lines = torch.eye(x.shape[-1], dtype=torch.float64)[None]
    return dense(call.net, x, call.target(lines, *settings)[0].T)


def _separable(call: AtenCall, x: Tensor, resample: Callable[[torch.Tensor], torch.Tensor]) -> Result:
    """Resample the last two axes by one matrix each, found by running PyTorch on an identity matrix."""
    net, (height, width) = call.net, x.shape[-2:]
    for axis in (-2, -1):
        net.along(x, axis)
    rows = torch.eye(height, dtype=torch.float64)[None, :, :, None].expand(1, height, height, width)
    columns = torch.eye(width, dtype=torch.float64)[None, :, None, :].expand(1, width, height, width)
    down, across = resample(rows.contiguous())[0, :, :, 0].T, resample(columns.contiguous())[0, :, 0, :].T
    swapped = [*range(x.rank - 2), -1, -2]
    for matrix in (across, down):
        x = net.permute(dense(net, x, matrix), swapped)
    return x


SPATIAL: dict[str, Converter] = {
    **dict.fromkeys(("conv1d", "conv2d"), _convolution),
    **dict.fromkeys(("max_pool1d", "max_pool2d", "max_pool2d_with_indices"), _max_pool),
    **dict.fromkeys(("avg_pool1d", "avg_pool2d"), _average_pool),
    **{f"adaptive_{kind}_pool{axes}d": _adaptive_pool for kind in ("avg", "max") for axes in (1, 2)},
    **dict.fromkeys(("upsample_nearest2d", "_upsample_nearest_exact2d"), _resize),
    **dict.fromkeys(("upsample_bilinear2d", "_upsample_bilinear2d_aa"), _resize),
    **dict.fromkeys(("upsample_bicubic2d", "_upsample_bicubic2d_aa"), _resize),
    "_adaptive_avg_pool2d": _adaptive_pool,
    "avg_pool3d": _average_pool_in_depth,
    "conv_transpose2d": _transposed,
    "convolution": _either_convolution,
    "upsample_linear1d": _resize_line,
}
