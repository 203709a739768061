"""Caffe's fillers, which initialise weights. A variable carries its filler as text."""

import math
from typing import Any

import numpy as np
from google.protobuf import text_format
from numpy.typing import NDArray

from zoo.errors import ZooError, suggest
from zoo.formats.caffe.schema import enum_name, new_message
from zoo.graph import Shape

ATTRIBUTE = "__filler__"
_TYPES = ("constant", "gaussian", "uniform", "xavier", "msra", "positive_unitball", "bilinear")


def as_attribute(filler: Any) -> dict[str, str]:
    if filler is None or not filler.ListFields():
        return {}
    if filler.type not in _TYPES:
        raise ZooError(f"there is no filler {filler.type!r}. {suggest(filler.type, _TYPES)}")
    return {ATTRIBUTE: text_format.MessageToString(filler, as_one_line=True)}


def fill(attribute: str, shape: Shape, generator: np.random.Generator) -> NDArray[Any]:
    filler = text_format.Parse(attribute, new_message("Filler"))
    fan_in, fan_out = math.prod(shape[1:]), math.prod(shape) // math.prod(shape[1:2])
    fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
    fan = fans[enum_name(filler, "variance_norm")]
    if filler.type == "constant":
        return np.full(shape, filler.value)
    if filler.type == "bilinear":
        factor = math.ceil(shape[-1] / 2)
        ramp = 1 - np.abs(np.arange(shape[-1]) - (shape[-1] - 1) / 2) / factor
        return np.resize(np.outer(ramp, ramp), shape)
    if filler.type == "msra":
        return generator.standard_normal(shape, np.float32) * math.sqrt(2 / fan)
    if filler.type == "gaussian":
        values = generator.standard_normal(shape, np.float32) * filler.std + filler.mean
        if filler.sparse >= 0:
            values *= generator.random(shape) < filler.sparse / shape[0]
        return values
    uniform = generator.random(shape, np.float32)
    if filler.type == "positive_unitball":
        return uniform / uniform.sum(axis=tuple(range(1, len(shape))), keepdims=True)
    low, high = filler.min, filler.max
    if filler.type == "xavier":
        low, high = -math.sqrt(3 / fan), math.sqrt(3 / fan)
    return low + (high - low) * uniform
