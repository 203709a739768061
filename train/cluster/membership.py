"""A run's place in a cluster: its team, its part of the machine, and proof that all run the same job."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib import metadata
from typing import Any, TypeVar

from train.engines.choice import choose_engine
from train.hooks import Hooks
from train.reporting.console import warnings_only
from train.setting_checks import split_problems
from train.settings import Settings
from zoo import ZooError
from zoo.cluster.roles import TORCHRUN, WORKER, Layout, Role, role_from
from zoo.cluster.team import ALONE, Team
from zoo.cluster.worker import Worker, in_cluster
from zoo.errors import raise_together
from zoo.runtime.cores import usable_cores
from zoo.runtime.cuda import visible_gpus

_S = TypeVar("_S", bound=Settings)
# Besides the recipe, these decide what the workers exchange, and when.
_SHARED_KEYS = ("epochs", "max_steps", "patience", "checkpoint_interval", "precision", "devices")


class Seat(Team):
    """A place in a PyTorch job, whose processes join once the model and the data are ready."""

    def __init__(self, role: Role | None) -> None:
        if role and (
            role.kind != WORKER or role.index is None or (role.servers and not role.index and not role.beside)
        ):
            raise ZooError(
                "PyTorch has no servers or scheduler, and its workers need numbers. List only workers in "
                "TF_CONFIG, or start them with torchrun, srun, mpirun or a Kubernetes Indexed Job."
            )
        self.role = role


def is_in_cluster(settings: Settings) -> bool:
    """Under torchrun, processes that trained apart would never be what was meant."""
    return settings.dist.name == "cluster" or (settings.dist.name == "none" and TORCHRUN in os.environ)


@contextmanager
def joined(settings: _S, role: Role | None = None) -> Iterator[tuple[Team, _S]]:
    """The team, and the settings for this worker. Without ``role``, the environment gives one."""
    dist = settings.dist
    if not role and is_in_cluster(settings):
        role = role_from(os.environ, Layout(dist.workers, dist.servers, dist.address))
    # A server need not have the workers' GPUs.
    engine = choose_engine(settings).name if not role or role.kind == WORKER else settings.engine
    if engine == "torch" and (role or settings.devices > 1):
        yield Seat(role), settings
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


def _with_own_part_of_machine(settings: _S, team: Worker) -> _S:
    if team.sharing_cores > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // team.sharing_cores)))
    count = settings.gpus
    # A launcher that shows a worker just its count of cards has already shared them out.
    if isinstance(count, int) and count and team.local_rank and len(visible_gpus() or ()) != count:
        settings = replace(settings, gpus=[team.local_rank * count + one for one in range(count)])
    return settings


def check_agreement(
    team: Team, identity: dict[str, Any], val_data: str | None, settings: Settings, hooks: Hooks
) -> None:
    """Workers that differed would train a wrong model without a word, or wait for one another for ever."""
    if team.size == 1:
        return
    own = identity | {key: getattr(settings, key) for key in _SHARED_KEYS}
    own |= {"validation data": val_data, "metrics": [*hooks.metrics]}
    own["symbol-zoo"] = next((one.version for one in metadata.distributions(name="symbol-zoo")), None)
    chief, *others = team.gather(own)
    differences: dict[str, str] = {}
    for rank, theirs in enumerate(others, 1):
        for key in chief | theirs:
            if chief.get(key) != theirs.get(key):
                values = json.dumps(chief.get(key)), json.dumps(theirs.get(key))
                differences.setdefault(
                    key, f"\n  {key}: {values[0]} on worker 0, {values[1]} on worker {rank}"
                )
    if differences:
        raise ZooError(
            f"The workers do not agree on the job:{''.join(differences.values())}\n"
            "Give each the same command and the same files."
        )
