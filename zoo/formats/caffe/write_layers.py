"""One small function for each plain layer, which appends its Caffe layers and gives its blob."""

from collections.abc import Callable
from itertools import pairwise
from os.path import commonprefix
from typing import Any

import numpy as np

from zoo.formats.caffe.draft import Blob, CaffeDraft
from zoo.formats.caffe.layers import caffe_outputs
from zoo.formats.plain import layers as plain
from zoo.formats.plain import moves
from zoo.formats.plain.layers import PlainLayer
from zoo.formats.plain.written import unless
from zoo.graph.geometry import Kernel
from zoo.graph.node import UnsupportedError

SHUFFLE = "ShuffleChannel"
_FUNCTIONS = {"relu": "ReLU", "sigmoid": "Sigmoid", "tanh": "TanH", "softrelu": "BNLL", "abs": "AbsVal"}
_ELTWISE = {
    "add": {},
    "sub": {"coeff": [1, -1]},
    "mul": {"operation": "PROD"},
    "maximum": {"operation": "MAX"},
}
_FROZEN = [{"lr_mult": 0, "decay_mult": 0}]


def _geometry(kernel: Kernel, as_lists: bool) -> dict[str, Any]:
    """Spell each setting once where both axes agree. A convolution's are lists."""
    settings: dict[str, Any] = {}
    pairs = {"pad": kernel.pad, "kernel": kernel.size, "stride": kernel.stride}
    defaults = {"pad": 0, "stride": 1}
    for key, (rows, columns) in pairs.items():
        if rows != columns:
            settings |= {f"{key}_h": rows, f"{key}_w": columns}
        elif rows != defaults.get(key):
            settings[key.replace("kernel", "kernel_size")] = [rows] if as_lists else rows
    return settings


def _weights(layer: plain.Weighted) -> list[plain.Array]:
    return [one for one in (layer.weight, layer.bias) if one is not None]


def _simple(draft: CaffeDraft, layer: PlainLayer, kind: str, **settings: Any) -> Blob:
    bottom = draft.blobs[layer.source]
    return Blob(draft.add(layer.name, kind, [bottom], **settings), bottom.is_flat)


def _spatial(draft: CaffeDraft, layer: PlainLayer, kind: str, **settings: Any) -> Blob:
    return Blob(draft.add(layer.name, kind, [draft.as_feature_map(layer.source)], **settings), is_flat=False)


def _input(draft: CaffeDraft, layer: plain.Input) -> Blob:
    settings = {"shape": [{"dim": [draft.batch_size, *layer.shape]}]}
    return Blob(draft.add(layer.name, "Input", [], input_param=settings), is_flat=False)


def _convolution(draft: CaffeDraft, layer: plain.Convolution) -> Blob:
    dilation = layer.kernel.dilation
    settings = {
        "num_output": layer.shape[0],
        **unless(True, bias_term=layer.bias is not None),
        **unless(1, group=layer.groups),
        **unless([1], dilation=list(dilation[:1] if dilation[0] == dilation[1] else dilation)),
        **_geometry(layer.kernel, as_lists=True),
    }
    kind = "Deconvolution" if layer.is_transposed else "Convolution"
    frozen = _FROZEN if layer.is_fixed else []
    return _spatial(draft, layer, kind, arrays=_weights(layer), param=frozen, convolution_param=settings)


def _dense(draft: CaffeDraft, layer: plain.Dense) -> Blob:
    settings = {"num_output": layer.shape[0], **unless(True, bias_term=layer.bias is not None)}
    blob = _simple(draft, layer, "InnerProduct", arrays=_weights(layer), inner_product_param=settings)
    return blob._replace(is_flat=True)


def _batch_norm(draft: CaffeDraft, layer: plain.BatchNorm) -> Blob:
    settings = {"use_global_stats": True, **unless(1e-5, eps=layer.eps)}
    statistics = [layer.mean, layer.variance, np.ones(1)]
    blob = draft.add_in_place(layer, "BatchNorm", statistics, batch_norm_param=settings)
    if layer.scale_name != "":
        name, arrays = layer.scale_name or f"{layer.name}_scale", [layer.gamma, layer.beta]
        draft.add(name, "Scale", [blob], arrays, [blob.name], scale_param={"bias_term": True})
    return blob


def _affine(draft: CaffeDraft, layer: plain.Affine) -> Blob:
    if layer.is_uniform:
        settings = unless(1, scale=layer.scale.item()) | unless(0, shift=layer.shift.item())
        return _simple(draft, layer, "Power", power_param=settings)
    if layer.is_by_channel:
        (scale, shift), axes = layer.by_channel(), {}
    else:
        scale, shift = (np.broadcast_to(one, layer.shape) for one in (layer.scale, layer.shift))
        axes = {"num_axes": 3}
    if layer.scale.size == 1 and layer.scale == 1 and not axes:
        return draft.add_in_place(layer, "Bias", [shift])
    if layer.shift.size == 1 and layer.shift == 0:
        return draft.add_in_place(layer, "Scale", [scale], scale_param=axes)
    return draft.add_in_place(layer, "Scale", [scale, shift], scale_param=axes | {"bias_term": True})


def _function(draft: CaffeDraft, layer: plain.Function) -> Blob:
    if layer.kind not in _FUNCTIONS:
        raise UnsupportedError(layer.kind)
    if layer.kind == "relu":
        return draft.add_in_place(layer, "ReLU")
    return _simple(draft, layer, _FUNCTIONS[layer.kind])


