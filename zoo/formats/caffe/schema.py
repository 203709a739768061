"""The fields that a prototxt may use: those that are honoured, and those that change no result."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_LAYER_COMMON = (
    "bottom string[]; top string[]; loss_weight float[]; include Rule[]; exclude Rule[];"
    "transform_param Transform; loss_param Loss; accuracy_param Accuracy; argmax_param ArgMax;"
    "concat_param Concat; convolution_param Convolution; data_param Data; dropout_param Dropout;"
    "dummy_data_param DummyData; eltwise_param Eltwise; hdf5_data_param Hdf5Data; image_data_param ImageData;"
    "inner_product_param InnerProduct; lrn_param Lrn; memory_data_param MemoryData; pooling_param Pooling;"
    "power_param Power; relu_param ReLU; sigmoid_param EngineOnly; slice_param Slice; softmax_param Softmax;"
    "tanh_param EngineOnly"
)
_OLD_TRANSFORM = "scale float = 1; mean_file string; crop_size uint32; mirror bool"
# NVCaffe's choices of precision and of algorithm, which change no weight
_NVCAFFE_NET = (
    "default_forward_type Type; default_backward_type Type; default_forward_math Type;"
    "default_backward_math Type; global_grad_scale float; global_grad_scale_adaptive bool;"
    "reduce_buckets int32;"
    "default_conv_algos_override string; default_cudnn_math_override int32; eltwise_mem_sharing bool"
)
_NVCAFFE_LAYER = (
    "forward_type Type; backward_type Type; forward_math Type; backward_math Type; debug bool;"
    "cudnn_math_override int32"
)
_MESSAGES = {
    "Net": "name string; input string[]; input_dim int32[]; input_shape BlobShape[]; force_backward bool;"
    f"state State; debug_info bool; engine string; layer Layer[]; layers V1Layer[]; {_NVCAFFE_NET}",
    "Layer": "name string; type string; param ParamSpec[]; phase Phase; propagate_down bool[]; engine string;"
    f"{_LAYER_COMMON}; batch_norm_param BatchNorm; bias_param Bias; clip_param Clip; elu_param Elu;"
    "flatten_param Flatten; input_param Input; prelu_param PReLU; relu6_param ReLU; reshape_param Reshape;"
    "scale_param Scale; shuffle_channel_param ShuffleChannel; swish_param Swish;"
    f"{_NVCAFFE_LAYER}",
    "V1Layer": "name string; type V1Type; param string[]; blob_share_mode ShareMode[]; blobs_lr float[];"
    f"weight_decay float[]; {_LAYER_COMMON}",
    "State": "phase Phase = TEST; level int32; stage string[]",
    "Rule": "phase Phase; min_level int32; max_level int32; stage string[]; not_stage string[]",
    "BlobShape": "dim int64[]",
    "ParamSpec": "name string; share_mode ShareMode; lr_mult float = 1; decay_mult float = 1",
    "Filler": "type string = constant; value float; min float; max float = 1; mean float; std float = 1;"
    "sparse int32 = -1; variance_norm VarianceNorm",
    "Transform": f"{_OLD_TRANSFORM}; mean_value float[]; force_color bool; force_gray bool;"
    "use_gpu_transform bool; random_seed int64",
    "Data": f"{_OLD_TRANSFORM}; source string; batch_size uint32; rand_skip uint32; backend Database;"
    "force_encoded_color bool; prefetch uint32; shuffle bool; cache bool; threads uint32;"
    "parser_threads uint32",
    "ImageData": f"{_OLD_TRANSFORM}; source string; batch_size uint32; rand_skip uint32; shuffle bool;"
    "new_height uint32; new_width uint32; is_color bool = true; root_folder string",
    "Hdf5Data": "source string; batch_size uint32; shuffle bool",
    "MemoryData": "batch_size uint32; channels uint32; height uint32; width uint32",
    "DummyData": "data_filler Filler[]; shape BlobShape[]; num uint32[]; channels uint32[]; height uint32[];"
    "width uint32[]",
    "Input": "shape BlobShape[]",
    "Loss": "ignore_label int32; normalization Normalization; normalize bool",
    "Accuracy": "top_k uint32; axis int32; ignore_label int32",
    "ArgMax": "out_max_val bool; top_k uint32; axis int32",
    "BatchNorm": "use_global_stats bool; moving_average_fraction float = 0.999; eps float = 1e-5;"
    "engine Engine; scale_bias bool; scale_filler Filler; bias_filler Filler",
    "Bias": "axis int32 = 1; num_axes int32 = 1; filler Filler",
    "Clip": "min float; max float",
    "Concat": "axis int32 = 1; concat_dim uint32 = 1",
    "Convolution": "num_output uint32; bias_term bool = true; kernel_size uint32[]; stride uint32[];"
    "pad uint32[]; dilation uint32[]; group uint32 = 1; kernel_h uint32; kernel_w uint32; stride_h uint32;"
    "stride_w uint32; pad_h uint32; pad_w uint32; weight_filler Filler; bias_filler Filler; engine Engine;"
    "axis int32 = 1; force_nd_im2col bool; cudnn_convolution_algo_seeker Seeker;"
    "conv_algos_override string",
    "Dropout": "dropout_ratio float = 0.5; engine Engine; random_seed int64",
    "Eltwise": "operation EltwiseOp = SUM; coeff float[]; stable_prod_grad bool",
    "Elu": "alpha float = 1",
    "EngineOnly": "engine Engine",
    "Flatten": "axis int32 = 1; end_axis int32 = -1",
    "InnerProduct": "num_output uint32; bias_term bool = true; weight_filler Filler; bias_filler Filler;"
    "axis int32 = 1; transpose bool",
    "Lrn": "local_size uint32 = 5; alpha float = 1; beta float = 0.75; norm_region NormRegion; k float = 1;"
    "engine Engine",
    "Pooling": "pool PoolMethod; kernel_size uint32; stride uint32 = 1; pad uint32; kernel_h uint32;"
    "kernel_w uint32; stride_h uint32; stride_w uint32; pad_h uint32; pad_w uint32; engine Engine;"
    "global_pooling bool; round_mode RoundMode; ceil_mode bool = true",
    "Power": "power float = 1; scale float = 1; shift float",
    "PReLU": "filler Filler; channel_shared bool",
    "ReLU": "negative_slope float; engine Engine",
    "Reshape": "shape BlobShape; axis int32; num_axes int32 = -1",
    "Scale": "axis int32 = 1; num_axes int32 = 1; filler Filler; bias_term bool; bias_filler Filler",
    "ShuffleChannel": "group uint32 = 1",
    "Slice": "slice_point uint32[]; axis int32 = 1; slice_dim uint32 = 1",
    "Softmax": "engine Engine; axis int32 = 1",
    "Swish": "beta float = 1",
}
# The V1 format's layer types in the order of their numbers, each with its current name.
V1_TYPES = dict(
    pair.split(":")
    for pair in """
    NONE: ACCURACY:Accuracy BNLL:BNLL CONCAT:Concat CONVOLUTION:Convolution DATA:Data DROPOUT:Dropout
    EUCLIDEAN_LOSS:EuclideanLoss FLATTEN:Flatten HDF5_DATA:HDF5Data HDF5_OUTPUT:HDF5Output IM2COL:Im2col
    IMAGE_DATA:ImageData INFOGAIN_LOSS:InfogainLoss INNER_PRODUCT:InnerProduct LRN:LRN
    MULTINOMIAL_LOGISTIC_LOSS:MultinomialLogisticLoss POOLING:Pooling RELU:ReLU SIGMOID:Sigmoid
    SOFTMAX:Softmax SOFTMAX_LOSS:SoftmaxWithLoss SPLIT:Split TANH:TanH WINDOW_DATA:WindowData ELTWISE:Eltwise
    POWER:Power SIGMOID_CROSS_ENTROPY_LOSS:SigmoidCrossEntropyLoss HINGE_LOSS:HingeLoss MEMORY_DATA:MemoryData
    ARGMAX:ArgMax THRESHOLD:Threshold DUMMY_DATA:DummyData SLICE:Slice MVN:MVN ABSVAL:AbsVal SILENCE:Silence
    CONTRASTIVE_LOSS:ContrastiveLoss EXP:Exp DECONVOLUTION:Deconvolution
    """.split()  # noqa: SIM905
)
_ENUMS = {
    "Database": "LEVELDB LMDB",
    "EltwiseOp": "PROD SUM MAX",
    "Engine": "DEFAULT CAFFE CUDNN MKL2017 MKLDNN",
    "Normalization": "FULL VALID BATCH_SIZE NONE",
    "NormRegion": "ACROSS_CHANNELS WITHIN_CHANNEL",
    "Phase": "TRAIN TEST",
    "PoolMethod": "MAX AVE STOCHASTIC",
    "RoundMode": "CEIL FLOOR",
    "Seeker": "GET FINDEX",
    "Type": "DOUBLE FLOAT FLOAT16 INT UINT BOOL",
    "ShareMode": "STRICT PERMISSIVE",
    "V1Type": " ".join(V1_TYPES),
    "VarianceNorm": "FAN_IN FAN_OUT AVERAGE",
}
_TYPE_NAMES = {bool: "bool", int: "int64", float: "double", str: "string"}
# A layer's field, such as "my_param" -> the fields inside it, as users declared them
_declared: dict[str, str] = {}


def new_message(kind: str) -> Any:
    return _classes(tuple(_declared.items()))[kind]()


def declare_parameters(field: str, defaults: Mapping[str, Any]) -> None:
    """Let layers have ``field { ... }``. Each default gives its field's type; a list makes it repeated."""
    entries = ";".join(_declaration(name, default) for name, default in defaults.items())
    _classes(tuple({**_declared, field: entries}.items()))  # Fails here, not at the next import.
    _declared[field] = entries


