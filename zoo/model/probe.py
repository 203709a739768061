"""A few of a model's outputs, by which a file of arrays notices that it has gone into another network."""

import numpy as np

from zoo.backends import Backend
from zoo.backends.placement import ON_CPU
from zoo.card import ImageShape
from zoo.graph import Arrays
from zoo.runtime import Symbol

PROBE_KEY = "probe"
_OUTPUTS_KEPT = 16


def probe(symbol: Symbol, arrays: Arrays, shape: ImageShape) -> list[float]:
    image = np.random.RandomState(0).standard_normal((1, *shape)).astype(np.float32)
    return np.nan_to_num(Backend(symbol, ON_CPU)(image, arrays)).ravel()[:_OUTPUTS_KEPT].tolist()
