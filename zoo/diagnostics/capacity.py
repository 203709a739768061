"""The largest batch that fits in memory, found by trying."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from zoo.errors import OutOfMemoryError
from zoo.runtime.devices import Gauge, gpu_memory
from zoo.system.memory import GB, free_memory
from zoo.system.trial import call_in_child

log = logging.getLogger(__name__)

# Peaks differ by about this much from one process to the next.
_PRECISION = 0.02
_FASTEST_GROWTH = 16
_SHARE_OF_GPU, _SHARE_OF_FREE_MEMORY = 0.9, 0.8


def usual_limit(gpu_ids: Sequence[int], gauge: Gauge = gpu_memory) -> float:
    """Give the bytes that a batch may take.

    That leaves room for the loader, and for fragmentation in a long run.
    """
    if gpu_ids:  # Asked in a child, since a CUDA context here would take memory from the trials.
        return _SHARE_OF_GPU * min(total for _, total in call_in_child(gauge, gpu_ids))
    return _SHARE_OF_FREE_MEMORY * free_memory()


def largest_batch(peak_at: Callable[[int], float], limit: float, most: int, unit: int = 1) -> int:
    """Find the largest multiple of ``unit`` up to ``most`` whose peak is within ``limit``, to 2 %; or 0."""
    peaks: dict[int, float] = {}
    most //= unit
    fits, fails, retreat = 0, most + 1, 0
    tolerance = 1
    while fails - fits > tolerance or fits < most < fails:
        highest = max(fails - max(1, retreat * tolerance), (fits + fails) // 2)
        size = min(max(_extrapolated(peaks, limit), fits + tolerance), highest, most)
        peak = math.inf
        with suppress(OutOfMemoryError):
            peak = peak_at(size * unit)
        if peak <= limit:
            log.info(f"A batch of {size * unit:,} takes {peak / GB:.2f} GB.")
            fits, peaks[size] = size, peak
            tolerance = max(1, int(fits * _PRECISION))
        else:
            log.info(f"A batch of {size * unit:,} does not fit.")
            fails, retreat = size, max(1, 4 * retreat)
    return fits * unit


def _extrapolated(peaks: dict[int, float], limit: float) -> int:
    """Guess the batch that reaches the limit.

    Memory is close to linear in the batch, which saves most of a bisection's trials.
    """
    if not peaks:
        return 1
    small, large = min(peaks), max(peaks)
    growth = peaks[large] - peaks[small]
    if growth <= 0:
        return large * _FASTEST_GROWTH
    more = (limit - peaks[large]) * (large - small) / growth
    return int(min(large + more, large * _FASTEST_GROWTH))
