import json
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import unavailable
from train.config import Config
from train.launch import local as launcher
from train.launch import membership
from zoo import ZooError
from zoo.cluster import network
from zoo.cluster.roles import ClusterLayout, Role, role_from
from zoo.cluster.team import LinkedTeam, TeammateError

DMLC = {"DMLC_NUM_WORKER": "4", "DMLC_NUM_SERVER": "2", "DMLC_PS_ROOT_URI": "a", "DMLC_PS_ROOT_PORT": "9000"}
SLURM = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "3", "SLURM_JOB_ID": "31234", "SLURM_STEP_ID": "0"}
MPI = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
BOTH = ("scheduler", "server")


def tf(kind="worker", index=0, **cluster):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})}


@pytest.mark.parametrize(
    ("environment", "layout", "expected"),
    [
        (DMLC | {"DMLC_ROLE": "server"} | SLURM, {}, Role("server", None, 4, 2, "a", 9000)),
        (DMLC | {"DMLC_ROLE": "worker", "DMLC_WORKER_ID": "3"}, {}, Role("worker", 3, 4, 2, "a", 9000)),
        (tf("ps", ps=["a:1"], worker=["b:2"]), {}, Role("server", 0, 1, 1, "a", 1, ("scheduler",))),
        (tf(worker=["b:2"], chief=["c:3"], ps=["a:1"]), {}, Role("worker", 1, 2, 1, "a", 1, (), 2)),
        (tf(index="0", worker=["b:2", "c:2"]), {}, Role("worker", 0, 2, 2, "b", 2, BOTH)),
        (
            SLURM | {"SLURM_STEP_NODELIST": "gpu[07-09,12],b"},
            {},
            Role("worker", 1, 3, 3, "gpu07", 21234, ("server",)),
        ),
        (
            SLURM | {"SLURM_STEP_NODELIST": "r[1-2]n[3,5]"},
            {"servers": 1},
            Role("worker", 1, 3, 1, "r1n3", 21234),
        ),
        (SLURM | {"SLURM_STEP_NODELIST": "one"}, {"servers": 1}, Role("worker", 1, 3, 1, "127.0.0.1", 21234)),
        (MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, {}, Role("worker", 0, 2, 2, "127.0.0.1", 20000, BOTH)),
        (MPI | SLURM | {"SLURM_JOB_NODELIST": "a,b"}, {}, Role("worker", 0, 2, 2, "a", 21234, BOTH)),
        (MPI | {"MASTER_ADDR": "m", "TF_CONFIG": "{}"}, {}, Role("worker", 0, 2, 2, "m", 9091, BOTH)),
        (
            {"JOB_COMPLETION_INDEX": "0"},
            {"workers": 2, "address": "j-0.j:7"},
            Role("worker", 0, 2, 2, "j-0.j", 7, BOTH),
        ),
    ],
)
def test_each_launchers_variables(environment, layout, expected):
    assert role_from(environment, ClusterLayout(**layout)) == expected


@pytest.mark.parametrize(
    ("environment", "layout", "message"),
    [
        ({}, {}, "Set DMLC_ROLE or TF_CONFIG"),
        ({"DMLC_ROLE": "worker"}, {}, "but not DMLC_NUM_WORKER, DMLC_NUM_SERVER"),
        (DMLC | {"DMLC_ROLE": "Server"}, {}, "Did you mean server"),
        (
            DMLC | {"DMLC_ROLE": "worker", "DMLC_NUM_SERVER": "0"},
            {},
            "DMLC_NUM_SERVER must be a whole number",
        ),
        (DMLC | {"DMLC_ROLE": "worker"}, {"workers": 2}, "dist.workers is 2, but .* says 4"),
        ({"TF_CONFIG": "{'cluster': 1}"}, {}, "Cannot read TF_CONFIG: Expecting property name"),
        ({"TF_CONFIG": '{"cluster": {}}'}, {}, "it lacks 'task'"),
        (tf(index=1, worker=["a:1"]), {}, "worker 1, but its cluster lists 1"),
        (tf(worker=["a"]), {}, "with a port"),
        (tf(worker="a:1"), {}, "must be a list"),
        (tf(worker=["a:1", "a:1"]), {}, "no address twice"),
        (tf(worker=["a:1"], evaluator=["b:1"]), {}, "cannot have 'evaluator' tasks"),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "2", "ENVIRONMENT": "BATCH"}, {}, "Put srun before"),
        (MPI, {}, "dist.address=HOST"),
        (MPI, {"address": "[::1]:80"}, "IPv4"),
        (MPI, {"address": "a", "servers": 3}, "at most one server"),
        ({"JOB_COMPLETION_INDEX": "0"}, {}, "Set dist.workers"),
        ({"JOB_COMPLETION_INDEX": "2"}, {"workers": 2}, "count from 0 to 1"),
    ],
)
def test_a_wrong_environment_is_explained(environment, layout, message):
    with pytest.raises(ZooError, match=message):
        role_from(environment, ClusterLayout(**layout))


