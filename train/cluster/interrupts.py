"""Lets a run finish its step and save before Ctrl-C, SIGTERM or a hang-up takes effect."""

import signal
import threading
from types import FrameType
from typing import Any

from zoo.cluster.services import STOP_SIGNALS


class DeferredSignals:
    """Holds back the first signal until the block ends. A second one acts at once, unless ``patient``."""

    def __init__(self, patient: bool = False) -> None:
        self._patient = patient
        self.received: int | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "DeferredSignals":
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._restore()
        if self.received and not failure:
            signal.raise_signal(self.received)
            # The first process of a container ignores a signal that it has no handler for.
            raise SystemExit(128 + self.received)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        self.received = number
        if not self._patient:
            self._restore()

    def _restore(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