def _declaration(name: str, default: Any) -> str:
    if isinstance(default, list):
        return f"{name} {_TYPE_NAMES[type(default[0])]}[]"
    if isinstance(default, bool):
        return f"{name} bool = {str(default).lower()}"
    return f"{name} {_TYPE_NAMES[type(default)]} = {default}"


@cache
def _classes(declared: tuple[tuple[str, str], ...]) -> dict[str, Any]:
    messages = {**_MESSAGES, **{f"Own_{field}": fields for field, fields in declared}}
    messages["Layer"] += "".join(f"; {field} Own_{field}" for field, _ in declared)
    return message_classes(messages, _ENUMS)


def message_classes(messages: Mapping[str, str], enums: Mapping[str, str]) -> dict[str, Any]:
    """Build a protobuf class for each message at run time, so that nothing needs ``protoc``.

    A message is fields, "[number] name type[[]] [= default]", joined by semicolons. Numbers matter only in
    binary files. An enum is its value names, which count from 0.
    """
    file = descriptor_pb2.FileDescriptorProto(name="schema.proto", package="caffe", syntax="proto2")
    for name, values in enums.items():
        # Value names share their enum's parent scope and some occur twice, so each enum gets a parent.
        enum = file.message_type.add(name=name).enum_type.add(name="Values")
        for number, value in enumerate(values.split()):
            enum.value.add(name=value, number=number)
    for name, entries in messages.items():
        fields = [_field(entry, place, messages, enums) for place, entry in enumerate(entries.split(";"), 1)]
        file.message_type.add(name=name, field=fields)
    pool = descriptor_pool.DescriptorPool()  # Private, so that a user's own caffe_pb2 cannot clash.
    pool.Add(file)
    find = pool.FindMessageTypeByName
    return {name: message_factory.GetMessageClass(find(f"caffe.{name}")) for name in messages}


def enum_name(message: Any, field: str) -> str:
    return message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number[getattr(message, field)].name


def _field(entry: str, place: int, messages: Mapping[str, str], enums: Mapping[str, str]) -> _Field:
    parts = re.fullmatch(r"\s*(\d+ )?(\w+) (\w+)(\[\])?(?: = (.*))?", entry)
    assert parts, entry
    number, name, kind, repeated, default = parts.groups()
    label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
    field = _Field(name=name, number=int(number or place), label=label, default_value=default)
    if kind in messages:
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".caffe.{kind}"
    elif kind in enums:
        field.type, field.type_name = _Field.TYPE_ENUM, f".caffe.{kind}.Values"
    else:
        field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    return field
