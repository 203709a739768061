"""Finds images that show one picture: resized, saved again, slightly brightened or trimmed.

Each image is reduced to a grey thumbnail. Its near-duplicates are the neighbours that are close to it, and
much closer than the next one is. That second test, Lowe's ratio test, keeps apart the images of a set in
which all look alike, such as digits or the parts from one production line.
"""

from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from zoo.data.decode.pictures import Picture, to_pixels
from zoo.data.decode.resample import resized

THUMBNAIL_SIDE = 16
# More images than this that are all close to each other are look-alikes, and no copies.
LARGEST_GROUP = 16
# The neighbours are searched for among the lowest frequencies, which trimming changes least.
_FREQUENCIES = 4
_SEARCH_RADIUS = 0.5
_SEARCH_TOLERANCE = 2
# Of near-duplicates: the tangent distance, and its ratio to that of the next neighbour
_MAX_DISTANCE = 0.3
_MAX_RATIO = 0.5
# A distance that rounding to 8 bits can cause
_NOISE = 0.002
_IMAGES_AT_A_TIME = 256

Thumbnails = NDArray[np.uint8]
Floats = NDArray[np.float32]
Indices = NDArray[np.intp]


def thumbnail(picture: Picture) -> Thumbnails:
    """Reduce a picture to what ``near_duplicate_groups`` compares."""
    wanted = next((one for one in (8, 4, 2) if min(picture.size) >= 4 * THUMBNAIL_SIDE * one), 1)
    pixels, reduction = picture.padded_pixels(1, wanted)
    # A reduced size is rounded up, so the last row and column lie partly outside the picture.
    width, height = (side / reduction for side in picture.size)
    return to_pixels(resized(pixels, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), (0, 0, width, height)))[..., 0]


def near_duplicate_groups(thumbnails: Thumbnails) -> Indices:
    """Give each image the index of the first of its near-duplicates, or else its own.

    A thumbnail of one colour matches no other, so zeros can stand for an image that cannot be read.
    """
    searched = _distinctive(thumbnails)
    pairs, ratios = _close_pairs(thumbnails, searched)
    groups, limit = first_of_connected(len(thumbnails), pairs), _MAX_RATIO
    # A chain of look-alikes loses its weakest links, until it falls apart.
    while (is_in_chain := np.bincount(groups)[groups[pairs[:, 0]]] > LARGEST_GROUP).any():
        limit -= _MAX_RATIO / 4
        is_kept = ~is_in_chain | (ratios < limit)
        pairs, ratios = pairs[is_kept], ratios[is_kept]
        groups = first_of_connected(len(thumbnails), pairs)
    return groups


def first_of_connected(count: int, pairs: NDArray[Any]) -> Indices:
    """Give each of ``count`` things the lowest index that a chain of pairs joins it to."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(pairs), bool), tuple(pairs.T.astype(np.int32))), (count, count))
    _, components = connected_components(links, directed=False)
    return np.unique(components, return_index=True)[1][components]


def _distinctive(thumbnails: Thumbnails) -> Indices:
    """List the thumbnails that have any contrast, and that no crowd of images shares."""
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, thumbnails), np.uint64, len(thumbnails))
    _, kinds, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return np.flatnonzero((np.ptp(thumbnails, axis=(1, 2)) > 2) & (counts[kinds] <= LARGEST_GROUP))


def _close_pairs(thumbnails: Thumbnails, searched: Indices) -> tuple[Indices, Floats]:
    """Give the pairs of near-duplicates, and the ratio by which each has passed the test."""
    from scipy.spatial import KDTree

    # In a small set, what half of the images share is how they all look.
    neighbours = min(LARGEST_GROUP, max(2, (len(searched) - 1) // 2))
    if len(searched) <= neighbours:
        return np.empty((0, 2), np.intp), np.empty(0, np.float32)
    pairs, ratios = [], []
    tree = KDTree(np.concatenate([_low_frequencies(thumbnails[some]) for some in _in_parts(searched)]))
    for places in _in_parts(tree.indices):  # In the tree's order, one search finds the last one's memory.
        nearest, _ = tree.query(
            tree.data[places], [2], _SEARCH_TOLERANCE, distance_upper_bound=_SEARCH_RADIUS
        )
        places = places[np.isfinite(nearest[:, 0])]
        _, found = tree.query(tree.data[places], neighbours + 1, _SEARCH_TOLERANCE)
        own, others = searched[places], searched[found]
        distances = _tangent_distances(thumbnails[own], thumbnails[others])
        by_distance = np.argsort(distances, kind="stable")[:, 1:]  # The nearest is the image itself.
        gaps = _ratios_at_gaps(np.take_along_axis(distances, by_distance, 1))
        rows, ranks = np.nonzero(gaps < _MAX_RATIO)
        pairs.append(np.column_stack([own[rows], others[rows, by_distance[rows, ranks]]]))
        ratios.append(gaps[rows, ranks])
    return np.concatenate(pairs), np.concatenate(ratios)


def _ratios_at_gaps(rising: Floats) -> Floats:
    """Give each neighbour the lowest ratio of a distance to the next, from its own onwards."""
    ratios = (rising[:, :-1] + _NOISE) / (rising[:, 1:] + _NOISE)
    ratios[rising[:, :-1] > _MAX_DISTANCE] = 1
    return np.minimum.accumulate(ratios[:, ::-1], axis=1)[:, ::-1]


def _in_parts(indices: Indices) -> list[Indices]:
    return np.array_split(indices, len(indices) // _IMAGES_AT_A_TIME + 1)


def _standardized(thumbnails: Thumbnails) -> Floats:
    """Give each thumbnail a mean of 0 and a length of 1, which takes out brightness and contrast."""
    values = thumbnails.astype(np.float32)
    values -= values.mean(axis=(-2, -1), keepdims=True)
    return values / np.sqrt(np.einsum("...ij,...ij->...", values, values))[..., None, None]


def _low_frequencies(thumbnails: Thumbnails) -> Floats:
    from scipy.fft import dctn

    spectrum = dctn(_standardized(thumbnails), axes=(1, 2), norm="ortho")
    return spectrum[:, :_FREQUENCIES, :_FREQUENCIES].reshape(len(thumbnails), -1)[:, 1:]


def _tangent_distances(own: Thumbnails, others: Thumbnails) -> Floats:
    """Measure how each thumbnail differs from its neighbours, once it is shifted and scaled to fit each."""
    values, area = _standardized(own), THUMBNAIL_SIDE**2
    down, across = np.gradient(values, axis=(1, 2))
    ramp = np.linspace(-1, 1, THUMBNAIL_SIDE, dtype=np.float32)
    tangents = np.stack([down, across, down * ramp[:, None], across * ramp], 1).reshape(-1, 4, area)
    differences = (_standardized(others) - values[:, None]).reshape(*others.shape[:2], area)
    gram = tangents @ tangents.transpose(0, 2, 1) + 1e-3 * np.eye(4, dtype=np.float32)
    steps = np.linalg.solve(gram, tangents @ differences.transpose(0, 2, 1)).clip(-1, 1)
    return np.linalg.norm(differences - steps.transpose(0, 2, 1) @ tangents, axis=2)
