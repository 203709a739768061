"""Keeps a device busy with the next batch while the host waits for this one."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

_T = TypeVar("_T")


def one_ahead(items: Iterable[_T]) -> Iterator[_T]:
    """Give each item only once the next has been made."""
    made: deque[_T] = deque()
    for item in items:
        made.append(item)
        if len(made) > 1:
            yield made.popleft()
    yield from made
