"""Maps a function over a long stream on threads, in order and with bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from zoo.system.cores import usable_processors

_In = TypeVar("_In")
_Out = TypeVar("_Out")

# So many decode for several of today's GPUs, and as threads they would mostly queue for the GIL.
_MAX_AUTOMATIC_WORKERS = 32
_LARGEST_KEPT_BLOCK = 16 << 20
_MOST_BYTES_OF_A_TASK = 16 << 20


def default_workers(sharing: int = 1, gpus: int = 1) -> int:
    """Count the decoders for one of ``sharing`` processes on this machine, which feeds ``gpus`` GPUs."""
    own_share = usable_processors() // sharing
    return max(1, min(own_share, _MAX_AUTOMATIC_WORKERS * max(1, gpus)))


def keep_freed_image_buffers() -> None:
    """Have glibc reuse image buffers.

    glibc hands freed memory back to the kernel, unless it has seen a larger block freed before. Faulting each
    image's buffers in again would take a third of the time of decoding it.
    """
    bytes(_LARGEST_KEPT_BLOCK)


def map_in_order(
    function: Callable[[_In], _Out],
    items: Iterable[_In],
    workers: int | None,
    per_task: int = 16,
    weigh: Callable[[_Out], int] = lambda _: 0,
) -> Generator[_Out, None, None]:
    """Give the result for each item. ``weigh`` counts a result's bytes, so that large ones do not pile up."""

    def start_of(chunk: list[_In]) -> tuple[list[_Out], list[_In]]:
        """Give the results that a task may hold, and the items that are left."""
        results, size = list[_Out](), 0
        while len(results) < len(chunk) and size < _MOST_BYTES_OF_A_TASK:
            results.append(function(chunk[len(results)]))
            size += weigh(results[-1])
        return results, chunk[len(results) :]

    keep_freed_image_buffers()
    workers, remaining = workers or default_workers(), iter(items)
    chunks = iter(lambda: list(islice(remaining, per_task)), [])
    pool = ThreadPoolExecutor(workers)
    tasks = (pool.submit(start_of, chunk) for chunk in chunks)
    try:
        queue = deque(islice(tasks, 2 * workers))
        while queue:
            results, left = queue.popleft().result()
            if left:
                per_task = len(results)
                queue.appendleft(pool.submit(start_of, left))
            else:
                queue.extend(islice(tasks, 1))
            yield from results
    finally:
        pool.shutdown(cancel_futures=True)
