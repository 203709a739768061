"""Fills batches in other processes, so that decoding never waits for the caller's GIL, nor takes it.

They are new interpreters. A fork would copy the locks of MXNet's threads, and multiprocessing would run
the user's script again.
"""

import os
import selectors
import signal
import struct
import subprocess
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple

from zoo.data.decode.pillow_images import silence_pillows_size_warning
from zoo.data.loader.bad_records import Failure
from zoo.data.loader.batcher import Batcher, BatchRequest, Pending, Rows
from zoo.data.loader.shared_memory import SlotLayout, Slots, new_memory, share
from zoo.errors import ZooError
from zoo.system.parallel import keep_freed_image_buffers

BATCHES_AHEAD = 3
# The slot, its number of rows, and which of how many parts of them to fill. All workers read tasks from
# one pipe, which keeps them whole because they have one size.
_TASK = struct.Struct("4I")
# With the parent's path, a worker imports the same code, whatever is in the working folder.
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# A caller that holds on to more batches than this gets copies.
_BATCHES_TO_LEND = 4
# A pipe takes this many in one write, and those of all batches that are under way without blocking.
_MOST_TASKS = 256
# A terminal or scheduler sends them to the whole job, and the trainer still wants to finish its step.
_LEFT_TO_THE_CALLER = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


class _Worker(NamedTuple):
    process: subprocess.Popen[bytes]
    # It carries the answers. That it closes is how each side learns of the other's death.
    line: Connection


class Processes:
    def __init__(self, batcher: Batcher, count: int, layout: SlotLayout) -> None:
        self._batcher, self._owner = batcher, os.getpid()
        self._free_slots = list(range(BATCHES_AHEAD + _BATCHES_TO_LEND))
        self._lent_slots: set[int] = set()
        # For each slot that is being filled, the failures in each finished part
        self._answers: dict[int, dict[int, list[Failure]]] = {}
        self._workers: list[_Worker] = []
        self._resources = ExitStack()
        self._finalizer = weakref.finalize(self, _shut_down, self._workers, self._resources, self._owner)
        try:
            self._spawn(count, layout)
        except OSError as error:
            self.close()
            raise ZooError(
                f"Cannot start {count} processes to decode images: {error}. Lower workers or batch_size."
            ) from error

    @property
    def can_be_reused(self) -> bool:
        """Whether they are alive, idle, and this process's own, which after a fork they are not."""
        return self._finalizer.alive and not self._answers and self._owner == os.getpid()

    def start(self, request: BatchRequest) -> Pending:
        slot, size = self._free_slots.pop(), len(request.indices)
        rows = self._slots.rows(slot, size)
        rows.indices[:], rows.draws[:], rows.places[:] = request
        parts = min(self._batcher.count_tasks(size), 2 * len(self._workers), _MOST_TASKS)
        self._answers[slot] = {}
        os.write(self._tasks, b"".join(_TASK.pack(slot, size, part, parts) for part in range(parts)))
        return partial(self._collect, slot, size, parts)

    def close(self) -> None:
        self._finalizer()

    def _spawn(self, count: int, layout: SlotLayout) -> None:
        memory = self._closed_later(new_memory(len(self._free_slots) * layout.offsets()[-1]))
        self._slots = Slots(memory, layout)
        shared = share(self._batcher)
        self._closed_later(shared.memory)
        # The reading end stays open here too, so that a death shows in one way only: on a worker's line.
        tasks, self._tasks = map(self._closed_later, os.pipe())
        for _ in range(count):
            self._workers.append(_start_worker([memory, tasks, shared.memory, *shared.files]))
        self._lines = self._resources.enter_context(selectors.PollSelector())
        for worker in self._workers:
            self._lines.register(worker.line, selectors.EVENT_READ, worker)
            with self._noticing_death(worker):
                worker.line.send((shared, memory, layout, tasks))

    def _closed_later(self, descriptor: int) -> int:
        self._resources.callback(os.close, descriptor)
        return descriptor

    def _collect(self, slot: int, size: int, parts: int) -> tuple[Rows, list[Failure]]:
        while len(self._answers[slot]) < parts:
            for ready, _ in self._lines.select():
                self._take_answer(ready.data)
        answers = self._answers.pop(slot)
        failures = [failure for part in range(parts) for failure in answers[part]]
        return self._hand_over(slot, size), failures

    def _take_answer(self, worker: _Worker) -> None:
        with self._noticing_death(worker):
            slot, part, outcome = worker.line.recv()
        if isinstance(outcome, Exception):
            raise outcome
        self._answers[slot][part] = outcome

    def _hand_over(self, slot: int, size: int) -> Rows:
        """Lend the slot itself, until the last view of it is gone, or else copy it."""
        rows = self._slots.rows(slot, size)
        if len(self._lent_slots) < _BATCHES_TO_LEND:
            self._lent_slots.add(slot)
            weakref.finalize(rows.images.base, _take_back, slot, self._lent_slots, self._free_slots)
            return rows
        copied = Rows._make(array.copy() for array in rows)
        self._free_slots.append(slot)
        return copied

    @contextmanager
    def _noticing_death(self, worker: _Worker) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            code = worker.process.wait()
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            self.close()
            raise ZooError(
                f"One of the loader's processes has died ({cause}). If the machine ran out of memory, "
                "lower workers or batch_size. A run continues with resume=true."
            ) from None


def serve(line: int) -> None:
    """Run one of the processes: fill parts of batches until the loader closes its pipes, or dies."""
    silence_pillows_size_warning()
    keep_freed_image_buffers()
    with suppress(EOFError, ConnectionError), Connection(line) as loader:
        shared, memory, layout, tasks = loader.recv()
        batcher, slots = shared.load(), Slots(memory, layout)
        while task := os.read(tasks, _TASK.size):
            slot, size, part, parts = _TASK.unpack(task)
            outcome: list[Failure] | Exception
            try:
                outcome = batcher.fill(slots.rows(slot, size), (part, parts))
            except Exception as error:
                outcome = error
            loader.send((slot, part, outcome))


def _start_worker(descriptors: list[int]) -> _Worker:
    ours, theirs = Pipe()
    command = [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)]
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, _LEFT_TO_THE_CALLER)  # The child inherits it.
    try:
        inherited = [theirs.fileno(), *descriptors]
        return _Worker(subprocess.Popen(command, pass_fds=inherited, env=os.environ | _ONE_THREAD), ours)
    finally:
        theirs.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)


def _take_back(slot: int, lent: set[int], free: list[int]) -> None:
    free.append(slot)
    lent.remove(slot)


def _shut_down(workers: list[_Worker], resources: ExitStack, owner: int) -> None:
    if owner == os.getpid():
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.wait()
    for worker in workers:
        worker.line.close()
    resources.close()
