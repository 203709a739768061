"""Ends a process that would wait for ever. No wait in MXNet's kvstore has a limit, or can be interrupted."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from zoo.cluster.kvstore import SILENT_SECONDS, Silent
from zoo.cluster.network import listens
from zoo.cluster.roles import SCHEDULER, WORKER, Role
from zoo.system.child import EXIT_LOST, Child, exit_now, tell_parent
from zoo.system.text import counted

log = logging.getLogger(__name__)

_TICK_SECONDS, _LONGEST_TICK_SECONDS = 0.5, 2
_SECONDS_TO_REPORT = 10
# Without servers, the main thread may notice by itself, and can then raise an error.
_SECONDS_AFTER_CHILD = 4
_STUCK = "A process is missing, stuck or slow. If it is only slow, raise"
_ADVICE = {WORKER: "Once started again, a run continues with resume=true."}


@dataclass(frozen=True)
class Timeouts:
    """The time limits of a cluster, in seconds."""

    # For all processes to arrive, and for each stage of setting up
    start: float = 900
    # For one step, or one save
    step: float = 300
    # For a sign of life, which a busy process gives too
    heartbeat: float = 20
    # What the user sets for the first two
    options: tuple[str, str] = ("dist.start_timeout", "dist.timeout")


class Watchdog:
    """Ends the scheduler when any node falls silent, and every node when the scheduler does."""

    def __init__(
        self, role: Role, scheduler: str, timeouts: Timeouts, children: Sequence[Child] = ()
    ) -> None:
        self._role, self._scheduler, self.timeouts, self._children = role, scheduler, timeouts, children
        self.silent: Callable[[], Silent] = lambda: None
        self._joining_since, self._has_joined = time.monotonic(), False
        # Between jobs nothing waits for the cluster, so a script may finish its own work first.
        self.is_idle = False
        self._missed, self._ticked_at = 0.0, time.monotonic()
        self._deadline, self._complaint, self._code = math.inf, "", EXIT_LOST
        self._lock, self._stopped, self._is_finished = threading.Lock(), False, False
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def expect(self, seconds: float, complaint: str, code: int = EXIT_LOST) -> None:
        """Unless this is called again within ``seconds``, the process ends with ``complaint``."""
        self._complaint, self._code, self._deadline = complaint, code, time.monotonic() + seconds

    def allow_for_setting_up(self) -> None:
        seconds, option = self.timeouts.start, self.timeouts.options[0]
        self.expect(seconds, f"Setting up has taken {seconds:g} s. {_STUCK} {option}.")

    def allow_for_step(self) -> None:
        seconds, option = self.timeouts.step, self.timeouts.options[1]
        self.expect(seconds, f"No step has finished for {seconds:g} s. {_STUCK} {option}.")

    def stop_asking(self) -> None:
        """Stop asking the store, before it is freed. Only the deadline is watched from then on."""
        with self._lock:
            self._stopped = True

    def finish(self) -> None:
        """Stop watching, after the cluster has closed in order."""
        self.stop_asking()
        self.expect(math.inf, "")
        self._is_finished = True
        self.end_children(self.timeouts.heartbeat)

    def end_children(self, seconds: float = 0) -> None:
        for child in self._children:
            child.end(seconds)

    def _watch(self) -> None:
        while not (problem := self._problem()):
            if self._is_finished:
                return
            time.sleep(_TICK_SECONDS)
        while self.is_idle:
            time.sleep(_TICK_SECONDS)
        # The log may be on the very disk that has stalled.
        threading.Timer(_SECONDS_TO_REPORT, os._exit, [self._code]).start()
        tell_parent(problem)
        if self._code == EXIT_LOST:
            problem += f" {_ADVICE.get(self._role.kind, 'The workers may have said why.')}"
        log.error(problem)
        self.end_children()
        exit_now(self._code)

    def _problem(self) -> str | None:
        if time.monotonic() > self._deadline:
            return self._complaint
        with self._lock:
            if self._stopped:
                return None
            silent = self.silent()
        failed = [child for child in self._children if child.has_failed]
        if failed:
            if not self._role.servers:
                time.sleep(_SECONDS_AFTER_CHILD)
            return None if self._stopped else failed[0].how_it_ended()
        self._has_joined |= silent is not None
        if self._has_joined:
            return self._loss(silent or {})
        return self._failure_to_join()

    def _failure_to_join(self) -> str | None:
        role, seconds = self._role, self.timeouts.start
        if time.monotonic() - self._joining_since > seconds:
            return (
                f"The cluster at {role.address} is not complete after {seconds:g} s. It needs {role.workers} "
                f"workers and {role.servers} servers, which must reach one another on all TCP ports. Start "
                f"those that are missing, or raise {self.timeouts.options[0]}."
            )
        if role.kind == SCHEDULER:
            return None
        # A restarted node may have reported to the scheduler of the job that has just failed.
        return self._loss({} if listens(self._scheduler, role.port) else {SCHEDULER: 1})

    def _loss(self, silent: dict[str, int]) -> str | None:
        previous, self._ticked_at = self._ticked_at, time.monotonic()
        if not silent:
            self._missed = 0
            return None
        # Time for which this process was itself frozen is not the others' fault.
        self._missed += min(self._ticked_at - previous, _LONGEST_TICK_SECONDS)
        if self._missed + SILENT_SECONDS > self.timeouts.heartbeat:
            who = " and ".join(
                "the scheduler" if kind == SCHEDULER else counted(number, kind)
                for kind, number in silent.items()
            )
            return f"No heartbeat has come from {who} for {self.timeouts.heartbeat:g} s."
        if SCHEDULER in silent and listens(self._scheduler, self._role.port) is False:
            return "The scheduler has gone, as it does when the job ends or any of its processes dies."
        return None
