"""CPU contexts that compute with a chosen number of threads.

MXNet reads its thread count once, as it loads, which is before the model is known. But each
``cpu(i)`` has an engine thread of its own, and OpenMP keeps the count per thread, so a task pushed to
that thread sets it. A context keeps its count for good, because the oneDNN kernels that it caches
are sized for it. ``cpu(0)`` is left alone.
"""

import ctypes
import threading
from collections.abc import Callable
from functools import partial

from zoo.runtime import Context, mx

_EngineTask = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
_OMP_PAUSE_SOFT = 1
_contexts: dict[tuple[int, int], Context] = {}
_lock = threading.Lock()


def cpu_contexts(count: int, threads: int) -> list[Context]:
    """Make ``count`` contexts that run side by side, each on ``threads`` threads."""
    with _lock:
        for replica in range(count):
            if (threads, replica) not in _contexts:
                context = mx.cpu(len(_contexts) + 1)
                _on_thread_of(context, partial(mx.base._LIB.MXSetNumOMPThreads, threads))
                _contexts[threads, replica] = context
        return [_contexts[threads, replica] for replica in range(count)]


def dismiss_idle_threads() -> None:
    """End the OpenMP threads that this thread and MXNet's contexts keep. They come back when needed.

    While a process has more of them than cores, all sleep between operators instead of spinning. Waking
    them costs a tenth to a third of a step.
    """
    pause = getattr(ctypes.CDLL("libgomp.so.1"), "omp_pause_resource_all", None)  # Since GCC 9
    if pause:
        pause(_OMP_PAUSE_SOFT)
        for context in (mx.cpu(), *_contexts.values()):
            _on_thread_of(context, partial(pause, _OMP_PAUSE_SOFT))


def _on_thread_of(context: Context, work: Callable[[], object]) -> None:
    library = mx.base._LIB
    task = _EngineTask(lambda _run_context, _argument: work() and None)
    c_context = (ctypes.c_int * 2)(context.device_typeid, context.device_id)
    done = mx.nd.zeros(1, context)
    written = mx.base.c_handle_array([done])
    mx.base.check_call(
        library.MXEnginePushSyncND(task, None, None, c_context, None, 0, written, 1, None, 0, b"threads")
    )
    done.wait_to_read()
