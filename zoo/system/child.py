"""Calls a function in a new process, which never outlives this one and leaves no file behind."""

import ctypes
import importlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NoReturn, TextIO

import cloudpickle

from zoo.errors import ClusterLostError, OutOfMemoryError, ZooError
from zoo.system.storage import writing_to

# EX_TEMPFAIL. Any other error exits with 1, which tells an orchestrator not to try again.
EXIT_LOST = 75
# With the parent's path, the child imports the same code, whatever is in the working folder.
_START = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); sys.path[:] = sys.argv[4:]; "
    "from zoo.system.child import run_child; run_child()"
)
_SECONDS_TO_DIE = 5
_PR_SET_PDEATHSIG = 1
_printing = threading.Lock()
# In a child, the file that takes its result
_result_file: list[int] = []


class Child:
    """A process that calls a function. The arguments and the result travel as JSON.

    ``environment`` is added to this process's. The child's output goes to the file ``output``, or else is
    passed on with the label before each line.
    """

    def __init__(
        self,
        label: str,
        function: Callable[..., Any],
        *arguments: Any,
        environment: Mapping[str, str] | None = None,
        output: IO[bytes] | None = None,
    ) -> None:
        self.label = label
        # A file without a name leaves nothing behind, and unlike a pipe it never blocks.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        _replace_content(self._file.fileno(), [function.__module__, function.__name__, arguments])
        own = [label, os.getpid(), self._file.fileno(), *sys.path]
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-c", _START, *map(str, own)],
            env={**os.environ, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=output or subprocess.PIPE,
            stderr=output or subprocess.PIPE,
            pass_fds=[self._file.fileno()],
            start_new_session=True,  # Ctrl-C is for the parent, which knows in what order to stop.
        )
        self._relays = [
            threading.Thread(target=_relay, args=(label, source, target), daemon=True)
            for source, target in ((self.process.stdout, sys.stdout), (self.process.stderr, sys.stderr))
            if source
        ]
        for relay in self._relays:
            relay.start()

    @property
    def has_failed(self) -> bool:
        return bool(self.process.poll())

    def how_it_ended(self) -> str:
        code = self.process.returncode
        how = f"exited with {code}"
        if code < 0:
            how = f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return self.result().get("error") or f"{self.label.capitalize()} {how}."

    def result(self) -> dict[str, Any]:
        """Give its ``value``, or for a ZooError its ``error``. After a crash there is neither."""
        with suppress(ValueError):
            result = _content(self._file.fileno())
            if isinstance(result, dict):
                return result
        return {}

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)

    def end(self, seconds: float = 0) -> None:
        """Give it that long to end by itself, and then kill it."""
        self.wait(seconds)
        self.process.kill()
        self.wait(_SECONDS_TO_DIE)  # A process can be stuck in a driver.
        for relay in self._relays:
            relay.join(1)

    def close(self) -> None:
        self.end()
        self._file.close()


@contextmanager
def handed_over(value: object) -> Iterator[str]:
    """Give a path from which a child can get, with ``taken_over``, a value that JSON cannot hold."""
    with tempfile.TemporaryFile() as file:
        with writing_to(Path(tempfile.gettempdir()), "set TMPDIR to another folder"):
            cloudpickle.dump(value, file)
            file.flush()
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"


def taken_over(path: str) -> Any:
    with Path(path).open("rb") as file:
        return pickle.load(file)  # The parent has just written it.


def run_child() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    parent, file = map(int, sys.argv[2:4])
    if os.getppid() != parent:  # It died before the request took effect.
        exit_now(EXIT_LOST)
    module, name, arguments = _content(file)
    _result_file.append(file)
    try:
        _replace_content(file, {"value": getattr(importlib.import_module(module), name)(*arguments)})
    except ZooError as error:
        _replace_content(file, {"error": str(error), "is_out_of_memory": isinstance(error, OutOfMemoryError)})
        exit_now(exit_code_of(error))


def tell_parent(error: str) -> None:
    """Say why this process is about to exit, if it is a child."""
    for file in _result_file:
        _replace_content(file, {"error": error})


def exit_code_of(error: BaseException) -> int:
    return EXIT_LOST if isinstance(error, ClusterLostError) else 1


def exit_now(code: int) -> NoReturn:
    """Exit at once. A normal exit would wait for MXNet, which may wait for a process that is gone."""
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
