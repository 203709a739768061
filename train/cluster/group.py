"""The processes of a job, joined by torch.distributed: gloo for their messages, and NCCL between GPUs."""

import os
import socket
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

from zoo import ZooError
from zoo.cluster import network
from zoo.cluster.roles import Role
from zoo.cluster.team import LinkedTeam
from zoo.cluster.watchdog import Timeouts, Watchdog
from zoo.runtime.pytorch import explained
from zoo.system.child import Child, exit_code_of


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


class Group(LinkedTeam):
    def __init__(self, place: ProcessPlace, timeouts: Timeouts, children: list[Child]) -> None:
        if distributed.is_initialized():
            raise ZooError(
                "The trainer makes its own process group. Leave init_process_group out of the script."
            )
        super().__init__(place.rank, place.role.workers * place.devices, self._merge_bytes)
        self._place, self._timeouts = place, timeouts
        self._watchdog = Watchdog(replace(place.role, servers=0), "", timeouts, children)
        self._watchdog.silent = dict  # gloo notices a death by itself.
        self._watchdog.allow_for_setting_up()

    def join(self, on_gpus: bool) -> None:
        role, limit = self._place.role, timedelta(seconds=self._timeouts.start + self._timeouts.step)
        address = network.wait_for(role.host, role.port if self.rank else None, self._timeouts.start)
        # gloo would take the host name's address, which on Debian no other machine can reach, and NCCL any.
        interface = os.environ.get("GLOO_SOCKET_IFNAME") or network.interface_towards(address)
        os.environ["GLOO_SOCKET_IFNAME"] = interface
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        with explained("Joining the other processes failed", ""):
            is_hosted = role.by_torchrun and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            store = _store(address, role.port, not self.rank and not is_hosted, limit)
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            store = PrefixStore(f"symbol-zoo/{attempt}/{self._place.job}", store)
            _check_size(store, self.size)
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

    def leave(self) -> None:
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
