"""Tries a function in a child process, where running out of memory, a crash or a hang harms nothing else."""

import math
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from zoo.errors import OutOfMemoryError, ZooError
from zoo.system.child import Child
from zoo.system.memory import EXHAUSTED, resident_memory

_POLL_SECONDS = 0.01


def call_in_child(
    function: Callable[..., Any], *arguments: Any, memory: float = math.inf, seconds: float = math.inf
) -> Any:
    """Call a function in a child process, and give its result. ``memory`` limits its resident bytes."""
    with (
        tempfile.TemporaryFile() as output,
        closing(Child("trial", function, *arguments, output=output)) as child,
    ):
        with suppress(OSError):  # If the machine runs out first, the kernel should choose the child.
            Path(f"/proc/{child.process.pid}/oom_score_adj").write_text("1000")
        _watch(child, memory, seconds)
        result = child.result()
        if "value" in result:
            return result["value"]
        if "error" in result:
            raise (OutOfMemoryError if result["is_out_of_memory"] else ZooError)(result["error"])
        output.seek(0)
        raise _crash(child.process.returncode, output.read().decode(errors="replace").strip())


def _watch(child: Child, memory: float, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while child.process.poll() is None:
        if resident_memory(child.process.pid) > memory:
            raise OutOfMemoryError("The trial needs more memory than it may take. Use a smaller batch.")
        if time.monotonic() > deadline:
            raise ZooError(f"It gave no answer within {seconds:g} s.")
        time.sleep(_POLL_SECONDS)


def _crash(code: int, output: str) -> ZooError:
    if code == -signal.SIGKILL or EXHAUSTED.search(output) or "MemoryError" in output:
        return OutOfMemoryError("The trial ran out of memory. Use a smaller batch.")
    if code < 0:
        return ZooError(f"The trial process crashed: {signal.strsignal(-code)}.")
    last_line = output.rpartition("\n")[2] or f"exit status {code}"
    return ZooError(f"The trial process crashed: {last_line}.")
