"""A worker's membership of a cluster. MXNet can join once, so it lasts until the process exits."""

import atexit
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from zoo.cluster.kvstore import Link
from zoo.cluster.roles import WORKER, Role
from zoo.cluster.services import prepare, serve
from zoo.cluster.team import LinkedTeam, TeammateError
from zoo.cluster.watchdog import Timeouts
from zoo.errors import ZooError
from zoo.execution import upload
from zoo.runtime import mx
from zoo.system.child import exit_code_of, exit_now
from zoo.system.text import counted

log = logging.getLogger(__name__)

# MXNet spreads a tensor over all servers from a million numbers on.
_PROOF_NUMBERS = 1 << 20
_SECONDS_FOR_LAST_WORDS = 10


class Worker(LinkedTeam):
    def __init__(self, role: Role, timeouts: Timeouts) -> None:
        self.role = role
        self._failure: BaseException | None = None
        self._has_left = False
        log.info(f"This is {role.label}, joining the cluster at {role.address}.")
        self._watchdog = prepare(role, timeouts)
        self.link = Link()
        self._watchdog.silent = self.link.silent
        atexit.register(self.leave)  # It runs before MXNet's own, which waits for all that is queued.
        super().__init__(self.link.rank, role.workers, self.link.merge)
        self.bytes_per_second = 0.0

    def describe(self) -> str:
        return f"{super().describe()}, {counted(self.role.servers, 'server')}"

    def note_progress(self) -> None:
        self._watchdog.allow_for_step()

    def leave(self) -> None:
        if self._failure:
            self._watchdog.end_children()
            exit_now(exit_code_of(self._failure))
        if self._has_left:
            return
        self._has_left, self._watchdog.is_idle = True, False
        with interruptible():
            if any(self.gather(False)):  # They raise the error.
                exit_now(1)
        self._watchdog.stop_asking()
        self._watchdog.expect(
            self._watchdog.timeouts.heartbeat, "The job is done, but its cluster did not close."
        )
        self.link.close()
        self._watchdog.finish()

    def _prove(self) -> float:
        """Sum a known vector through every server, and give the bytes a second that went each way."""
        known = np.arange(_PROOF_NUMBERS, dtype=np.float32) % 251
        keys = self.link.register([upload(known, mx.cpu())])
        for _ in range(2):  # The first also waits for the slowest worker, and for memory.
            tensor, start = upload(known * (self.rank + 1), mx.cpu()), time.perf_counter()
            self.link.sum_into(keys, [tensor], [tensor])
            total, seconds = tensor.asnumpy(), time.perf_counter() - start
        if not np.array_equal(total, known * (self.size * (self.size + 1) // 2)):
            raise ZooError(
                f"The servers' sum of a known vector over {self.size} workers is wrong. Check that no "
                "other job uses this scheduler."
            )
        return known.nbytes / seconds

    @contextmanager
    def at_work(self, timeouts: Timeouts) -> Iterator[None]:
        """Apply the time limits, and make an error here an error on every worker."""
        if self._failure or self._has_left:
            raise ZooError(
                "An earlier job of this process has failed, and the cluster with it. Start this one alone."
            )
        self._watchdog.timeouts = timeouts
        self._watchdog.allow_for_setting_up()
        self._watchdog.is_idle = False
        try:
            if not self.hosts:
                self.link.check_counts(self.role)
                self.meet(self.role.index)
            working = self.gather(True)
            if not all(working):
                raise TeammateError(
                    f"Worker {working.index(False)} has ended instead of starting this job. See its output."
                )
            self.bytes_per_second = self._prove()
            yield
        except BaseException as error:
            if not self._has_left:
                self._fail(error)
            raise
        finally:
            self._watchdog.expect(math.inf, "")
            self._watchdog.is_idle = True

    def _fail(self, error: BaseException) -> None:
        self._failure = error
        self._watchdog.stop_asking()  # The others may go first, and that is not the news.
        if not isinstance(error, TeammateError):
            message = str(error) if isinstance(error, ZooError) else repr(error)
            telling = threading.Thread(target=self.report_failure, args=[message], daemon=True)
            telling.start()
            telling.join(_SECONDS_FOR_LAST_WORDS)


_joined: list[Worker] = []


@contextmanager
def in_cluster(role: Role, timeouts: Timeouts) -> Iterator[Worker]:
    """Join a cluster. A worker runs the block. A server or scheduler serves instead, and then exits."""
    if role.kind != WORKER:
        serve(role, timeouts)
    with interruptible():
        if not _joined:
            _joined.append(Worker(role, timeouts))
        with _joined[0].at_work(timeouts):
            yield _joined[0]


@contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C end the process at once. Python's own handler cannot run while MXNet waits."""
    is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    applies = is_usual and threading.current_thread() is threading.main_thread()
    if applies:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        if applies:
            signal.signal(signal.SIGINT, signal.default_int_handler)
