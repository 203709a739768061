"""Warnings that a loop would otherwise repeat."""

import logging
from weakref import WeakValueDictionary

_warned: WeakValueDictionary[tuple[int, str], object] = WeakValueDictionary()


def warn_once(log: logging.Logger, subject: object, message: str) -> None:
    """Warn, unless that has been said of this very object before."""
    if (id(subject), message) not in _warned:
        _warned[id(subject), message] = subject
        log.warning(message)
