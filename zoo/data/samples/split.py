"""Sets a share of every class aside for validation. Copies, near-duplicates and groups stay on one side."""

import hashlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.card.class_names import listed
from zoo.card.pixels import Window
from zoo.data.decode.pictures import Picture, RawPicture, UndecodableError, open_picture
from zoo.data.samples import Dataset
from zoo.data.samples.digest import image_hash
from zoo.data.samples.near_duplicates import (
    THUMBNAIL_SIDE,
    Indices,
    Thumbnails,
    first_of_connected,
    near_duplicate_groups,
    thumbnail,
)
from zoo.data.samples.stratified import choose_groups
from zoo.data.samples.turns import rarest_classes
from zoo.data.sources.groups import GroupColumn
from zoo.data.sources.labels import UNUSED, NumberedLabels
from zoo.data.sources.listing import Found, Listing
from zoo.errors import ZooError
from zoo.system.parallel import map_in_order
from zoo.system.progress import with_progress
from zoo.system.text import counted

# More near-duplicates than this, which make up most of a class, are just how that class looks.
_FEW = 4


class Split(NamedTuple):
    # For each image
    is_val: NDArray[np.bool_]
    # For each image, a number that it shares with those that were kept together with it
    groups: Indices
    # For the log: the sizes of both sides, and what was kept together
    summary: str


class Candidates(NamedTuple):
    """The images to split, by their index."""

    # The class by which each is split
    strata: NDArray[Any]
    # The number of the group that the user has put each in, if there are groups
    groups: NDArray[Any] | None
    name: Callable[[int], str]
    # Gives an image as it is stored, and as a picture. Without it, no images are compared.
    read: Callable[[int], tuple[bytes, Picture]] | None


def in_listing(listing: Listing, found: Found, window: Window | None) -> Candidates:
    """Describe the images of a source that has one set."""
    positions = found.parts[0]

    def name(index: int) -> str:
        return listing[int(positions[index])].name

    def read(index: int) -> tuple[bytes, Picture]:
        content = listing.read(listing[int(positions[index])])
        return content, open_picture(content, window)

    groups = listing.groups.read(positions.tolist(), lambda position: listing[position].name)
    return Candidates(_strata(found.labels)[positions], groups, name, read)


def in_dataset(dataset: Dataset, column: GroupColumn) -> Candidates:
    """Describe a set that is open. Images that change each time that they are read are not compared."""

    def read(index: int) -> tuple[bytes, Picture]:
        picture = _picture_of_floats(dataset, index) if dataset.preprocessed else dataset.picture(index)
        return dataset.encoded(index), picture

    def name(index: int) -> str:
        return dataset.source_path(index) or str(index)

    groups = column.read(range(len(dataset)), dataset.source_path)
    return Candidates(rarest_classes(dataset), groups, name, None if dataset.is_random else read)


def split(images: Candidates, fraction: float, seed: int, workers: int | None) -> Split:
    """Choose the images that validate. Byte-identical copies count as one image."""
    count = len(images.strata)
    originals, similar = compared(images, workers)
    groups = similar if images.groups is None else _joined(similar, _firsts(images.groups))
    distinct = np.flatnonzero(originals == np.arange(count))
    # The choice goes by a hash of the names, so adding images moves few others across.
    ranks = np.zeros(count, np.uint32)
    own_ranks = np.fromiter(
        (_rank(images.name(int(one)), seed) for one in distinct), np.uint32, len(distinct)
    )
    np.add.at(ranks, groups[distinct], own_ranks)
    in_order = np.unique(groups)
    in_order = in_order[np.argsort(ranks[in_order], kind="stable")]
    places = np.zeros(count, np.intp)
    places[in_order] = np.arange(len(in_order))
    classes = np.unique(images.strata[distinct], return_inverse=True)[1]
    is_val = choose_groups(places[groups[distinct]], classes, fraction)[places[groups]]
    _check(is_val, images, len(in_order))
    return Split(is_val, groups, _summary(is_val, images, similar[distinct], count - len(distinct)))


