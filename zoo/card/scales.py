"""Questions a mean and a std that seem to be meant for pixels from 0 to 1, or to be mixed up."""

import numpy as np
from numpy.typing import ArrayLike

from zoo.card import Preprocess

# Raw pixels reach 255.
_LARGEST_USUAL_INPUT = 300


def is_for_unit_pixels(mean: ArrayLike, spread: ArrayLike) -> bool:
    """Say whether they look like torchvision's, such as 0.485 and 0.229."""
    means, spreads = np.asarray(mean), np.asarray(spread)
    return bool(((means > 0) & (means < 1)).all() and ((spreads > 0.05) & (spreads < 1)).all())


def advice_for_unit_pixels(mean: ArrayLike, std: ArrayLike) -> str:
    return (
        "The mean and the std count in pixels from 0 to 255, and these seem to be for 0 to 1. "
        f"Pass mean={_times_255(mean)} and std={_times_255(std)}."
    )


def doubt_about(preprocess: Preprocess) -> str | None:
    mean, std = preprocess.mean_and_std()
    if is_for_unit_pixels(mean, std):
        return advice_for_unit_pixels(mean, std)
    if 0 < mean.max() < 1:
        return (
            "The mean is taken off pixels from 0 to 255. If it is meant for 0 to 1, "
            f"pass mean={_times_255(mean)}."
        )
    largest = (np.maximum(mean, 255 - mean) / std).max()
    if largest > _LARGEST_USUAL_INPUT:
        return (
            f"This preprocessing gives inputs as large as {largest:,.0f}. std divides pixels from 0 to 255, "
            "and scale multiplies them."
        )
    return None


def _times_255(values: ArrayLike) -> str:
    array = np.asarray(values)
    by_channel = array.mean(axis=(0, 2, 3)) if array.ndim == 4 else array.ravel()
    return ",".join(f"{255 * value:.6g}" for value in by_channel)