def _leaky(draft: CaffeDraft, layer: plain.Leaky) -> Blob:
    if not layer.is_learned:
        return draft.add_in_place(layer, "ReLU", relu_param={"negative_slope": layer.slope.item()})
    # One slope for all channels is written for each, since OpenCV and Caffe differ on its shape.
    return draft.add_in_place(layer, "PReLU", [np.broadcast_to(layer.slope, layer.shape[0])])


def _power(draft: CaffeDraft, layer: plain.Power) -> Blob:
    settings = unless(1, power=layer.exponent, scale=layer.scale) | unless(0, shift=layer.shift)
    return _simple(draft, layer, "Power", power_param=settings)


def _pool(draft: CaffeDraft, layer: plain.Pool) -> Blob:
    grid, outputs = layer.grid, layer.shape[1:]
    has_empty_output = grid.without_empty(outputs) != outputs
    if grid.has_pad_as_large_as_kernel() or has_empty_output or caffe_outputs(grid) != outputs:
        raise UnsupportedError("with kernels that Caffe cannot place")
    settings = {"pool": "MAX" if layer.divisors is None else "AVE", **_geometry(layer.kernel, as_lists=False)}
    return _spatial(draft, layer, "Pooling", pooling_param=settings)


def _global_pool(draft: CaffeDraft, layer: plain.GlobalPool) -> Blob:
    settings = {"pool": "MAX" if layer.is_maximum else "AVE", "global_pooling": True}
    return _spatial(draft, layer, "Pooling", pooling_param=settings)


def _joining(draft: CaffeDraft, layer: PlainLayer, kind: str, **settings: Any) -> Blob:
    bottoms = draft.with_same_rank(layer.inputs)
    return Blob(draft.add(layer.name, kind, bottoms, **settings), bottoms[0].is_flat)


def _gate(draft: CaffeDraft, layer: plain.Gate) -> Blob:
    bottoms = [draft.as_feature_map(layer.inputs[0]), draft.as_vector(layer.inputs[1])]
    return Blob(draft.add(layer.name, "Scale", bottoms, scale_param={"axis": 0}), is_flat=False)


def _response_norm(draft: CaffeDraft, layer: plain.ResponseNorm) -> Blob:
    settings = {"local_size": layer.size, "alpha": layer.alpha, "beta": layer.beta, **unless(1, k=layer.k)}
    if layer.is_within_channel:
        settings["norm_region"] = "WITHIN_CHANNEL"
    return _spatial(draft, layer, "LRN", lrn_param=settings)


def _move(draft: CaffeDraft, layer: plain.Move) -> Blob:
    if moves.only_reshapes(layer):
        if layer.shape[1:] == (1, 1):
            return _simple(draft, layer, "Flatten")._replace(is_flat=True, is_borrowed=True)
        blob = _simple(draft, layer, "Reshape", reshape_param={"shape": {"dim": [0, *layer.shape]}})
        return blob._replace(is_flat=False, is_borrowed=True)
    if moves.range_of(layer):
        return _slice(draft, layer)
    groups = moves.shuffle_groups(layer)
    if groups and not draft.stock_layers:
        return _spatial(draft, layer, SHUFFLE, shuffle_channel_param={"group": groups})
    return _convolution(draft, moves.as_convolution(layer))


def _slice(draft: CaffeDraft, layer: plain.Move) -> Blob:
    """Slice out a run of channels, together with each other run of that input that overlaps none."""
    parts: dict[range, PlainLayer] = {}
    for reader in (layer, *draft.readers[layer.source]):
        run = isinstance(reader, plain.Move) and reader not in draft.blobs and moves.range_of(reader)
        if run and all(run.start >= other.stop or run.stop <= other.start for other in parts):
            parts[run] = reader
    cuts = sorted({0, layer.source.shape[0], *(end for run in parts for end in (run.start, run.stop))})
    name = commonprefix([part.name for part in parts.values()]).rstrip("_")  # noqa: RUF071
    bottom, runs = draft.blobs[layer.source], [range(*ends) for ends in pairwise(cuts)]
    tops = [Blob(draft.names.take(f"{name}_{number}"), bottom.is_flat) for number in range(1, len(runs) + 1)]
    settings = {"slice_point": cuts[1:-1]}
    draft.add(name, "Slice", [bottom], tops=[top.name for top in tops], slice_param=settings)
    unused = [top for run, top in zip(runs, tops, strict=True) if run not in parts]
    if unused:
        draft.add(f"{name}_unused", "Silence", unused, tops=[])
    draft.blobs |= {parts[run]: top for run, top in zip(runs, tops, strict=True) if run in parts}
    return draft.blobs[layer]


WRITERS: dict[type, Callable[[CaffeDraft, Any], Blob]] = {
    plain.Input: _input,
    plain.Refused: lambda _, layer: Blob(layer.name, is_flat=False),
    plain.Convolution: _convolution,
    plain.Dense: _dense,
    plain.BatchNorm: _batch_norm,
    plain.Affine: _affine,
    plain.Function: _function,
    plain.Leaky: _leaky,
    plain.Elu: lambda draft, layer: _simple(draft, layer, "ELU", elu_param={"alpha": layer.alpha}),
    plain.Power: _power,
    plain.Pool: _pool,
    plain.GlobalPool: _global_pool,
    plain.Combine: lambda draft, layer: _joining(draft, layer, "Eltwise", eltwise_param=_ELTWISE[layer.kind]),
    plain.Gate: _gate,
    plain.Concat: lambda draft, layer: _joining(draft, layer, "Concat"),
    plain.Move: _move,
    plain.Dropout: lambda draft, layer: draft.add_in_place(
        layer, "Dropout", dropout_param={"dropout_ratio": layer.rate}
    ),
    plain.ResponseNorm: _response_norm,
    plain.Softmax: lambda draft, layer: _simple(draft, layer, "Softmax"),
}
