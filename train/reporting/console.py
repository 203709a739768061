"""Log lines for the terminal and the log file, and a progress bar where someone is watching."""

import logging
import os
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from zoo.system.atomic import atomic_file
from zoo.system.progress import Bar

# Marks a line that the progress bar replaces on a terminal.
PROGRESS = {"is_progress": True}
_LOGGERS = [logging.getLogger("zoo"), logging.getLogger("train")]
_attaching = threading.Lock()
_users: Counter[logging.Handler] = Counter()
# Each logger's level, and whether it propagates
_before: list[tuple[int, bool]] = []


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not sys.stdout:  # The command was started with it closed.
            return
        if hasattr(record, "is_progress") and sys.stdout.isatty() and sys.stderr.isatty():
            return
        if record.levelno >= logging.ERROR:
            print(f"Error: {record.getMessage()}", file=sys.stderr)
            return
        line = ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
        encoding = sys.stdout.encoding or "utf-8"
        try:
            Bar.write(line.encode(encoding, "backslashreplace").decode(encoding), file=sys.stdout)
            sys.stdout.flush()
        except OSError:  # A closed pipe or terminal must not end the run; the log file goes on.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


_console = _Console()


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Give a handler what this thread logs, and nothing of the runs in other threads."""
    thread = threading.get_ident()

    def is_own(record: logging.LogRecord) -> bool:
        return record.thread == thread or record.levelno >= logging.ERROR  # The watchdog has a thread.

    handler.addFilter(is_own)
    try:
        with _attached(handler):
            yield
    finally:
        handler.removeFilter(is_own)


def logging_to_console() -> AbstractContextManager[None]:
    return _attached(_console)


@contextmanager
def _attached(handler: logging.Handler) -> Iterator[None]:
    """Add a handler to the project's loggers, which are as before once the last user has left."""
    with _attaching:
        if not _users.total():
            _before[:] = [(logger.level, logger.propagate) for logger in _LOGGERS]
        _users[handler] += 1
        for logger in _LOGGERS:
            logger.addHandler(handler)
            logger.setLevel(logging.INFO)
            logger.propagate = False  # A script's root handler would print each line again.
    try:
        yield
    finally:
        with _attaching:
            _users.subtract([handler])
            if not _users[handler]:
                _detach(handler)


def _detach(handler: logging.Handler) -> None:
    del _users[handler]
    for logger, (level, propagate) in zip(_LOGGERS, _before, strict=True):
        # A new list, since another thread may be going through the old one.
        logger.handlers = [one for one in logger.handlers if one is not handler]
        if not _users:
            logger.setLevel(level)
            logger.propagate = propagate


@contextmanager
def warnings_only() -> Iterator[None]:
    """Print only warnings, in a worker that would only repeat the chief."""
    _console.setLevel(logging.WARNING)
    try:
        yield
    finally:
        _console.setLevel(logging.NOTSET)


class _LogFile(logging.FileHandler):
    """A line that reports on a step starts with its number."""

    def format(self, record: logging.LogRecord) -> str:
        step = f"step {record.step}  " if hasattr(record, "step") else ""
        return f"{time.strftime('%Y-%m-%d %H:%M:%S')} {step}{record.getMessage()}"

    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore a failure to write.

        A full disk is reported by the next checkpoint, not by a traceback for each line.
        """


def _drop_reports_after(step: int, path: Path) -> None:
    lines = path.read_bytes().splitlines()
    with atomic_file(path) as file:
        for line in lines:
            if not (found := re.match(rb"\S+ \S+ step (\d+)  ", line)) or int(found[1]) <= step:
                file.write(line + b"\n")


class EarlyLines(logging.Handler):
    """Holds what is logged before the run has a folder."""

    def __init__(self) -> None:
        super().__init__()
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)


@contextmanager
def logging_to_file(path: Path, resumed_step: int, early: EarlyLines) -> Iterator[None]:
    if path.exists():
        _drop_reports_after(resumed_step, path)
    handler = _LogFile(path, encoding="utf-8", errors="backslashreplace")
    for record in early.records:
        handler.handle(record)
    try:
        with logging_to(handler):
            yield
    except Exception as error:
        handler.handle(logging.makeLogRecord({"msg": f"Stopped: {error}"}))
        raise
    finally:
        with suppress(OSError):
            handler.close()


def progress_bar(title: str, total: int, done: int = 0, shown: bool = True) -> Any:
    """Make a bar, which draws nothing unless it is on a terminal."""
    layout = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
    return Bar(
        desc=title,
        total=total,
        initial=done,
        bar_format=layout,
        disable=None if shown else True,
        leave=False,
        dynamic_ncols=True,
    )
