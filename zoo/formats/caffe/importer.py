"""Imports a prototxt and its caffemodel."""

from dataclasses import replace
from pathlib import Path

from zoo.card import CLASSIFICATION, MULTI_LABEL, ImageShape, image_shape
from zoo.errors import ZooError, raise_together
from zoo.formats import limits
from zoo.formats.caffe import inputs
from zoo.formats.caffe.caffemodel import Caffemodel, read_caffemodel
from zoo.formats.caffe.convert import convert, refuse_unsupported
from zoo.formats.caffe.prototxt import Definition, parse_prototxt
from zoo.formats.caffe.schema import enum_name
from zoo.formats.caffe.weighted import has_own_scale
from zoo.formats.caffe.wiring import Wiring, wire
from zoo.formats.imported import Imported, Request, first_fitting, with_card
from zoo.formats.layer import Tensor
from zoo.graph import INPUT
from zoo.runtime import mx


def import_caffe(path: Path, text: str, request: Request) -> Imported:
    definition = parse_prototxt(text, str(path))
    wiring = wire(definition, None if request.output is None else str(request.output))
    refuse_unsupported(definition, wiring)
    task = _task_of(definition, wiring)
    weights = read_caffemodel(request.weights) if request.weights else None
    if weights:
        weights.match_nvcaffe([one.message for one in wiring.layers if one.message.type == "BatchNorm"])
        _refuse_training_mode(definition, wiring)
        weights.warn_of_surplus({entry.message.name for entry in definition.entries})
    _fill_in_class_count(definition, wiring, weights, request.num_classes)
    declared = inputs.declared_shape(definition, wiring)
    transform = inputs.transform_of(wiring) or (weights and weights.transform)

    def build(shape: ImageShape) -> Imported:
        batch_shape = (min(declared[0], 1 << 12) if declared else 1, *shape)
        limits.check_tensor(f"The input of {path}", shape)
        converted = convert(definition, wiring, Tensor(mx.sym.var(INPUT), batch_shape))
        limits.check_total(array.shape for layer in converted.layers for array in layer.stored)
        arrays = weights.arrays_for(converted, partial=request.backbone_only) if weights else None
        imported = Imported(converted.symbol, arrays, shape, "caffe", None, inputs.UNSTATED, task=task)
        if transform:
            preprocess = inputs.stated_preprocess(transform, wiring, shape, path, request)
            return replace(imported, preprocess=preprocess)
        if weights and weights.card:
            return with_card(imported, weights.card)
        return imported

    if request.input_shape:
        return build(request.input_shape)
    if declared:
        return build(image_shape(declared[1:]))
    channels, size = inputs.data_layer_shape(wiring)
    if size:
        first = weights and weights.input_channels([one.message for one in wiring.layers])
        return build((first or channels[0], *size))
    if weights:
        return first_fitting(path, build, channels)
    raise ZooError(f"{path} does not state its input's size. Pass input_shape=(channels, height, width).")


def _fill_in_class_count(
    definition: Definition, wiring: Wiring, weights: Caffemodel | None, count: int | None
) -> None:
    """Set the last layer's num_output if it is missing, as in DIGITS's templates."""
    last = wiring.layers[-1]
    settings = last.message.inner_product_param
    if last.message.type == "InnerProduct" and not settings.HasField("num_output"):
        count = (weights and weights.outputs_of(last.message)) or count
        if not count:
            raise ZooError(f"{definition.locate(last)} has no num_output. Pass num_classes=.")
        settings.num_output = count


def _refuse_training_mode(definition: Definition, wiring: Wiring) -> None:
    """Refuse layers that Caffe would always run as in training, so that no result would be repeatable."""
    problems = []
    for entry in wiring.layers:
        message, settings, where = entry.message, entry.message.batch_norm_param, definition.locate(entry)
        pinned = message.HasField("phase") and enum_name(message, "phase") == "TRAIN"
        is_told_to_train = settings.HasField("use_global_stats") and not settings.use_global_stats
        if is_told_to_train and not has_own_scale(message):  # NVCaffe goes by the phase alone.
            problems.append(f"{where} ignores its stored statistics. Remove use_global_stats.")
        elif pinned and message.type in ("BatchNorm", "Dropout") and not settings.use_global_stats:
            problems.append(f"{where} always runs as in training. Remove its phase.")
    raise_together(problems)


def _task_of(definition: Definition, wiring: Wiring) -> str | None:
    """Name the task that a dropped softmax or loss shows."""
    if not wiring.drops_probabilities:
        return None
    layer_types = {entry.message.type for entry in definition.entries}
    has_softmax = not layer_types.isdisjoint({"Softmax", "SoftmaxWithLoss"})
    if "SigmoidCrossEntropyLoss" in layer_types and not has_softmax:
        return MULTI_LABEL
    return CLASSIFICATION
