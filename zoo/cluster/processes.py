"""Processes that run beside this one, with their output labelled, and that never outlive it."""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any, NoReturn, TextIO

from zoo.cluster.roles import SCHEDULER, SERVER
from zoo.errors import ClusterLostError, ZooError
from zoo.system.child import die_with_parent

# EX_TEMPFAIL. Any other error exits with 1, which tells an orchestrator not to try again.
EXIT_LOST = 75
_START = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); sys.path[:] = sys.argv[4:]; "
    "from zoo.cluster.processes import run_child; run_child()"
)
_SECONDS_TO_DIE = 5
_printing = threading.Lock()
# In a child, the file that takes its result
_result_file: list[int] = []


class Child:
    """Calls a function in a new process. The arguments and the result travel as JSON.

    ``environment`` is added to this process's.
    """

    def __init__(
        self, label: str, function: Callable[..., Any], *arguments: Any, environment: Mapping[str, str]
    ) -> None:
        self.label = label
        # A file without a name leaves nothing behind, and unlike a pipe it never blocks.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        _replace_content(self._file.fileno(), [function.__module__, function.__name__, arguments])
        own = [label, os.getpid(), self._file.fileno(), *sys.path]
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-c", _START, *map(str, own)],
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[self._file.fileno()],
            start_new_session=True,  # Ctrl-C is for the parent, which knows in what order to stop.
        )
        self._relays = [
            threading.Thread(target=_relay, args=(label, source, target), daemon=True)
            for source, target in ((self.process.stdout, sys.stdout), (self.process.stderr, sys.stderr))
        ]
        for relay in self._relays:
            relay.start()

    @property
    def has_failed(self) -> bool:
        return bool(self.process.poll())

    def how_it_ended(self) -> str:
        if reason := self.result().get("error"):
            return reason
        code = self.process.returncode
        how = (
            f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
        )
        hint = " MXNet aborts if the processes disagree on the number of workers or servers."
        has_aborted = code == -signal.SIGABRT and self.label.startswith((SERVER, SCHEDULER))
        return f"{self.label.capitalize()} {how}.{hint * has_aborted}"

    def result(self) -> dict[str, Any]:
        """``value``, or ``error`` for a ZooError. Empty after a crash."""
        with suppress(ValueError):
            if isinstance(result := _content(self._file.fileno()), dict):
                return result
        return {}

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)

    def end(self, seconds: float = 0) -> None:
        """Gives it that long to end by itself."""
        self.wait(seconds)
        self.process.kill()
        self.wait(_SECONDS_TO_DIE)  # A process can be stuck in a driver.
        for relay in self._relays:
            relay.join(1)

    def close(self) -> None:
        self.end()
        self._file.close()


def run_child() -> None:
    die_with_parent()
    parent, file = map(int, sys.argv[2:4])
    if os.getppid() != parent:  # It died before the request took effect.
        exit_now(EXIT_LOST)
    module, name, arguments = _content(file)
    _result_file.append(file)
    try:
        _replace_content(file, {"value": getattr(importlib.import_module(module), name)(*arguments)})
    except ZooError as error:
        tell_parent(str(error))
        exit_now(exit_code_of(error))


def tell_parent(error: str) -> None:
    """Why this process is about to exit, if it is a child."""
    for file in _result_file:
        _replace_content(file, {"error": error})


def exit_code_of(error: BaseException) -> int:
    return EXIT_LOST if isinstance(error, ClusterLostError) else 1


def exit_now(code: int) -> NoReturn:
    """A normal exit would wait for MXNet, which may be waiting for a process that is gone."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(code)


def _content(file: int) -> Any:
    return json.loads(os.pread(file, os.fstat(file).st_size, 0))


def _replace_content(file: int, value: Any) -> None:
    os.ftruncate(file, 0)
    os.pwrite(file, json.dumps(value).encode(), 0)


def _relay(label: str, source: IO[bytes], target: TextIO) -> None:
    with source:
        for line in source:
            # A closed pipe or terminal must not end the run.
            with _printing, suppress(OSError, ValueError, AttributeError):
                target.write(
                    f"[{label}] {line.decode(target.encoding or 'utf-8', 'backslashreplace').rstrip()}\n"
                )
                target.flush()
