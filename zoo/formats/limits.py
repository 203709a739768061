"""Limits far above any real classifier, so that a damaged file is refused before it exhausts the machine."""

import math
from collections.abc import Iterable

from zoo.errors import ZooError
from zoo.graph import Arrays, Shape

DEFINITION_BYTES = 16 << 20
WEIGHTS_BYTES = 4 << 30
NESTING = 32
LAYERS = 20_000
# Values in one parameter or in one image's feature map, and in all parameters together
TENSOR_VALUES = 1 << 28
MODEL_VALUES = 1 << 30
_PROTOBUF_BYTES = (1 << 31) - (16 << 20)


def check_layer_count(count: int, source: object) -> None:
    if count > LAYERS:
        raise ZooError(f"{source} has {count:,} layers, above the limit of {LAYERS:,}. Check the file.")


def check_tensor(name: str, shape: Shape) -> None:
    if not all(size > 0 for size in shape) or math.prod(shape) > TENSOR_VALUES:
        raise ZooError(
            f"{name} has the shape {shape}, which is empty or above the limit of {TENSOR_VALUES:,} values. "
            "Check the sizes that lead to it."
        )


def check_total(shapes: Iterable[Shape]) -> None:
    if (total := sum(map(math.prod, shapes))) > MODEL_VALUES:
        raise ZooError(
            f"The model has {total:,} weights, above the limit of {MODEL_VALUES:,}. Check its sizes."
        )


def check_protobuf_size(arrays: Arrays, model: str, file: str) -> None:
    if sum(array.nbytes for array in arrays.values()) > _PROTOBUF_BYTES:
        raise ZooError(f"{model} is above the 2 GB that {file} can hold. Export a .pt2 file instead.")
