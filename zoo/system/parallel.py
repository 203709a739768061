"""Maps a function over a long stream on threads, in order and with bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from zoo.system.cores import usable_processors

_In = TypeVar("_In")
_Out = TypeVar("_Out")

# So many decode for several of today's cards, and as threads they would mostly queue for the GIL.
_MAX_AUTOMATIC_WORKERS = 32
_LARGEST_KEPT_BLOCK = 16 << 20


def default_workers(sharing: int = 1, gpus: int = 1) -> int:
    """Count the decoders for one of ``sharing`` processes on this machine, which feeds ``gpus`` cards."""
    own_share = usable_processors() // sharing
    return max(1, min(own_share, _MAX_AUTOMATIC_WORKERS * max(1, gpus)))


def keep_freed_image_buffers() -> None:
    """Have glibc reuse image buffers.

    glibc hands freed memory back to the kernel, unless it has seen a larger block freed before. Faulting each
    image's buffers in again would take a third of the time of decoding it.
    """
    bytes(_LARGEST_KEPT_BLOCK)


def _apply(function: Callable[[_In], _Out], chunk: list[_In]) -> list[_Out]:
    return [function(item) for item in chunk]


def map_in_order(
    function: Callable[[_In], _Out], items: Iterable[_In], workers: int | None, per_task: int = 16
) -> Generator[_Out, None, None]:
    keep_freed_image_buffers()
    workers, remaining = workers or default_workers(), iter(items)
    chunks = iter(lambda: list(islice(remaining, per_task)), [])
    pool = ThreadPoolExecutor(workers)
    tasks = (pool.submit(_apply, function, chunk) for chunk in chunks)
    try:
        queue = deque(islice(tasks, 2 * workers))
        while queue:
            results = queue.popleft().result()
            queue.extend(islice(tasks, 1))
            yield from results
    finally:
        pool.shutdown(cancel_futures=True)
