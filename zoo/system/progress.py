"""Progress of a long job: a bar on a terminal, and elsewhere a log line now and then."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 20


class Bar(tqdm):  # type: ignore[type-arg]
    """A tqdm bar without the lock between processes.

    For that lock, Python 3.14 starts a helper process that outlives a kill.
    """

    _lock = threading.RLock()


@contextmanager
def progress(title: str, total: int | None, unit: str, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Give a function to call with each further amount that is done."""
    last_line = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        bar.update(amount)
        if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info(f"{title}: {done:,}" + (f" of {total:,}" if total else "") + f" {unit}")

    with Bar(
        desc=title,
        total=total,
        initial=done,
        unit="B" if unit == "bytes" else f" {unit}",
        unit_scale=unit == "bytes",
        delay=0.5,
        disable=None,
        leave=False,
        dynamic_ncols=True,
    ) as bar:
        yield advance
