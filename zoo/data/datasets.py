"""The one way from whatever a user passes as labelled images to a ``Dataset``."""

import base64
import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from zoo.card import CLASSIFICATION, MULTI_LABEL, ImageShape
from zoo.card.pixels import Window, is_array
from zoo.data import migration
from zoo.data.corrections import as_corrected
from zoo.data.records import Records
from zoo.data.records.cache import Packing, packed_in_cache
from zoo.data.records.pack_files import find_records
from zoo.data.records.recordio import starts_as_records
from zoo.data.samples import Dataset
from zoo.data.samples.arrays import dataset_of_pair
from zoo.data.samples.indexed import IndexedSet, is_indexed
from zoo.data.samples.labels import is_frame, read_frame, read_labels
from zoo.data.samples.listed_images import listed_set, listed_sets
from zoo.data.samples.split import in_dataset, split
from zoo.data.samples.subset import part_of
from zoo.data.sources.groups import GroupColumn
from zoo.data.sources.labels import LabelColumn
from zoo.data.sources.options import SourceOptions
from zoo.data.sources.shards import find_sources
from zoo.data.sources.walk import IMAGE_ENDINGS
from zoo.errors import ZooError

log = logging.getLogger(__name__)

PHOTO_SIZE = 224
_IMAGES_TO_INSPECT = 32
# From a task to the option multi_label, and back. None leaves it to the labels.
_IS_MULTI_LABEL = {CLASSIFICATION: False, MULTI_LABEL: True, None: None}
_TASK = {multi_label: task for task, multi_label in _IS_MULTI_LABEL.items()}


def open_dataset(
    data: Any,
    window: Window | None = None,
    *,
    task: str | None = None,
    validating: bool = False,
    encoding: str | None = None,
    known: Sequence[str] = (),
    root: Path | None = None,
    groups: GroupColumn | None = None,
) -> Dataset:
    """Open records, anything that can be packed, a data frame, a data set or a pair, where it lies.

    The window is for deep images, unless they were packed with one. ``task`` says whether a table or a
    record may give an image several classes. Of a source with two sets, ``validating`` takes the second.
    ``encoding`` is that of a table or a list of classes that is not in UTF-8. ``known`` are the model's
    classes, by which a label such as "1" or "a, b" is recognised as a name. ``root`` is the folder that a
    table's paths start from. ``groups`` takes the cells of that column, if data in memory has it.
    """
    if isinstance(data, Dataset):
        return data.with_window(window)
    options = SourceOptions(multi_label=_IS_MULTI_LABEL.get(task), encoding=encoding, root=root)
    to_pack = sources_to_pack(data, prefer_folder=validating)
    if to_pack:
        return listed_set(to_pack, options, known, validating).with_window(window)
    if _are_paths(data):
        return Records(data, task == MULTI_LABEL, encoding).with_window(window)
    groups = groups or GroupColumn("the data", None)
    if isinstance(groups.group, str):
        options = replace(options, group=groups.group)
    column = LabelColumn("the data", options, known=known)
    if is_frame(data):
        return dataset_of_pair(*read_frame(data, column, groups), window)
    if isinstance(data, tuple | list) and len(data) == 2:
        return dataset_of_pair(data[0], read_labels(data[1], column), window)
    if is_indexed(data) and not is_array(data) and not isinstance(data, bytes):
        return IndexedSet(data, window, column, groups)
    if hasattr(data, "dataset"):
        raise ZooError(f"A {type(data).__name__} makes its own batches. Pass its .dataset.")
    raise ZooError(
        "Pass the path of a .rec file or a folder, an (images, labels) pair, a data frame, or a data set "
        f"with __len__ and __getitem__, not a {type(data).__name__}."
    )


def open_every_set(source: str, options: SourceOptions) -> list[Dataset]:
    """Open records, or anything that can be packed, where it lies: with its validation set if it has one."""
    to_pack = sources_to_pack(source, prefer_folder=True)
    if to_pack:
        return listed_sets(to_pack, options)
    records = Records(source, bool(options.multi_label), options.encoding)
    return [records.with_all_flags(None) if options.multi_label is None else records]


def open_training_sets(
    train_data: Any,
    val_data: Any,
    packing: Packing,
    workers: int | None = None,
    *,
    are_folders: bool = False,
    num_classes: int | None = None,
) -> tuple[Dataset, Dataset | None]:
    """Open the two sets of a run, with one task. Image files are packed into the cache.

    Args:
        train_data: Anything that ``open_dataset`` takes.
        val_data: The same. With None, the training data's own validation set, or else the packing's share.
        packing: How to pack. What it says of reading also applies to data that needs no packing.
        workers: The threads that pack.
        are_folders: Whether a name that both a folder and a pack have means the folder.
        num_classes: The model's, which a record's labels must match to be taken for a 0 or 1 for each.
    """
    if val_data is not None:
        packing = packing._replace(val_fraction=0)
    groups = GroupColumn("the data", packing.group)
    sets = _sets_in(train_data, packing, workers, are_folders, groups)
    train = sets[0]
    if packing.multi_label is None:
        train = train.with_all_flags(num_classes)
    elif packing.multi_label and not train.is_multi_label:
        train = train.as_flags(train.num_classes)
    if val_data is not None:
        like_train = packing._replace(window=train.window)
        if train.is_multi_label:
            like_train = like_train._replace(multi_label=True)
        val = _sets_in(val_data, like_train, workers, are_folders)[-1]
    elif len(sets) > 1:
        val = sets[1]
    elif packing.val_fraction:
        return _split_in_place(train, groups, packing.val_fraction, workers)
    else:
        return train, None
    if train.task == val.task:
        return train, val
    width = max(train.num_classes, val.num_classes)
    return train.as_flags(width), val.as_flags(width)


