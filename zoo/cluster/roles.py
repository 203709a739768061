"""What a process is to do in a cluster, read from the variables that its launcher set."""

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from zoo.errors import ZooError, suggest

WORKER, SERVER, SCHEDULER = "worker", "server", "scheduler"
LOOPBACK = "127.0.0.1"
TORCHRUN = "TORCHELASTIC_RUN_ID"
_USUAL_PORT = 9091
# Below the ports that Linux hands out by itself
_JOB_PORTS = range(20_000, 30_000)
_TF_EXAMPLE = (
    '{"cluster": {"ps": ["a:2222"], "worker": ["b:2222", "c:2222"]}, "task": {"type": "worker", "index": 0}}'
)
_TF_KINDS = {"chief": WORKER, "master": WORKER, "worker": WORKER, "ps": SERVER, "scheduler": SCHEDULER}

Environment = Mapping[str, str]


@dataclass(frozen=True)
class Role:
    kind: str
    # Its place among its kind. None if the launcher gives none.
    index: int | None
    workers: int
    servers: int
    # The scheduler's host and port
    host: str
    port: int
    # The services that this process starts on its machine
    beside: tuple[str, ...] = ()
    # The port to listen on, if not any free one
    own_port: int | None = None
    # Whether torchrun has started a process for each device
    by_torchrun: bool = False

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def label(self) -> str:
        if self.index is None or self.kind == SCHEDULER:
            return self.kind
        return f"{self.kind} {self.index}"


@dataclass(frozen=True)
class ClusterLayout:
    """What the user states, for launchers that do not."""

    workers: int | None = None
    servers: int | None = None
    address: str | None = None
    # Precedes those names on the command line
    prefix: str = "dist."


def role_from(environment: Environment, layout: ClusterLayout) -> Role:
    """Read this process's role. Open MPI comes before Slurm, whose variables count machines under mpirun."""
    for variable, read in (
        (TORCHRUN, _from_torchrun),
        ("DMLC_ROLE", _from_dmlc),
        ("TF_CONFIG", _from_tf_config),
        ("OMPI_COMM_WORLD_RANK", _from_open_mpi),
        ("SLURM_PROCID", _from_slurm),
        ("JOB_COMPLETION_INDEX", _from_kubernetes),
    ):
        if environment.get(variable, "").strip() not in ("", "{}"):
            role = read(environment, layout)
            _refuse_contradictions(role, layout, variable)
            return role
    raise ZooError(
        "Nothing in the environment gives this process a role in a cluster. Set DMLC_ROLE or TF_CONFIG, or "
        "start it with srun, mpirun or a Kubernetes Indexed Job. On one machine, train with dist=local."
    )


def _from_torchrun(environment: Environment, _layout: ClusterLayout) -> Role:
    workers = _number(environment, "WORLD_SIZE", least=1)
    address = _address_in({"MASTER_ADDR": "", "MASTER_PORT": "", **environment}, "MASTER_ADDR", "MASTER_PORT")
    return Role(WORKER, _rank(environment, "RANK", workers), workers, 0, *address, by_torchrun=True)


def _from_dmlc(environment: Environment, _layout: ClusterLayout) -> Role:
    kind, kinds = environment["DMLC_ROLE"].strip(), (WORKER, SERVER, SCHEDULER)
    if kind not in kinds:
        raise ZooError(f"DMLC_ROLE cannot be {kind!r}. {suggest(kind, kinds)}")
    needed = ("DMLC_NUM_WORKER", "DMLC_NUM_SERVER", "DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT")
    missing = [name for name in needed if not environment.get(name)]
    if missing:
        raise ZooError(f"DMLC_ROLE is set, but not {', '.join(missing)}. Set them alike in every process.")
    workers, servers = (_number(environment, name, least=1) for name in needed[:2])
    index = None
    if kind == WORKER and environment.get("DMLC_WORKER_ID"):
        index = _rank(environment, "DMLC_WORKER_ID", workers)
    return Role(kind, index, workers, servers, *_address_in(environment, *needed[2:]))


