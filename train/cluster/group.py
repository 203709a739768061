"""The processes of a job, joined by torch.distributed: gloo for their messages, and NCCL between GPUs."""

import logging
import os
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from train.cluster.failures import FailureListener, post_failure, wait_for_workers
from zoo import ZooError
from zoo.cluster import network
from zoo.cluster.roles import Role
from zoo.cluster.team import LinkedTeam, TeammateError
from zoo.cluster.watchdog import Timeouts, Watchdog
from zoo.cluster.worker import interruptible
from zoo.errors import ClusterLostError
from zoo.runtime.pytorch import explained
from zoo.system.child import Child, exit_code_of

log = logging.getLogger(__name__)

_SECONDS_OF_SILENCE = 10
_JOINING_FAILED = "Joining the other processes failed"


@dataclass(frozen=True)
class ProcessPlace:
    """A process's place in the job: it drives one device of one worker."""

    role: Role
    device: int
    devices: int
    # Tells apart the jobs that one set of workers runs in turn
    job: int

    @property
    def rank(self) -> int:
        return (self.role.index or 0) * self.devices + self.device

    @property
    def has_other_workers_to_tell(self) -> bool:
        """Say whether an error must be passed on. torchrun ends the others itself."""
        return self.role.workers > 1 and not self.role.by_torchrun