def _sets_in(
    data: Any, packing: Packing, workers: int | None, is_folder: bool, groups: GroupColumn | None = None
) -> list[Dataset]:
    sources = sources_to_pack(data, prefer_folder=is_folder)
    if sources:
        return list(packed_in_cache(sources, packing, workers, logs_split=True))
    task = _TASK[packing.multi_label]
    return [
        open_dataset(
            data, packing.window, task=task, encoding=packing.encoding, known=packing.known, groups=groups
        )
    ]


def _split_in_place(
    whole: Dataset, groups: GroupColumn, fraction: float, workers: int | None
) -> tuple[Dataset, Dataset]:
    """Split records or data in memory as ``pack`` would, without copying any image."""
    groups.origin = whole.name
    is_val, together, summary = split(in_dataset(whole, groups), fraction, seed=0, workers=workers)
    log.info(summary)
    train, val = (part_of(whole, np.flatnonzero(is_own)) for is_own in (~is_val, is_val))
    train.groups = together[~is_val]
    train.title, val.title = f"the training set of {whole.name}", f"the validation set of {whole.name}"
    return train, val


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


def describe_for_reopening(dataset: Dataset) -> dict[str, Any] | None:
    """Give the JSON from which ``reopen`` finds the same images again. A set in memory gives None."""
    if not dataset.address:
        return None
    description = {
        "address": dataset.address,
        "samples": len(dataset),
        "digest": str(dataset.images_digest),
    }
    if "sources" in dataset.address:
        hashes = np.fromiter(dataset.image_hashes(range(len(dataset))), "<u8")
        description["images"] = base64.b64encode(hashes.tobytes()).decode()
    return description


def reopen(description: dict[str, Any], task: str, encoding: str | None = None) -> Dataset:
    """Open exactly the images that ``describe_for_reopening`` has described, with today's labels."""
    return as_corrected(_reopened(description, task, encoding), description["address"])


def _reopened(description: dict[str, Any], task: str, encoding: str | None) -> Dataset:
    address = description["address"]
    if "records" in address:
        dataset = Records(address["records"], task == MULTI_LABEL, address.get("encoding", encoding))
        if "selected" in address:
            is_val = np.unpackbits(np.frombuffer(base64.b64decode(address["selected"]), np.uint8))
            dataset = dataset.selected(np.flatnonzero(is_val[: len(dataset)]).tolist())
    else:
        packing = migration.stored_packing({"encoding": encoding} | address["packing"])
        sets = packed_in_cache([Path(source) for source in address["sources"]], packing)
        dataset = sets[min(address["part"], len(sets) - 1)]
        if "images" in description and str(dataset.images_digest) != description["digest"]:
            return _found_by_content(description["images"], dataset, sets)
    if len(dataset) != description["samples"]:
        raise ZooError(
            f"{dataset.title} has {len(dataset):,} images now, and had {description['samples']:,} in the run."
        )
    if "digest" in description and str(dataset.images_digest) != description["digest"]:
        raise ZooError(f"The images of {dataset.title} have changed since the run.")
    if description.get("fingerprint"):
        migration.check_fingerprint(dataset, description, task)
    return dataset


def _found_by_content(encoded_hashes: str, likeliest: Records, sets: list[Records]) -> Records:
    """Pick the images with these hashes from all sets of a source. Of copies, those in ``likeliest`` win."""
    whole = Records([*likeliest.paths, *(path for one in sets for path in one.paths)])
    whole.title, whole.root, whole.address = likeliest.title, likeliest.root, likeliest.address
    wanted = np.frombuffer(base64.b64decode(encoded_hashes), "<u8")
    present = np.fromiter(whole.image_hashes(range(len(whole))), np.uint64)
    copies = defaultdict(list)
    for index in np.flatnonzero(np.isin(present, wanted)).tolist():
        copies[int(present[index])].append(index)
    indices = [copies[content_hash].pop(0) for content_hash in wanted.tolist() if copies[content_hash]]
    if len(indices) < len(wanted):
        raise ZooError(
            f"{len(wanted) - len(indices):,} of the {len(wanted):,} images of {whole.title} "
            "are gone or have changed since the run."
        )
    return whole.selected(indices)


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
