"""The life of a server or of the scheduler."""

import logging
import os
import signal
from dataclasses import asdict, replace
from types import FrameType
from typing import Any, NoReturn

from zoo.cluster import kvstore, network
from zoo.cluster.roles import SCHEDULER, Role
from zoo.cluster.watchdog import Timeouts, Watchdog
from zoo.system.child import Child, exit_now

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_SECONDS = 0.2


def serve(role: Role, timeouts: Timeouts) -> NoReturn:
    """Run as a server or scheduler, and exit with 0 once the workers have finished."""
    log.info(f"This is {role.label} of the cluster at {role.address}. The chief worker reports on the job.")
    watchdog = prepare(role, timeouts)
    service = kvstore.Service(role.kind)
    _outlast_first_signal(service, watchdog, timeouts)
    _wait(service, watchdog)
    log.info("The workers have finished.")
    exit_now(0)


def prepare(role: Role, timeouts: Timeouts) -> Watchdog:
    """Start this process's services and find the scheduler, as every process does before it connects."""
    if SCHEDULER in (role.kind, *role.beside):
        scheduler = network.wait_for(role.host, None, timeouts.start)
        on_all_addresses = os.environ.get("DMLC_USE_KUBERNETES", "0") not in ("", "0")
        # On a port that is taken, MXNet would abort with "bind failed".
        network.bound_socket("" if on_all_addresses else scheduler, role.port).close()
    children = [start_service(role, kind, timeouts, {}) for kind in role.beside]
    if role.kind != SCHEDULER:
        scheduler = network.wait_for(role.host, role.port, timeouts.start)
    kvstore.configure(role, scheduler)
    return Watchdog(role, scheduler, timeouts, children)


class _Service(Child):
    def how_it_ended(self) -> str:
        how = super().how_it_ended()
        if self.process.returncode == -signal.SIGABRT:
            how += " MXNet aborts if the processes disagree on the number of workers or servers."
        return how


def start_service(parent: Role, kind: str, timeouts: Timeouts, environment: dict[str, str]) -> Child:
    role = replace(parent, kind=kind, beside=(), own_port=None)
    # More threads would spin on the cores of the worker beside it.
    environment = environment | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return _Service(role.label, serve_as_child, asdict(role), asdict(timeouts), environment=environment)


def serve_as_child(role: dict[str, Any], timeouts: dict[str, Any]) -> NoReturn:
    """Serve until the parent ends this process. It ignores signals, since the last save still needs it."""
    logging.disable()  # The parent reports why it ends.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    watchdog = prepare(Role(**role), Timeouts(**timeouts))
    _wait(kvstore.Service(role["kind"]), watchdog)
    exit_now(0)


def _wait(service: kvstore.Service, watchdog: Watchdog) -> None:
    watchdog.silent = service.silent
    while not service.has_ended(_POLL_SECONDS):
        pass
    watchdog.finish()


def _outlast_first_signal(service: kvstore.Service, watchdog: Watchdog, timeouts: Timeouts) -> None:
    """Ignore the first signal to stop.

    When a whole job is told to stop, its workers need the servers for their last step and save.
    """

    def note(number: int, _frame: FrameType | None) -> None:
        if service.silent() is None:
            exit_now(128 + number)
        log.info("Waiting for the workers to stop. A second signal ends this process at once.")
        watchdog.expect(
            timeouts.step, f"The workers have not stopped within {timeouts.step:g} s of a signal."
        )
        for one in handled:
            signal.signal(one, lambda again, _frame: exit_now(128 + again))

    handled = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    for number in handled:
        signal.signal(number, note)
