"""A run's place in a cluster: its team, and its part of the machine."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TypeVar

from train.config.checks import split_problems
from train.config.settings import Settings
from train.engines.choice import choose_engine
from train.reporting.console import warnings_only
from zoo import ZooError
from zoo.cluster.roles import TORCHRUN, WORKER, ClusterLayout, Role, role_from
from zoo.cluster.team import ALONE, Team
from zoo.cluster.worker import Worker, in_cluster
from zoo.errors import raise_together
from zoo.runtime.cuda import visible_gpus
from zoo.system import extras
from zoo.system.cores import usable_cores

_S = TypeVar("_S", bound=Settings)


@dataclass
class Seat:
    """A place in a PyTorch job, whose processes join once the model and the data are ready."""

    # None if this machine is the whole job
    role: Role | None
    # Tells apart the jobs that one set of workers runs in turn
    job: int = field(default_factory=itertools.count().__next__)
    # Whether this worker has begun to join the others
    is_taken: bool = False

    def __post_init__(self) -> None:
        role = self.role
        if not role:
            return
        has_own_servers = role.servers and not role.index and not role.beside
        if role.kind != WORKER or role.index is None or has_own_servers:
            raise ZooError(
                "PyTorch has no servers or scheduler, and its workers need numbers. List only workers in "
                "TF_CONFIG, or start them with torchrun, srun, mpirun or a Kubernetes Indexed Job."
            )


def is_in_cluster(settings: Settings) -> bool:
    """Say whether this is one process of several. Under torchrun, nobody means them to train apart."""
    return settings.dist.name == "cluster" or (settings.dist.name == "none" and TORCHRUN in os.environ)


@contextmanager
def joined(settings: _S, role: Role | None = None) -> Iterator[tuple[Team | Seat, _S]]:
    """Join the team, and give it with this worker's settings. By default the environment gives the role."""
    dist = settings.dist
    if not role and is_in_cluster(settings):
        role = role_from(os.environ, ClusterLayout(dist.workers, dist.servers, dist.address))
    # A server need not have the workers' GPUs.
    engine = choose_engine(settings).name if not role or role.kind == WORKER else settings.engine
    if engine == "torch" and (role or settings.devices > 1):
        with _seated(role, settings) as seat:
            yield seat, settings
        return
    if not role:
        yield ALONE, settings
        return
    if role.by_torchrun:
        raise ZooError(
            "torchrun starts no parameter servers. Use engine=torch, or start it with mpirun or srun."
        )
    with in_cluster(role, dist.timeouts) as team, nullcontext() if team.is_chief else warnings_only():
        raise_together(split_problems(settings, team.size))
        yield team, _with_own_part_of_machine(settings, team)


@contextmanager
def _seated(role: Role | None, settings: Settings) -> Iterator[Seat]:
    """Make an error that comes before this worker joins an error on every worker."""
    seat = Seat(role)
    try:
        yield seat
    except Exception as error:
        if role and not seat.is_taken and extras.is_installed("torch"):
            from train.cluster.group import decline  # It loads PyTorch.

            decline(role, seat.job, settings.dist.timeouts, error)
        raise


def _with_own_part_of_machine(settings: _S, team: Worker) -> _S:
    if team.sharing_cores > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // team.sharing_cores)))
    count = settings.gpus
    # A launcher that shows a worker just its count of GPUs has already shared them out.
    if isinstance(count, int) and count and team.local_rank and len(visible_gpus() or ()) != count:
        settings = replace(settings, gpus=[team.local_rank * count + one for one in range(count)])
    return settings
