"""The one table of MXNet's operators: each one's settings with their defaults, and its traits.

An operator without a row has no typed settings and no traits, so every pass leaves it as it is.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zoo.graph.node import Node


@dataclass(frozen=True)
class Kind:
    # Each setting's default, which also gives its type. A bare type means that it has no default.
    settings: Mapping[str, Any] = field(default_factory=dict)
    # Counts its multiply-accumulates. An operator that has any is faster in half precision.
    macs: Callable[["Node"], int] | None = None
    # It is safe in half precision, and so takes the type of its input.
    follows_type: bool = False
    # Its further inputs are arrays whose shapes follow from its settings, and whose gradients need its input.
    is_layer: bool = False
    # The setting that holds the number of its outputs, if it can be a classifier
    width: str | None = None
    # The inputs that start at one. Other vectors start at zero.
    ones: tuple[int, ...] = ()
    # Its gradient does not need its output, so the next operator may write over that.
    spares_output: bool = False
    differs_in_training: bool = False
    # Each value of its output depends only on the values at that place in its inputs.
    is_pointwise: bool = False
    is_sum: bool = False
    is_softmax: bool = False
    only_reshapes: bool = False


def _macs_of_outputs(node: "Node") -> int:
    return math.prod(node.shape) * math.prod(node.input_shapes[1][1:])


def _macs_of_inputs(node: "Node") -> int:
    return math.prod(node.input_shapes[0]) * math.prod(node.input_shapes[1][1:])


def _macs_of_product(node: "Node") -> int:
    return math.prod(node.shape) * node.input_shapes[0][-2 if node["transpose_a"] else -1]


def _each(names: str, kind: Kind) -> dict[str, Kind]:
    return dict.fromkeys(names.split(), kind)


_WINDOW = {"kernel": (), "stride": (), "pad": (), "layout": "NCHW"}
_FILTERS = _WINDOW | {"dilate": (), "num_filter": int, "num_group": 1}
_NORM = {"eps": 1e-3, "output_mean_var": False}
_BATCH_NORM = Kind(
    _NORM | {"axis": 1, "momentum": 0.9, "fix_gamma": True, "use_global_stats": False},
    follows_type=True,
    is_layer=True,
    ones=(1, 4),
    spares_output=True,
    differs_in_training=True,
)
_SCALAR = (
    "_plus_scalar _minus_scalar _mul_scalar _div_scalar _power_scalar _rminus_scalar _rdiv_scalar "
    "_rpower_scalar _maximum_scalar _minimum_scalar _greater_scalar _lesser_scalar _equal_scalar"
)

OPERATORS: dict[str, Kind] = {
    # Layers
    "Convolution": Kind(_FILTERS, _macs_of_outputs, is_layer=True, width="num_filter", spares_output=True),
    "Deconvolution": Kind(_FILTERS | {"adj": (), "target_shape": ()}, _macs_of_inputs, is_layer=True),
    "FullyConnected": Kind(
        {"flatten": True}, _macs_of_outputs, is_layer=True, width="num_hidden", spares_output=True
    ),
    "batch_dot": Kind({"transpose_a": False, "transpose_b": False}, _macs_of_product),
    "Pooling": Kind(
        _WINDOW
        | {
            "pool_type": "max",
            "global_pool": False,
            "pooling_convention": "valid",
            "count_include_pad": True,
        },
        follows_type=True,
    ),
    "Dropout": Kind({"p": 0.5, "axes": (), "mode": "training"}, follows_type=True, differs_in_training=True),
    # Normalisation
    "BatchNorm": _BATCH_NORM,
    "_contrib_BatchNormWithReLU": replace(_BATCH_NORM, spares_output=False),
    "LayerNorm": Kind(_NORM | {"axis": -1, "eps": 1e-5}, ones=(1,)),
    "InstanceNorm": Kind({"eps": 1e-3}, ones=(1,)),
    "GroupNorm": Kind(ones=(1,)),
    "L2Normalization": Kind({"eps": 1e-10, "mode": "instance"}),
    "LRN": Kind({"alpha": 1e-4, "beta": 0.75, "knorm": 2.0, "nsize": int}),
    # Activations
    "Activation": Kind({"act_type": str}, follows_type=True),
    "LeakyReLU": Kind({"act_type": "leaky", "slope": 0.25}, follows_type=True),
    **_each("relu sigmoid tanh", Kind(follows_type=True, is_pointwise=True)),
    "erf": Kind(is_pointwise=True),
    "clip": Kind({"a_min": float, "a_max": float}, follows_type=True, is_pointwise=True),
    "hard_sigmoid": Kind({"alpha": 0.2, "beta": 0.5}, is_pointwise=True),
    **_each(
        "softmax log_softmax", Kind({"axis": -1, "temperature": 1.0, "use_length": False}, is_softmax=True)
    ),
    "SoftmaxActivation": Kind({"mode": "instance"}, is_softmax=True),
    **_each("SoftmaxOutput Softmax", Kind({"preserve_shape": False}, is_softmax=True)),
    # Arithmetic
    **_each(
        "elemwise_add broadcast_add",
        Kind(follows_type=True, spares_output=True, is_pointwise=True, is_sum=True),
    ),
    **_each("elemwise_sub elemwise_mul broadcast_mul", Kind(follows_type=True, is_pointwise=True)),
    **_each(_SCALAR, Kind({"scalar": float}, is_pointwise=True)),
    **_each("mean sum max min", Kind({"axis": (), "keepdims": False, "exclude": False})),
    **_each("Cast amp_cast", Kind({"dtype": str})),
    # Resampling
    "UpSampling": Kind({"scale": int, "sample_type": str}),
    "SpatialTransformer": Kind({"target_shape": (0, 0)}),
    "_contrib_AdaptiveAvgPooling2D": Kind({"output_size": ()}),
    "_contrib_BilinearResize2D": Kind(
        {
            "height": 1,
            "width": 1,
            "scale_height": float,
            "scale_width": float,
            "mode": "size",
            "align_corners": True,
        }
    ),
    # Shapes
    "Reshape": Kind({"shape": (), "reverse": False}, follows_type=True, only_reshapes=True),
    **_each("Flatten _copy", Kind(follows_type=True, only_reshapes=True)),
    "squeeze": Kind({"axis": ()}, only_reshapes=True),
    "expand_dims": Kind({"axis": int}),
    "reshape_like": Kind({"lhs_begin": 0, "lhs_end": int, "rhs_begin": 0, "rhs_end": int}),
    "transpose": Kind({"axes": ()}, follows_type=True),
    "SwapAxis": Kind({"dim1": 0, "dim2": 0}, follows_type=True),
    "reverse": Kind({"axis": ()}),
    "Concat": Kind({"dim": 1}, follows_type=True),
    "SliceChannel": Kind({"num_outputs": int, "axis": 1, "squeeze_axis": False}, follows_type=True),
    "slice": Kind({"begin": (), "end": (), "step": ()}, follows_type=True),
    "slice_axis": Kind({"axis": int, "begin": int, "end": int}, follows_type=True),
    "slice_like": Kind({"axes": ()}),
    "broadcast_like": Kind({"lhs_axes": (), "rhs_axes": ()}),
    "Pad": Kind({"mode": str, "pad_width": (), "constant_value": 0.0}, follows_type=True),
    # Indexing
    "pick": Kind({"axis": -1, "keepdims": False, "mode": "clip"}),
    "take": Kind({"axis": 0, "mode": "clip"}),
    "one_hot": Kind({"depth": int, "on_value": 1.0, "off_value": 0.0}),
}
UNKNOWN = Kind()
