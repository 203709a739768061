"""Progress of a long job: a bar on a terminal, and elsewhere a log line now and then."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tqdm import tqdm

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 20
_Item = TypeVar("_Item")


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


def with_progress(items: Iterable[_Item], title: str, unit: str) -> Iterator[_Item]:
    """Pass on a stream of unknown length, and count it."""
    with progress(title, None, unit) as advance:
        for item in items:
            yield item
            advance(1)


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back log lines and warnings, during work that will be done again or thrown away."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
