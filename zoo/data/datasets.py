"""The one way from whatever a user passes as labelled images to a ``Dataset``."""

import logging
import os
from pathlib import Path
from typing import Any

from zoo.card import ImageShape
from zoo.card.pixels import Window, as_window, is_array
from zoo.data.records import Records
from zoo.data.records.cache import Packing, packed_in_cache
from zoo.data.records.pack_files import find_records
from zoo.data.records.recordio import starts_as_records
from zoo.data.samples import Dataset
from zoo.data.samples.arrays import dataset_of_pair
from zoo.data.samples.frames import dataset_of_frame, is_frame
from zoo.data.samples.indexed import IndexedSet, is_indexed
from zoo.data.samples.listed_images import ListedImages
from zoo.data.sources.shards import find_sources
from zoo.data.sources.walk import IMAGE_ENDINGS
from zoo.errors import ZooError

log = logging.getLogger(__name__)

PHOTO_SIZE = 224
_IMAGES_TO_INSPECT = 32


def open_dataset(
    data: Any, window: Window | None = None, *, multi_label: bool = False, validating: bool = False
) -> Dataset:
    """Open records, anything that can be packed, a data frame, a data set or a pair, where it lies.

    The window is for deep images, unless they were packed with one. ``multi_label`` says that a table or a
    record may give an image several classes. Of a source with two sets, ``validating`` takes the second.
    """
    if isinstance(data, Dataset):
        return data.with_window(window)
    to_pack = sources_to_pack(data, prefer_folder=validating)
    if to_pack:
        return ListedImages(to_pack, multi_label, validating).with_window(window)
    if _are_paths(data):
        return Records(data, multi_label).with_window(window)
    if is_frame(data):
        return dataset_of_frame(data, window, multi_label)
    if isinstance(data, tuple | list) and len(data) == 2:
        return dataset_of_pair(data[0], data[1], window)
    if is_indexed(data) and not is_array(data) and not isinstance(data, bytes):
        return IndexedSet(data, window)
    if hasattr(data, "dataset"):
        raise ZooError(f"A {type(data).__name__} makes its own batches. Pass its .dataset.")
    raise ZooError(
        "Pass the path of a .rec file or a folder, an (images, labels) pair, a data frame, or a data set "
        f"with __len__ and __getitem__, not a {type(data).__name__}."
    )


def sources_to_pack(data: Any, prefer_folder: bool = False) -> list[Path]:
    """List the folder, table or shards that the data names. Records, and what is no path, give none.

    A folder and a pack may have one name. That means the pack, unless it ends in a slash.
    """
    if not _are_paths(data):
        return []
    names = [os.fspath(one) for one in (data if isinstance(data, tuple | list) else [data])]
    if any(name.lower().endswith(IMAGE_ENDINGS) and not Path(name).is_dir() for name in names):
        raise ZooError("Image files need their labels. Pass the pair (images, labels).")
    paths = find_sources(names)
    if not paths or not paths[0].exists():
        return []
    if paths[0].is_dir() and (prefer_folder or names[0].endswith("/")):
        return paths
    first = find_records(paths[0])[0]
    return [] if first.suffix in (".rec", ".idx") or starts_as_records(first) else paths


def with_all_flags(source: Dataset, num_classes: int | None) -> Dataset:
    """Read records that have a 0 or 1 for each of the classes as multi-label, though no pack says so."""
    if source.is_multi_label or not isinstance(source, Records):
        return source
    count = source.labels_in_a_record()
    if num_classes not in (None, count) or not source.flags_in_a_record():
        return source
    log.info(f"Each record of {source.name} has {count} labels of 0 or 1, so it is read as multi-label.")
    return Records(source.paths, multi_label=True).with_window(source.window)


def reopened(address: dict[str, Any], multi_label: bool) -> Dataset:
    """Open a set again from its ``address``."""
    if "records" in address:
        return Records(address["records"], multi_label)
    stated = address["packing"]
    packing = Packing(**stated | {"window": as_window(stated["window"])})
    return packed_in_cache(list(map(Path, address["sources"])), packing)[address["part"]]


def small_shape(source: Dataset) -> ImageShape | None:
    """Find the shape of a set such as MNIST or CIFAR, whose images are small and alike.

    Photographs give None.
    """
    if shape := source.common_shape():
        return shape
    sizes, channels = set(), set()
    for picture in source.some_pictures(_IMAGES_TO_INSPECT):
        sizes.add(picture.size)
        channels.add(picture.channels)
    if len(sizes) != 1:
        return None
    width, height = sizes.pop()
    return None if max(width, height) >= PHOTO_SIZE else (max(channels), height, width)


def _are_paths(data: Any) -> bool:
    parts = data if isinstance(data, tuple | list) else [data]
    return all(isinstance(part, str | os.PathLike) for part in parts)