class Group(LinkedTeam):
    def __init__(self, place: ProcessPlace, timeouts: Timeouts, children: list[Child]) -> None:
        if distributed.is_initialized():
            raise ZooError(
                "The trainer makes its own process group. Leave init_process_group out of the script."
            )
        super().__init__(place.rank, place.role.workers * place.devices, self._merge_bytes)
        self._place, self._timeouts = place, timeouts
        self._limit = timedelta(seconds=timeouts.start + timeouts.step)
        self._has_left = False
        self._store: Any = None
        self._listener: FailureListener | None = None
        self._watchdog = Watchdog(replace(place.role, servers=0), "", timeouts, children)
        self._watchdog.silent = dict  # gloo notices a death by itself.
        self._watchdog.allow_for_setting_up()

    def connect(self) -> None:
        """Open the job's store, and from then on listen for the other workers' errors."""
        role, timeouts = self._place.role, self._timeouts
        self._address = address = network.wait_for(
            role.host, role.port if self.rank else None, timeouts.start
        )
        is_hosted = role.by_torchrun and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        prefix = f"symbol-zoo/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{self._place.job}"
        with explained(_JOINING_FAILED, ""):
            self._store = PrefixStore(
                prefix, _store(address, role.port, not self.rank and not is_hosted, self._limit)
            )
            if self._place.has_other_workers_to_tell and not self._place.device:
                self._listener = FailureListener(
                    PrefixStore(prefix, TCPStore(address, role.port, timeout=self._limit)),
                    partial(network.listens, address, role.port),
                    role,
                    timeouts,
                    on_failure=partial(self._watchdog.expect, timeouts.heartbeat, code=1),
                )

    def join(self, on_gpus: bool) -> None:
        self.connect()
        store, limit = self._store, self._limit
        # gloo would take the host name's address, which on Debian no other machine can reach, and NCCL any.
        interface = os.environ.get("GLOO_SOCKET_IFNAME") or network.interface_towards(self._address)
        os.environ["GLOO_SOCKET_IFNAME"] = interface
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        with explained(_JOINING_FAILED, ""):
            _check_size(store, self.size)
            if self._listener:
                wait_for_workers(store, self._place.role)
            backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
            # PyTorch names a group by a count, which an earlier failure to join leaves ahead of the others'.
            distributed.distributed_c10d._world.group_count = 0
            distributed.init_process_group(
                backend, store=store, rank=self.rank, world_size=self.size, timeout=limit
            )
        self.meet(self.rank)
        is_per_worker = "OMP_NUM_THREADS" in os.environ
        self.sharing_threads = self._place.devices if is_per_worker else self.sharing_cores

    def prove(self, gpu: int | None) -> None:
        """Sum a known vector over the links that the gradients will take."""
        advice = "NCCL_DEBUG=INFO shows where it waits; try NCCL_SOCKET_IFNAME or NCCL_P2P_DISABLE=1."
        self._watchdog.expect(Timeouts.step, f"The first sum over all devices has not finished. {advice}")
        with explained("The first sum over all devices failed", ""):
            known = torch.arange(251.0)
            if gpu is not None:
                torch.cuda.set_device(gpu)
                known = known.cuda()
            total = known * (self.rank + 1)
            distributed.all_reduce(total)
            if not total.equal(known * (self.size * (self.size + 1) // 2)):
                raise ZooError(
                    "The sum of a known vector over all devices is wrong. Check NCCL and the GPUs' links."
                )
        self._watchdog.allow_for_setting_up()

    def note_progress(self) -> None:
        self._watchdog.allow_for_step()

    def share_error(self, error: BaseException) -> TeammateError | None:
        """Tell the other workers of an error that a restart would not cure. Returns the job's first."""
        if self._has_left or not self._place.has_other_workers_to_tell:
            return None
        self._watchdog.stop_asking()
        seconds = self._timeouts.start + self._timeouts.heartbeat
        self._watchdog.expect(seconds, str(error) or repr(error), exit_code_of(error))
        if not isinstance(error, ClusterLostError | TeammateError):
            with suppress(ZooError, RuntimeError):  # The chief cannot be reached.
                if not self._store:
                    self.connect()
                post_failure(self._store, self._place.role, error)
        return self._listener.close() if self._listener else None

    def leave(self) -> None:
        self._has_left = True
        if self._listener:
            self._listener.close()
        if distributed.is_initialized():
            distributed.destroy_process_group()
        self._watchdog.finish()

    def abandon(self, error: BaseException) -> None:
        """Leave after an error.

        Closing the connections is what tells the others. If that hangs, the error must still be told.
        """
        self._watchdog.stop_asking()
        self._watchdog.end_children()
        self._watchdog.expect(self._timeouts.heartbeat, str(error) or repr(error), exit_code_of(error))
        if distributed.is_initialized() and "nccl" in distributed.get_backend():
            with suppress(RuntimeError):  # An orderly end would wait for the sums that are under way.
                distributed.distributed_c10d._abort_process_group()
        self.leave()

    def _merge_bytes(self, message: NDArray[np.uint8]) -> NDArray[np.uint8]:
        with explained("An exchange between the workers failed", ""):
            distributed.all_reduce(torch.from_numpy(message))
        return message


def decline(role: Role, job: int, timeouts: Timeouts, error: Exception) -> None:
    """Tell the other workers, who would wait for this one, why it cannot start."""
    reminder = threading.Timer(
        _SECONDS_OF_SILENCE, log.error, [f"{error} Waiting to tell the other workers."]
    )
    reminder.daemon = True
    reminder.start()
    group = Group(ProcessPlace(role, 0, 1, job), timeouts, [])
    with interruptible():
        group.share_error(error)
    reminder.cancel()
    group.leave()


def _check_size(store: Any, size: int) -> None:
    first = int(store.compare_set("size", "", str(size)))
    if first != size:
        raise ZooError(
            f"This worker expects {size} devices in all, and another {first}. Give each the same command."
        )


@cache
def _store(address: str, port: int, is_host: bool, limit: timedelta) -> Any:
    """Open the job's store, or connect to it.

    It lasts for later jobs. Left to itself, PyTorch would listen on every address of the machine.
    """
    if not is_host:
        return TCPStore(address, port, timeout=limit)
    bound = network.bound_socket(address, port)
    bound.listen(socket.SOMAXCONN)
    listener = bound.detach()
    host = partial(TCPStore, address, port, is_master=True, timeout=limit, wait_for_workers=False)
    try:
        return host(master_listen_fd=listener)
    except NotImplementedError:  # PyTorch 2.7's libuv server cannot take an open socket.
        return host(master_listen_fd=listener, use_libuv=False)
