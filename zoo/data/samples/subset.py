"""Some of the images of a set in memory, which are not copied."""

import copy
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.card import ImageShape
from zoo.card.pixels import Window
from zoo.data.decode.pictures import Picture
from zoo.data.samples import Dataset
from zoo.data.samples.digest import ImagesDigest, image_hash


class Subset(Dataset):
    """A message names each sample by its place in the whole set."""

    def __init__(self, whole: Dataset, indices: NDArray[np.intp]) -> None:
        self._whole, self._indices = whole, indices
        super().__init__(whole.name, whole.labels[indices], whole.classes)
        self.preprocessed, self.window = whole.preprocessed, whole.window
        self.may_be_cached = whole.may_be_cached
        self.encoded_size = whole.encoded_size * len(indices) // len(whole)

    def with_window(self, window: Window | None) -> Dataset:
        other = copy.copy(self)
        other._whole = self._whole.with_window(window)
        other.window = other._whole.window
        return other

    @cached_property
    def images_digest(self) -> ImagesDigest:
        """Go by the whole set, which knows how to hash images that change at random."""
        return ImagesDigest.of([image_hash(str(self._whole.images_digest).encode()), *self._indices.tolist()])

    def stacked(self, shape: ImageShape) -> Any:
        images = self._whole.stacked(shape)
        return None if images is None else _Rows(images, self._indices)

    def common_shape(self) -> ImageShape | None:
        return self._whole.common_shape()

    def floats_to_check(self) -> NDArray[Any]:
        return self._whole.floats_to_check()

    def describe(self, index: int) -> str:
        return self._whole.describe(int(self._indices[index]))

    def file_name(self, index: int) -> str:
        return self._whole.file_name(int(self._indices[index]))

    def unique_name(self, index: int) -> str:
        return self._whole.unique_name(int(self._indices[index]))

    def encoded(self, index: int) -> bytes:
        return self._whole.encoded(int(self._indices[index]))

    def picture(self, index: int) -> Picture:
        return self._whole.picture(int(self._indices[index]))


def part_of(whole: Dataset, indices: NDArray[np.intp]) -> Dataset:
    """Give some images of any set, with their groups. Records have a quicker way of their own."""
    part = whole.selected(indices.tolist()) if hasattr(whole, "selected") else Subset(whole, indices)
    part.title = whole.title
    if whole.groups is not None:
        part.groups = whole.groups[indices]
    return part


class _Rows:
    """Stands in for the array of those images."""

    def __init__(self, images: Any, indices: NDArray[np.intp]) -> None:
        self._images, self._indices = images, indices

    def take(self, indices: NDArray[np.int64], axis: int) -> Any:
        return self._images.take(self._indices[indices], axis=axis)
