"""``dist=local``: starts a cluster on loopback, and starts it again when a process dies."""

import logging
import os
import shlex
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from typing import Any

from train.cluster.interrupts import DeferredSignals
from train.config import Config
from train.engines.choice import choose_engine
from train.run.folder import claim_run_folder, drop_if_unused
from zoo import ZooError
from zoo.cluster.network import reserved_port
from zoo.cluster.roles import LOOPBACK, SCHEDULER, SERVER, WORKER, Role
from zoo.cluster.services import STOP_SIGNALS, start_service
from zoo.errors import ClusterLostError
from zoo.system.child import Child
from zoo.system.cores import usable_cores
from zoo.system.text import counted

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
# For the chief to write the end of its log
_SECONDS_TO_FINISH = 10


def launch(config: Config, work: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    """Run a job on local workers.

    Each worker calls ``work(config, role, *arguments)``. Returns the chief's result.
    """
    with claim_run_folder(config, str(config.model["name"])) as folder:
        is_new = not config.run_dir
    try:
        with DeferredSignals() as signals:
            return _with_restarts(replace(config, run_dir=str(folder)), signals, work, arguments)
    finally:
        if is_new:
            drop_if_unused(folder)


def _with_restarts(
    config: Config, signals: DeferredSignals, work: Callable[..., Any], arguments: tuple[Any, ...]
) -> dict[str, Any]:
    dist = config.dist
    # A slot keeps its GPUs, so that a card which killed its worker goes with it.
    slots, restarts = list(range(dist.workers or 1)), 0
    while True:
        with ExitStack() as stack:
            job = _Job(stack, config, slots, work, arguments)
            if not (failed := job.wait(signals)):
                return job.workers[0].result().get("value", {})
            code = failed.process.returncode
            if code == 1:  # It would only happen again.
                raise job.error(failed)
            # The others end by the same signal, so there is no telling which it was.
            cause = "A worker was told to stop." if -code in STOP_SIGNALS else failed.how_it_ended()
        if signals.received:
            if -code not in STOP_SIGNALS:
                log.warning(f"{cause} The steps since the last checkpoint may not have been saved.")
            return {}
        if restarts == dist.max_restarts:
            raise ClusterLostError(
                f"{cause} The job stays stopped, after dist.max_restarts={restarts}. To continue, "
                f"repeat the command with run_dir={shlex.quote(config.run_dir or '')} resume=true"
            )
        was_killed = failed in job.workers and code < 0 and -code not in STOP_SIGNALS
        if was_killed and len(slots) > (dist.min_workers or len(slots)):
            del slots[job.workers.index(failed)]
        workers = counted(len(slots), "worker")
        log.warning(
            f"{cause} Restart {restarts + 1} of {dist.max_restarts}: {workers}, from the last checkpoint."
        )
        config, restarts = replace(config, resume=True), restarts + 1


class _Job:
    def __init__(
        self,
        stack: ExitStack,
        config: Config,
        slots: list[int],
        work: Callable[..., Any],
        arguments: tuple[Any, ...],
    ) -> None:
        """Start the processes, which ``stack`` ends."""
        port = stack.enter_context(reserved_port())
        servers = 0 if choose_engine(config).name == "torch" else config.dist.servers or 1
        first = Role(WORKER, 0, len(slots), servers, LOOPBACK, port)
        loopback = {"DMLC_NODE_HOST": LOOPBACK, "DMLC_USE_KUBERNETES": "0"}
        self._services = [
            stack.enter_context(
                closing(start_service(replace(first, index=index), kind, config.dist.timeouts, loopback))
            )
            for kind, index in [(SCHEDULER, 0), *((SERVER, index) for index in range(servers))]
            if servers
        ]
        self.workers: list[Child] = []
        for index, slot in enumerate(slots):
            role, environment = replace(first, index=index), loopback | _resources(config, slot, len(slots))
            child = Child(role.label, work, asdict(config), asdict(role), *arguments, environment=environment)
            self.workers.append(stack.enter_context(closing(child)))
        processes = (f"{one.label} ({one.process.pid})" for one in self._services + self.workers)
        log.info(f"Started on {first.address}: {', '.join(processes)}.")

    def wait(self, signals: DeferredSignals) -> Child | None:
        """Wait until the workers have finished, or any process has failed. Returns that one."""
        is_told = False
        while True:
            is_over = all(worker.process.poll() is not None for worker in self.workers)
            failed = [child for child in self.workers + self._services if child.has_failed]
            if failed or is_over:
                break
            if signals.received and not is_told:
                is_told = True
                for worker in self.workers:
                    worker.process.send_signal(signals.received)
            time.sleep(_POLL_SECONDS)
        if is_told:
            self.workers[0].end(_SECONDS_TO_FINISH)
        # One that was killed is the cause, and one that gave up the effect.
        return min(failed, key=lambda child: child.process.returncode, default=None)

    def error(self, failed: Child) -> ZooError:
        if failed in self.workers:
            self.workers[0].end(_SECONDS_TO_FINISH)
        return ZooError(self.workers[0].result().get("error") or failed.how_it_ended())


def _resources(config: Config, slot: int, workers: int) -> dict[str, str]:
    """Give the variables that set a worker's cores and cards."""
    environment = {"OMP_NUM_THREADS": str(max(1, usable_cores() // workers))}
    if count := len(config.gpu_ids):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        cards = visible.split(",") if visible else [str(one) for one in range((slot + 1) * count)]
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(cards[slot * count : (slot + 1) * count])
    return environment
