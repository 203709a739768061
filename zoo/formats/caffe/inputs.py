"""What a Caffe net says about its input: its shape, and how images become it."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.card import ImageShape, Preprocess, fitted_mean
from zoo.errors import ZooError
from zoo.formats.caffe.caffemodel import read_mean
from zoo.formats.caffe.prototxt import Definition
from zoo.formats.caffe.wiring import Wiring
from zoo.formats.imported import Request
from zoo.graph import Shape

log = logging.getLogger(__name__)

# Caffe feeds OpenCV's BGR, from 0 to 255, and its tools stretch images to size.
UNSTATED = Preprocess(std=(1,), channel_order="bgr", resize="stretch")
# The size that its ImageNet recipe stretches to before it crops
_IMAGENET_SIZE = 256
# The file that Caffe's reference models name, and its average blue, green and red
_IMAGENET_MEAN_FILE = ("ilsvrc12", "imagenet_mean.binaryproto")
_IMAGENET_MEAN = (104.00699, 116.66877, 122.67892)


def declared_shape(definition: Definition, wiring: Wiring) -> Shape | None:
    """Read (batch, channels, height, width), where the file states all of it."""
    (entry, place), net = wiring.input, definition.net
    if entry is None:
        dims = net.input_shape[place].dim if place < len(net.input_shape) else net.input_dim[4 * place :][:4]
    elif entry.message.type == "MemoryData":
        memory = entry.message.memory_data_param
        dims = [memory.batch_size, memory.channels, memory.height, memory.width]
    elif shapes := entry.message.input_param.shape or entry.message.dummy_data_param.shape:
        dims = shapes[min(place, len(shapes) - 1)].dim
    else:
        dummy = entry.message.dummy_data_param
        legacy = (dummy.num, dummy.channels, dummy.height, dummy.width)
        dims = [sizes[min(place, len(sizes) - 1)] for sizes in legacy if sizes]
    if dims and (len(dims) != 4 or min(dims) < 1):
        raise ZooError(
            f"{definition.source} declares an input of {list(dims)}. Declare four sizes above 0: "
            "batch, channels, height and width."
        )
    return tuple(dims) or None


def data_layer_shape(wiring: Wiring) -> tuple[tuple[int, ...], tuple[int, int] | None]:
    """Return the channel counts that a data layer allows, and its size if it crops or resizes."""
    if wiring.input[0] is None:
        return (3, 1), None
    message = wiring.input[0].message
    images, transform = message.image_data_param, transform_of(wiring)
    size = images.new_height, images.new_width
    if transform and transform.crop_size:
        size = transform.crop_size, transform.crop_size
    channels = (3, 1) if images.is_color and not message.transform_param.force_gray else (1,)
    return channels, size if all(size) else None


def transform_of(wiring: Wiring) -> Any:
    """Find the data layer's preprocessing, which old data layers hold among their own settings."""
    if wiring.input[0] is None:
        return None
    message = wiring.input[0].message
    for settings in (message.transform_param, message.data_param, message.image_data_param):
        stated = {field.name for field, _ in settings.ListFields()}
        if stated & {"scale", "mean_file", "mean_value", "crop_size"}:
            return settings
    return None


def stated_preprocess(
    transform: Any, wiring: Wiring, shape: ImageShape, definition: Path, request: Request
) -> Preprocess:
    if not 0 < transform.scale < float("inf"):
        raise ZooError(f"The data layer's scale is {transform.scale}. Make it a number above 0.")
    uncropped = wiring.input[0].message.image_data_param.new_width if wiring.input[0] else 0
    if not uncropped and transform.crop_size in (224, 227):
        uncropped = _IMAGENET_SIZE
    mean: Any = [0]
    if not request.has_mean:
        mean = list(getattr(transform, "mean_value", [])) or mean
    if not request.has_mean and transform.mean_file:
        stated = Path(os.fsdecode(transform.mean_file))
        path = _find_mean(stated, [file.parent for file in (definition, request.weights) if file])
        if path:
            image = read_mean(path)
            mean, uncropped = fitted_mean(image, shape), image.shape[2]
        else:
            mean = _in_place_of_missing_mean(stated, shape, has_weights=bool(request.weights))
    fraction = min(1, transform.crop_size / uncropped) if transform.crop_size and uncropped else 1
    return replace(UNSTATED, mean=mean, std=(1 / transform.scale,), crop_fraction=fraction)


def _find_mean(stated: Path, folders: list[Path]) -> Path | None:
    """Find the mean file, also beside the model's files, since its path is usually the author's."""
    candidates = [*(folder / name for folder in folders for name in (stated, stated.name)), stated]
    return next((path for path in candidates if os.path.isfile(path)), None)  # noqa: PTH113 - never raises


def _in_place_of_missing_mean(stated: Path, shape: ImageShape, has_weights: bool) -> tuple[float, ...]:
    missing, remedy = (
        f"The net subtracts {stated}, which is missing",
        "Put it beside the definition, or pass mean=.",
    )
    if stated.parts[-2:] == _IMAGENET_MEAN_FILE and shape[0] == 3:
        log.warning(f"{missing}. Its average for each channel is subtracted, as in Caffe's own examples.")
        return _IMAGENET_MEAN
    if has_weights:
        raise ZooError(f"{missing}, and the weights give wrong results without it. {remedy}")
    log.warning(f"{missing}, so training subtracts nothing. {remedy}")
    return (0,)
