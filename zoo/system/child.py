"""Calls a function in a new process, where running out of memory, a crash or a hang harms nothing else."""

import ctypes
import importlib
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from zoo.errors import OutOfMemoryError, ZooError
from zoo.system.memory import EXHAUSTED, resident_memory
from zoo.system.storage import writing_to

# With the parent's path, the child imports the same code, whatever is in the working folder.
_START = "import sys; sys.path[:] = sys.argv[3:]; from zoo.system.child import serve; serve(*sys.argv[1:3])"
_POLL_SECONDS = 0.01
_PR_SET_PDEATHSIG = 1


def call_in_child(
    function: Callable[..., Any], *arguments: Any, memory: float = math.inf, seconds: float = math.inf
) -> Any:
    """The arguments and the result travel as JSON. ``memory`` limits the child's resident bytes."""
    call = json.dumps([function.__module__, function.__name__, arguments])
    with handed_over(call) as call_file, _nameless_file() as result, _nameless_file() as output:
        command = [sys.executable, "-c", _START, call_file, _path_of(result), *map(str, sys.path)]
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            _watch(child, memory, seconds)
        finally:
            child.kill()
            with suppress(subprocess.TimeoutExpired):  # A process can be stuck in a driver.
                child.wait(5)
        output.seek(0)
        return _result(result.read(), output.read().decode(errors="replace").strip(), child.returncode)


@contextmanager
def handed_over(value: object) -> Iterator[str]:
    """Give a path from which a child can get the value with ``taken_over``."""
    with _nameless_file() as file:
        pickle.dump(value, file)
        file.flush()
        yield _path_of(file)


def taken_over(path: str) -> Any:
    with Path(path).open("rb") as file:
        return pickle.load(file)  # The parent has just written it.


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def serve(call_file: str, result_file: str) -> None:
    die_with_parent()  # Only the parent watches the limits.
    with suppress(OSError):  # If the machine runs out first, the kernel should choose this process.
        Path("/proc/self/oom_score_adj").write_text("1000")
    module, name, arguments = json.loads(taken_over(call_file))
    try:
        result = {"value": getattr(importlib.import_module(module), name)(*arguments)}
    except (ZooError, MemoryError) as error:
        result = {"error": str(error), "exhausted": isinstance(error, OutOfMemoryError | MemoryError)}
    Path(result_file).write_text(json.dumps(result))


@contextmanager
def _nameless_file() -> Iterator[IO[bytes]]:
    """Open a file that no kill can leave behind."""
    with writing_to(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
        yield file


def _path_of(file: IO[bytes]) -> str:
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


def _watch(child: subprocess.Popen[bytes], memory: float, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while child.poll() is None:
        if resident_memory(child.pid) > memory:
            raise OutOfMemoryError("The trial needs more memory than it may take. Use a smaller batch.")
        if time.monotonic() > deadline:
            raise ZooError(f"It gave no answer within {seconds:g} s.")
        time.sleep(_POLL_SECONDS)


def _result(written: bytes, output: str, code: int) -> Any:
    with suppress(ValueError):
        result = json.loads(written)
        if "error" in result:
            raise (OutOfMemoryError if result["exhausted"] else ZooError)(result["error"])
        return result["value"]
    if code == -signal.SIGKILL or EXHAUSTED.search(output):
        raise OutOfMemoryError("The trial ran out of memory. Use a smaller batch.")
    cause = signal.strsignal(-code) if code < 0 else output.rpartition("\n")[2] or f"exit status {code}"
    raise ZooError(f"The trial process crashed: {cause}.")