@given(st.integers(0, 1), st.integers(0, 1), st.integers(0, 3), st.integers(1, 4))
def test_any_json_cluster_has_one_scheduler_and_the_counts_it_states(scheduler, chief, ps, worker):
    counts = {"worker": worker, "ps": ps, "chief": chief, "scheduler": scheduler}
    cluster = {kind: [f"{kind}{index}:1" for index in range(count)] for kind, count in counts.items()}
    roles = [
        role_from(tf(kind, index, **cluster), ClusterLayout())
        for kind in counts
        for index in range(counts[kind])
    ]
    kinds = [kind for role in roles for kind in (role.kind, *role.beside)]
    assert kinds.count("scheduler") == 1
    assert {(role.workers, role.servers) for role in roles} == {
        (kinds.count("worker"), kinds.count("server"))
    }
    assert len({role.address for role in roles}) == 1
    assert sorted(role.index for role in roles if role.kind == "worker") == list(range(chief + worker))


def on_threads(size, work):
    barrier, posted = Barrier(size, timeout=60), [None] * size

    def member(rank):
        def merge(message):
            posted[rank] = message
            barrier.wait()
            total = np.sum(posted, axis=0, dtype=np.uint8)
            barrier.wait()
            return total

        return work(LinkedTeam(rank, size, merge))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(member, range(size)))


@given(
    st.lists(st.tuples(st.text(), st.integers(0, 200), st.floats(allow_nan=False)), min_size=1, max_size=4)
)
def test_every_worker_gets_every_value_exactly(drawn):
    values = [[text * times, number] for text, times, number in drawn]
    assert on_threads(len(values), lambda team: team.gather(values[team.rank])) == [values] * len(values)


def test_a_failure_answers_any_exchange():
    def work(team):
        if team.rank == 1:
            return team.report_failure("é" * 500)
        with pytest.raises(TeammateError) as caught:
            team.gather_arrays({"a": np.zeros(9)}) if team.rank else team.gather(1)
        return str(caught.value)

    assert on_threads(3, work)[::2] == ["Worker 1 has failed: " + "é" * 500] * 2


def test_a_port_in_use_is_named():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(ZooError, match="already in use"),
    ):
        network.bound_socket(*taken.getsockname())


@pytest.mark.parametrize(("visible", "expected"), [(4, [2, 3]), (2, 2)])
def test_the_second_worker_of_a_machine_takes_the_next_cards(monkeypatch, visible, expected):
    monkeypatch.setattr(membership, "visible_gpus", lambda: [None] * visible)
    team = SimpleNamespace(sharing_cores=1, local_rank=1)
    assert membership._with_own_part_of_machine(Config(gpus=2), team).gpus == expected
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1")
    assert launcher._resources(Config(gpus=2), slot=1, workers=2)["CUDA_VISIBLE_DEVICES"] == "3,1"


@pytest.mark.thorough
def test_the_doctor_proves_a_cluster_that_mpirun_started(machine):
    if not shutil.which("mpirun"):
        unavailable("needs Debian's openmpi-bin")
    doctor = (
        sys.executable,
        "-m",
        "zoo",
        "doctor",
        "--cluster",
        "--json",
        f"--address=127.0.0.1:{machine.port()}",
    )
    output = machine.start("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2", *doctor).finish()
    report = json.JSONDecoder().raw_decode(output, output.index("{"))[0]
    assert (report["servers"], [one["host"] for one in report["workers"]]) == (2, [socket.gethostname()] * 2)
    assert "Error" not in output
    assert not machine.orphans()
