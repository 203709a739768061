"""Temperature scaling (Guo et al., 2017): the one number by which logits are divided to calibrate them.

An image's loss is a smooth function of the temperature, so its values at ``TEMPERATURES`` stand in for its
logits. The memory then does not grow with the number of classes.
"""

import math
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev
from numpy.typing import NDArray

# All arithmetic is on the temperature's logarithm, which stays within this distance of 0.
_REACH = math.log(8)
_NODES = chebyshev.chebpts1(24)
TEMPERATURES: list[float] = np.exp(_REACH * _NODES).tolist()
_CANDIDATES = np.linspace(-_REACH, _REACH, 2001)
# That of a Cauchy prior. It holds weak evidence close to a temperature of 1, and yields to strong evidence.
_PRIOR_WIDTH = 0.12


def fit_temperature(losses: NDArray[Any], answers_per_image: int = 1) -> float:
    """Choose a temperature, as the mean of its posterior. The fewer the images, the closer that is to 1.

    Args:
        losses: A row for each image, with its loss at each of ``TEMPERATURES``.
        answers_per_image: The number of answers that an image's loss is the mean of.
    """
    if not np.isfinite(losses).all():
        return 1.0
    totals = _interpolated(losses.sum(axis=0, dtype=np.float64), _CANDIDATES) * answers_per_image
    posterior = np.exp(totals.min() - totals) / (1 + (_CANDIDATES / _PRIOR_WIDTH) ** 2)
    mean = np.average(_CANDIDATES, weights=posterior)
    # A set without mistakes does not show that there are none. The model must still expect about one in it.
    lowest = _CANDIDATES[totals >= 1].min(initial=0)
    return math.exp(max(mean, lowest))


def losses_at(losses: NDArray[Any], temperature: float) -> NDArray[np.float64]:
    """Give each image's loss at any temperature, from its losses at ``TEMPERATURES``."""
    shares = _interpolated(np.eye(len(_NODES)), math.log(temperature))
    return np.maximum(losses @ shares, 0)


def _interpolated(values: NDArray[Any], log_temperatures: Any) -> NDArray[np.float64]:
    coefficients = chebyshev.chebfit(_NODES, values, len(_NODES) - 1)
    return chebyshev.chebval(log_temperatures / _REACH, coefficients)