def _from_tf_config(environment: Environment, _layout: ClusterLayout) -> Role:
    """Read this process's role from TF_CONFIG.

    The first server, or without any the first worker, brings the scheduler that TensorFlow lacks.
    """
    lists, task, place = _parse_tf_config(environment["TF_CONFIG"])
    addresses = {
        kind: [one for name in _TF_KINDS if _TF_KINDS[name] == kind for one in lists.get(name, [])]
        for kind in (SCHEDULER, SERVER, WORKER)
    }
    every = [one for listed in addresses.values() for one in listed]
    if not addresses[WORKER] or len(addresses[SCHEDULER]) > 1 or len(set(every)) < len(every):
        raise ZooError(
            "TF_CONFIG must list a worker, at most one scheduler, and no address twice. "
            f"For example: {_TF_EXAMPLE}"
        )
    kind, own = _TF_KINDS[task], lists[task][place]
    is_first = own == every[0]
    beside = _services(is_first and kind != SCHEDULER, server=kind == WORKER and not addresses[SERVER])
    counts = len(addresses[WORKER]), len(addresses[SERVER] or addresses[WORKER])
    return Role(kind, addresses[kind].index(own), *counts, *every[0], beside, None if is_first else own[1])


def _parse_tf_config(text: str) -> tuple[dict[str, list[tuple[str, int]]], str, int]:
    try:
        config: Any = json.loads(text)
        cluster, task, index = dict(config["cluster"]), str(config["task"]["type"]), config["task"]["index"]
    except (ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ZooError(f"Cannot read TF_CONFIG: {cause}. It is JSON, such as {_TF_EXAMPLE}") from error
    for name, listed in cluster.items():
        if name not in _TF_KINDS and listed:
            raise ZooError(f"TF_CONFIG's cluster cannot have {name!r} tasks. {suggest(name, _TF_KINDS)}")
        if not isinstance(listed, list):
            raise ZooError(f"TF_CONFIG's {name} must be a list of addresses, as in {_TF_EXAMPLE}")
    if not str(index).isdecimal() or int(index) >= len(cluster.get(task, [])):
        raise ZooError(
            f"TF_CONFIG's task is {task} {index}, but its cluster lists {len(cluster.get(task, []))} "
            f"of the type {task!r}. Indexes count from 0."
        )
    lists = {name: [_address(str(one), f"TF_CONFIG's {name}") for one in cluster[name]] for name in cluster}
    return lists, task, int(index)


def _from_open_mpi(environment: Environment, layout: ClusterLayout) -> Role:
    workers = _number(environment, "OMPI_COMM_WORLD_SIZE", least=1)
    usual = _slurm_address(environment)
    if environment.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(workers):  # All run on one machine.
        job = zlib.crc32(environment.get("PMIX_NAMESPACE", "").encode())
        usual = LOOPBACK, _JOB_PORTS[job % len(_JOB_PORTS)]
    return _ranked("OMPI_COMM_WORLD_RANK", workers, environment, layout, usual)


def _from_slurm(environment: Environment, layout: ClusterLayout) -> Role:
    in_step = "SLURM_STEP_NUM_TASKS" in environment
    workers = _number(environment, "SLURM_STEP_NUM_TASKS" if in_step else "SLURM_NTASKS", least=1)
    if workers > 1 and not in_step and environment.get("ENVIRONMENT") == "BATCH":
        raise ZooError(f"A batch script runs its commands once. Put srun before this one to start {workers}.")
    return _ranked("SLURM_PROCID", workers, environment, layout, _slurm_address(environment))


def _slurm_address(environment: Environment) -> tuple[str, int] | None:
    """Choose the first host of a list such as gpu[07-09,12],big1, and a port of this job's own."""
    lists = (environment.get(f"SLURM_{name}") for name in ("STEP_NODELIST", "JOB_NODELIST", "NODELIST"))
    nodes = next(filter(None, lists), None)
    if not nodes:
        return None
    host, *others = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")
    if not others and "[" not in nodes:
        host = LOOPBACK
    ids = [environment.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")]
    job, step = (int(one) if one.isdecimal() else 0 for one in ids)
    return host, _JOB_PORTS[(job + 1009 * step) % len(_JOB_PORTS)]


def _from_kubernetes(environment: Environment, layout: ClusterLayout) -> Role:
    if not layout.workers:
        raise ZooError(f"A pod is not told its Job's size. Set {layout.prefix}workers to the completions.")
    return _ranked("JOB_COMPLETION_INDEX", layout.workers, environment, layout, None)


def _ranked(
    name: str, workers: int, environment: Environment, layout: ClusterLayout, usual: tuple[str, int] | None
) -> Role:
    """Give a role to a task that has only a rank, in the variable ``name``.

    Every task is a worker. The first bring the servers, and the very first the scheduler.
    """
    rank = _rank(environment, name, workers)
    servers = layout.servers or workers
    if servers > workers:
        raise ZooError(f"Each worker brings at most one server. Lower {layout.prefix}servers to {workers}.")
    _, usual_port = usual or (None, _USUAL_PORT)
    address = _stated_address(environment, layout, usual_port) or usual
    if not address:
        raise ZooError(f"Name the machine of rank 0 with {layout.prefix}address=HOST, or HOST:PORT.")
    return Role(WORKER, rank, workers, servers, *address, _services(rank == 0, server=rank < servers))


def _services(scheduler: bool, server: bool) -> tuple[str, ...]:
    return tuple(kind for kind, is_wanted in ((SCHEDULER, scheduler), (SERVER, server)) if is_wanted)


def _stated_address(
    environment: Environment, layout: ClusterLayout, usual_port: int
) -> tuple[str, int] | None:
    if layout.address:
        return _address(layout.address, f"{layout.prefix}address", usual_port)
    for host, port in (("DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT"), ("MASTER_ADDR", "MASTER_PORT")):
        if environment.get(host):
            return _address_in({port: str(usual_port), **environment}, host, port)
    return None


def _address_in(environment: Environment, host: str, port: str) -> tuple[str, int]:
    return _address(f"{environment[host].strip()}:{environment[port].strip()}", f"{host}:{port}")


def _address(text: str, source: str, usual_port: int = 0) -> tuple[str, int]:
    found = re.fullmatch(r"([A-Za-z0-9_][\w.-]*)(?::([0-9]{1,5}))?", text.strip())
    if found:
        port = int(found[2] or usual_port)
        if 0 < port < 1 << 16:
            return found[1], port
    raise ZooError(f"{source} must be a name or IPv4 address with a port, as node1:9091, not {text!r}.")


def _number(environment: Environment, name: str, least: int) -> int:
    text = environment.get(name, "").strip()
    if not text.isdecimal() or int(text) < least:
        raise ZooError(f"{name} must be a whole number of at least {least}, not {text!r}.")
    return int(text)


def _rank(environment: Environment, name: str, workers: int) -> int:
    rank = _number(environment, name, least=0)
    if rank >= workers:
        raise ZooError(
            f"{name} is {rank}, but {workers} workers count from 0 to {workers - 1}. Correct either."
        )
    return rank


def _refuse_contradictions(role: Role, layout: ClusterLayout, variable: str) -> None:
    address = (layout.address or "").strip()
    for key, stated, found in (
        ("workers", layout.workers, role.workers),
        ("servers", layout.servers, role.servers),
        ("address", address, role.address if ":" in address else role.host),
    ):
        if stated and stated != found:
            raise ZooError(
                f"{layout.prefix}{key} is {stated}, but the environment that has {variable} says {found}. "
                "Leave it out."
            )
