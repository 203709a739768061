"""A summary of the training images' embeddings, by which a model recognises a foreign image.

It is one Gaussian over the embeddings scaled to length 1, as probabilistic PCA fits it. An image's distance
is its squared Mahalanobis distance (Lee et al., 2018; Mueller and Hein, 2025).
"""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.card.packing import Packed, packed, unpacked

Floats = NDArray[Any]
# It keeps an embedding of zeros from being divided by 0.
LENGTH_EPSILON = 1e-10


class Gaussian(NamedTuple):
    mean: Floats
    # The principal axes, as rows, and the standard deviation along each
    axes: Floats
    deviations: Floats
    # The standard deviation in every other direction
    other_deviation: float

    def distances(self, embeddings: Floats) -> Floats:
        centred = of_length_one(embeddings) - self.mean
        along_axes = centred @ self.axes.T
        rest = centred - along_axes @ self.axes
        return ((along_axes / self.deviations) ** 2).sum(axis=1) + ((rest / self.other_deviation) ** 2).sum(
            axis=1
        )


@dataclass(frozen=True)
class NoveltySummary:
    """The Gaussian as the model card stores it. The distance 1 is the limit of the training images."""

    images: int
    mean: Packed
    axes: Packed
    deviations: Packed
    other_deviation: float
    # The earlier layer whose pooled output joins the embedding, if any
    layer: str | None = None

    def __post_init__(self) -> None:
        try:
            mean, axes, deviations, other_deviation = self.gaussian
        except zlib.error as error:
            raise ValueError("its novelty is damaged") from error
        if axes.shape != (*deviations.shape, *mean.shape) or not other_deviation > 0:
            raise ValueError("the parts of its novelty do not fit together")

    @classmethod
    def of(cls, gaussian: Gaussian, limit: float, images: int, layer: str | None) -> "NoveltySummary":
        mean, axes, deviations, other_deviation = gaussian
        scale = float(np.sqrt(limit))
        return cls(
            images,
            packed(mean),
            packed(axes.astype("<f2")),
            packed(deviations * scale),
            other_deviation * scale,
            layer,
        )

    @cached_property
    def gaussian(self) -> Gaussian:
        mean, axes, deviations = (
            unpacked(one).astype(np.float32) for one in (self.mean, self.axes, self.deviations)
        )
        return Gaussian(mean, axes, deviations, self.other_deviation)


def of_length_one(embeddings: Floats) -> Floats:
    values = np.asarray(embeddings, np.float32)
    return values / np.sqrt((values**2).sum(axis=1, keepdims=True) + LENGTH_EPSILON)
