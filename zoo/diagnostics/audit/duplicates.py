"""Finds the images that show one picture, and says which of each group to keep."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.data.decode.pictures import Picture, UndecodableError, to_pixels
from zoo.data.decode.resample import resized
from zoo.data.samples.joined import Joined
from zoo.data.samples.near_duplicates import Indices
from zoo.data.samples.split import compared, in_dataset
from zoo.data.sources.corrections import whole_path
from zoo.data.sources.groups import GroupColumn
from zoo.diagnostics.audit.findings import DUPLICATE, Finding

# A duplicate does harm if it stands in two sets or has two labels. Otherwise it only counts twice.
_HARMFUL, _HARMLESS = 0.95, 0.3
# Thumbnails find the candidates, and the blocks of a larger picture decide. So two parts from one production
# line, or two that differ by a small defect, are no copies.
_SIDE, _BLOCK = 64, 4
# The levels by which saving again may change a block's brightness: these, and this share of its contrast
_LEVELS, _SHARE_OF_CONTRAST = 2.4, 0.16
# Resizing may change it this many times as much.
_IF_RESIZED = 4
_LEVELS_OF_COLOUR = 40


class _Look(NamedTuple):
    size: tuple[int, int]
    # (block's row, block's column, its pixels, RGB)
    blocks: NDArray[np.float32]


def similar_groups(data: Joined, workers: int | None) -> Indices:
    """Give each image the index of its first copy or near-duplicate, or else its own."""
    return compared(in_dataset(data, GroupColumn(data.name, None)), workers)[1]


def find_duplicates(data: Joined, groups: Indices) -> Iterator[Finding]:
    """List each group, starting with the image to keep: one of the last set, and of those the largest."""
    candidates = defaultdict(list)
    for sample in np.flatnonzero(np.bincount(groups)[groups] > 1).tolist():
        candidates[groups[sample]].append(sample)
    for similar in candidates.values():
        with suppress(UndecodableError):  # Embedding names such an image.
            for copies in _copies_among(data, similar):
                kinds = {(data.set_of(one), *data.labels_of(one)) for one in copies}
                score = _HARMFUL if len(kinds) > 1 else _HARMLESS
                # Of copies with different labels, only a look shows which is right. So each label keeps one.
                originals = {tuple(data.labels_of(one)): one for one in reversed(copies)}
                for one in copies:
                    yield Finding(one, DUPLICATE, score, original=originals[tuple(data.labels_of(one))])


def _copies_among(data: Joined, similar: list[int]) -> list[list[int]]:
    def preference(sample: int) -> tuple[int, int, int]:
        return data.set_of(sample), math.prod(data.picture(sample).size), len(data.encoded(sample))

    groups: list[tuple[_Look, list[int]]] = []
    # A file that is listed twice is no copy of itself: removing one would remove both.
    by_file = {whole_path(data.file_name(sample)): sample for sample in similar}
    for sample in sorted(by_file.values(), key=preference, reverse=True):
        look = _look_of(data.picture(sample))
        own = next((copies for of_first, copies in groups if _are_copies(of_first, look)), None)
        if own:
            own.append(sample)
        else:
            groups.append((look, [sample]))
    return [copies for _, copies in groups if len(copies) > 1]


def _look_of(picture: Picture) -> _Look:
    pixels = to_pixels(resized(picture.padded_pixels(3)[0], (_SIDE, _SIDE), (0, 0, *picture.size)))[..., :3]
    count = _SIDE // _BLOCK
    blocks = pixels.reshape(count, _BLOCK, count, _BLOCK, 3).swapaxes(1, 2).reshape(count, count, -1, 3)
    return _Look(picture.size, blocks.astype(np.float32))


def _are_copies(one: _Look, other: _Look) -> bool:
    differences = (one.blocks - other.blocks).mean(axis=2)
    differences -= differences.mean()  # One may be a little brighter.
    allowed = _LEVELS + _SHARE_OF_CONTRAST * one.blocks.mean(axis=3).std(axis=2)
    if one.size != other.size:
        allowed *= _IF_RESIZED
    has_same_colours = np.abs(differences).max() <= _LEVELS_OF_COLOUR
    return bool(has_same_colours and (np.abs(differences.mean(axis=2)) <= allowed).all())
