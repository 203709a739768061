"""Tells the other workers of a PyTorch job about an error, so that they end with it and are not restarted.

To them, a worker that has failed looks like one that has died. The message goes through the job's store,
since gloo and NCCL take only the exchange that the others are in, and none before all have joined.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from zoo import ZooError
from zoo.cluster.roles import Role
from zoo.cluster.team import TeammateError
from zoo.cluster.watchdog import Timeouts

_FAILURE, _ARRIVED, _SETTLED, _HEARD = "failure", "arrived", "settled", "heard"
_POLL_SECONDS = 0.5
_SECONDS_FOR_LAST_LOOK = 3


def post_failure(store: Any, role: Role, error: BaseException) -> None:
    """Of several errors, the first stays."""
    message = str(error) if isinstance(error, ZooError) else repr(error)
    text = f"Worker {role.index} has failed: {message}".encode(errors="backslashreplace").decode()
    store.compare_set(_FAILURE, "", text)
    store.set(_SETTLED, "")


def wait_for_workers(store: Any, role: Role) -> None:
    """Wait until all workers are ready to join, or raise the error of one that cannot."""
    if store.add(_ARRIVED, 1) == role.workers:
        store.set(_SETTLED, "")
    store.wait([_SETTLED])
    if store.check([_FAILURE]):
        raise TeammateError(store.get(_FAILURE).decode())


class FailureListener:
    """Watches the store for one worker. ``store`` is a connection of its own, since a wait blocks one."""

    def __init__(
        self,
        store: Any,
        is_reachable: Callable[[], bool | None],
        role: Role,
        timeouts: Timeouts,
        on_failure: Callable[[str], None],
    ) -> None:
        self._store, self._is_reachable, self._role, self._timeouts = store, is_reachable, role, timeouts
        self._on_failure, self._is_closing = on_failure, threading.Event()
        self._failure: str | None = None
        self._thread = threading.Thread(target=self._listen, name="failures", daemon=True)
        self._thread.start()

    def close(self) -> TeammateError | None:
        """Look once more, and give any error. The chief, whose store it is, stays until all have heard."""
        self._is_closing.set()
        self._thread.join(_SECONDS_FOR_LAST_LOOK)
        if not self._failure:
            return None
        if not self._role.index:
            self._thread.join()
        return TeammateError(self._failure)

    def _listen(self) -> None:
        with suppress(RuntimeError):  # The chief has gone.
            if not self._wait_for_failure():
                return
            self._failure = self._store.get(_FAILURE).decode()
            self._store.add(_HEARD, 1)
            if not self._role.index:
                self._wait_until_all_have_heard()
        if self._failure:
            self._on_failure(self._failure)

    def _wait_for_failure(self) -> bool:
        is_last_look = False
        while not is_last_look:
            is_last_look = self._is_closing.wait(_POLL_SECONDS)
            # PyTorch prints a C++ trace when it is asked for a store that has gone.
            if self._is_reachable() and self._store.check([_FAILURE]):
                return True
        return False

    def _wait_until_all_have_heard(self) -> None:
        have_all_arrived = self._store.add(_ARRIVED, 0) == self._role.workers
        deadline = time.monotonic() + (self._timeouts.heartbeat if have_all_arrived else self._timeouts.start)
        while self._store.add(_HEARD, 0) < self._role.workers and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 5)