def _strata(labels: NumberedLabels) -> NDArray[np.int32]:
    """Give the class by which each image is split: of several the rarest, and of none -1."""
    if labels.label_sets is None:
        return labels.numbers
    sizes = Counter[int]()
    counts = np.bincount(labels.numbers[labels.numbers != UNUSED]).tolist()
    for classes, count in zip(labels.label_sets, counts, strict=False):
        sizes.update(dict.fromkeys(classes, count))
    rarest = [min(classes, key=sizes.__getitem__, default=-1) for classes in labels.label_sets]
    return np.array(rarest, np.int32)[labels.numbers]


def _picture_of_floats(dataset: Dataset, index: int) -> Picture:
    grey = dataset.stacked(dataset.common_shape()).take(np.array([index]), axis=0)[0].mean(axis=0)  # type: ignore[arg-type]
    with np.errstate(invalid="ignore"):  # Training refuses values that are not finite.
        return RawPicture(np.interp(grey, (grey.min(), grey.max()), (0, 255)).astype(np.uint8)[..., None])


def compared(images: Candidates, workers: int | None) -> tuple[Indices, Indices]:
    """Give each image the index of its first copy, and that of its first copy or near-duplicate."""
    count, read = len(images.strata), images.read
    if read is None:
        return np.arange(count), np.arange(count)
    hashes = np.arange(count, dtype=np.uint64)  # Files that cannot be read are no copies of each other.
    thumbnails: Thumbnails = np.zeros((count, THUMBNAIL_SIDE, THUMBNAIL_SIDE), np.uint8)

    def look_at(index: int) -> None:
        with suppress(UndecodableError):
            content, picture = read(index)
            hashes[index], thumbnails[index] = image_hash(content), thumbnail(picture)

    for _ in with_progress(map_in_order(look_at, range(count), workers), "Finding duplicates", "images"):
        pass
    originals = _firsts(hashes)
    thumbnails[originals != np.arange(count)] = 0
    similar = near_duplicate_groups(thumbnails)
    sizes = np.bincount(similar)[similar]
    _, classes, class_sizes = np.unique(images.strata, return_inverse=True, return_counts=True)
    are_look_alikes = (sizes > _FEW) & (2 * sizes > class_sizes[classes[similar]])
    similar[are_look_alikes] = np.flatnonzero(are_look_alikes)
    return originals, similar[originals]


def _firsts(values: NDArray[Any]) -> Indices:
    """Give each value the index at which it first stands."""
    _, firsts, kinds = np.unique(values, return_index=True, return_inverse=True)
    return firsts[kinds]


def _joined(*groupings: Indices) -> Indices:
    own = np.arange(len(groupings[0]))
    return first_of_connected(len(own), np.concatenate([np.column_stack([own, one]) for one in groupings]))


def _rank(name: str, seed: int) -> int:
    return int.from_bytes(hashlib.sha1(f"{seed}/{name}".encode(errors="replace")).digest()[:4], "little")


def _check(is_val: NDArray[np.bool_], images: Candidates, group_count: int) -> None:
    if is_val.any():
        return
    if images.groups is None:
        raise ZooError(
            "No class has two images that differ, so none can validate. Add images, or do not split."
        )
    if group_count == 1:
        raise ZooError(
            "Copies or near-duplicates join all groups into one, so none can validate. "
            "Remove the images that stand in several groups."
        )
    raise ZooError(
        "No group can validate without taking all images of a class out of training. "
        "Add images from other groups, or name smaller groups."
    )


def _summary(is_val: NDArray[np.bool_], images: Candidates, similar: Indices, copies: int) -> str:
    """``similar`` has the group of near-duplicates of each image that is no copy."""
    summary = f"Set {is_val.sum():,} of {len(is_val):,} images ({is_val.mean():.1%}) aside for validation"
    if images.groups is not None:
        summary += f", from {len(np.unique(images.groups[is_val])):,} of {images.groups.max() + 1:,} groups"
    summary += "."
    near_duplicates = len(similar) - len(np.unique(similar))
    kinds = {"near-duplicate": near_duplicates, "identical image": copies}
    kept = [counted(count, kind) for kind, count in kinds.items() if count]
    if kept:
        summary += f" Kept {' and '.join(kept)} on the same side as the original."
    lacking = np.setdiff1d(images.strata, images.strata[is_val])
    if images.groups is not None and len(lacking):
        examples = [images.name(int(np.argmax(images.strata == one))) for one in lacking[:4]]
        summary += f" No group validates the classes of {listed(examples, 3)}."
    return summary
