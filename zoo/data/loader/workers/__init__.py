"""Who fills a loader's batches: threads for data that is small or in memory, and otherwise processes."""

from collections.abc import Callable
from typing import Protocol

from zoo.data.loader.bad_records import Failure
from zoo.data.loader.batcher import BatchRequest, Rows

BATCHES_AHEAD = 3

# Waits until a batch is full, and returns it with what could not be decoded.
Pending = Callable[[], tuple[Rows, list[Failure]]]


class Workers(Protocol):
    def start(self, request: BatchRequest) -> Pending: ...

    def close(self) -> None: ...
