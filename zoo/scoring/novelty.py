"""Summarises the embeddings of a model's training images, and says how unlike them an image is."""

import numpy as np
from numpy.typing import NDArray

from zoo.card import Card
from zoo.card.novelty import Floats, Gaussian, NoveltySummary, of_length_one
from zoo.errors import ZooError

# An image is foreign above this novelty, which the distance 1 gives.
FOREIGN = 0.5
FEWEST_IMAGES, MOST_IMAGES = 20, 480
# With four images or more for each axis, the axes cannot hold any one image.
_MOST_AXES, _IMAGES_FOR_AN_AXIS = 32, 4
_FOLDS = 5
# The share of unseen images of the right kind that lie within the limit
_WITHIN_LIMIT = 0.99
_SMALLEST_DEVIATION = 1e-4


def summary_in(card: Card) -> NoveltySummary:
    if not card.novelty:
        raise ZooError(
            f"{card.name} has no summary of its training images, so it cannot say what is unlike them. "
            f"Train it here on {FEWEST_IMAGES} images or more, or call model.fit_novelty(images) and save it."
        )
    return card.novelty


def novelties(summary: NoveltySummary, embeddings: Floats) -> Floats:
    if embeddings.shape[1:] != summary.gaussian.mean.shape:
        raise ZooError(
            "The summary of the training images is another network's. Call model.fit_novelty(images)."
        )
    return 1 - 1 / (1 + summary.gaussian.distances(embeddings) ** 2)


def summarise(
    of_training: Floats, of_validation: Floats | None = None, layer: str | None = None
) -> NoveltySummary:
    """Fit the Gaussian, and set the limit by cross-validation.

    A network maps the images that it has learnt closer together than others. Validation shows by how much.
    ``layer`` is the one whose output has joined the embeddings.
    """
    if len(of_training) < FEWEST_IMAGES:
        raise ZooError(f"Novelty needs {FEWEST_IMAGES} images or more, not {len(of_training)}. Pass more.")
    if not np.isfinite(of_training).all():
        raise ZooError("The embeddings hold NaN or infinity. Check the weights and the preprocessing.")
    gaussian, held_out = fit_gaussian(of_training), held_out_distances(of_training)
    limit = np.quantile(held_out, _WITHIN_LIMIT)
    if of_validation is not None:
        usual, unseen = np.median(held_out), np.median(gaussian.distances(of_validation))
        limit *= np.maximum(unseen / np.maximum(usual, 1), 1)
    return NoveltySummary.of(gaussian, max(float(limit), 1), len(of_training), layer)


def fit_gaussian(embeddings: Floats) -> Gaussian:
    values = of_length_one(embeddings)
    mean, (images, width) = values.mean(axis=0), values.shape
    count = max(1, min(_MOST_AXES, images // _IMAGES_FOR_AN_AXIS, width // 2))
    centred = values - mean
    axes = _principal_axes(centred, count)
    variances = (centred @ axes.T).var(axis=0)
    other_variance = (centred.var(axis=0).sum() - variances.sum()) / max(width - count, 1)
    other_deviation = float(np.sqrt(max(other_variance, _SMALLEST_DEVIATION**2)))
    return Gaussian(mean, axes, np.maximum(np.sqrt(variances), other_deviation), other_deviation)


def held_out_distances(embeddings: Floats, is_typical: NDArray[np.bool_] | bool = True) -> Floats:
    """Give each image's distance from a Gaussian of the others, or of the typical ones among them."""
    folds, distances = np.arange(len(embeddings)) % _FOLDS, np.empty(len(embeddings), np.float32)
    for fold in range(_FOLDS):
        is_held_out = folds == fold
        distances[is_held_out] = fit_gaussian(embeddings[~is_held_out & is_typical]).distances(
            embeddings[is_held_out]
        )
    return distances


def _principal_axes(centred: Floats, count: int) -> Floats:
    """Find them from the smaller of the two Gram matrices, which is much quicker than an SVD."""
    from scipy.linalg import eigh  # Imported late: it takes a third of a second.

    def largest_eigenvectors(gram: Floats) -> Floats:
        return eigh(gram, subset_by_index=(len(gram) - count, len(gram) - 1))[1][:, ::-1]

    images, width = centred.shape
    if width <= images:
        return largest_eigenvectors(centred.T @ centred).T
    return np.linalg.qr(centred.T @ largest_eigenvectors(centred @ centred.T))[0].T
