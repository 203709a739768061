"""Whatever dies or stalls, a job recovers or ends, and leaves no process behind."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

import train
import zoo
from tests.clusters import TRAIN, summary, weights
from tests.support import largest_difference, metrics, put, train_command

LOST = 75
LONG = "run_dir=run", "epochs=1000", "log_interval=5", "checkpoint_interval=10"
STEPPING = r"batch [2-9]0/"


def while_stepping(launcher, after=0):
    """The processes of the next start, once it has saved and gone on, and where the output then stands."""
    started = launcher.wait_for(r"Started on .*\n", after)
    position = started.end()
    for _ in range(4):
        position = launcher.wait_for(r"batch \d+/", position).end()
    return {label: int(pid) for label, pid in re.findall(r"(\w+(?: \d)?) \((\d+)\)", started[0])}, position


@pytest.mark.thorough
def test_a_killed_worker_and_a_killed_server_cost_no_bit(machine):
    recipe = "epochs=4", "log_interval=5", "checkpoint_interval=10", "data.pad=2"
    launcher, position = machine.start(*TRAIN, *recipe, "run_dir=run", "dist=local"), 0
    for victim in ("worker 1", "server 0"):
        pids, position = while_stepping(launcher, position)
        os.kill(pids[victim], signal.SIGKILL)
    output = launcher.finish(seconds=60)
    assert re.findall(r"(\w+ \d) was ended by signal 9 .* Restart (\d) of 3: 2 workers", output) == [
        ("Worker 1", "1"),
        ("Server 0", "2"),
    ]
    assert output.count("resumed after step") == 2
    assert not machine.orphans()
    train_command(*recipe, "cpu_replicas=2", "threads=1", run_dir="unbroken")
    assert largest_difference(weights("run"), weights("unbroken")) == 0
    assert [one["step"] for one in metrics("run", "train")] == [
        one["step"] for one in metrics("unbroken", "train")
    ]


@pytest.mark.thorough
def test_it_goes_on_with_fewer_workers_up_to_the_limit(machine):
    limits = "dist.min_workers=1", "dist.max_restarts=1", "dist.heartbeat_timeout=5"
    launcher = machine.start(*TRAIN, *LONG, "dist=local", *limits)
    pids, position = while_stepping(launcher)
    os.kill(pids["worker 0"], signal.SIGKILL)
    pids, _ = while_stepping(launcher, position)
    assert set(pids) == {"scheduler", "server 0", "worker 0"}
    os.kill(pids["worker 0"], signal.SIGSTOP)  # As a machine that has frozen
    output = launcher.finish(LOST, seconds=60)
    assert "Error: No heartbeat has come from 1 worker" in output
    assert "after dist.max_restarts=1. To continue, repeat the command with run_dir=run resume=true" in output
    assert not machine.orphans()


@pytest.mark.thorough
def test_killing_the_launcher_kills_the_job(machine):
    launcher = machine.start(*TRAIN, *LONG, "dist=local")
    while_stepping(launcher)
    assert len(machine.processes()) == 5
    launcher.kill()
    assert not machine.orphans()


@pytest.mark.thorough
def test_sigterm_to_every_process_saves_the_step(machine):
    launcher = machine.start(*TRAIN, *LONG, "checkpoint_interval=null", "dist=local")
    while_stepping(launcher)
    for process in machine.processes():
        process.terminate()
    assert "Restart" not in launcher.finish(-signal.SIGTERM)
    assert (summary("run")["stopped_by"], summary("run")["steps"]) == (
        "signal",
        metrics("run", "train")[-1]["step"],
    )
    assert not machine.orphans()


@pytest.mark.thorough
def test_an_error_that_would_recur_is_told_once_and_not_retried(machine):
    output = machine.start(*TRAIN, "dist=local", "lr=1e30", "run_dir=run").finish(1)
    assert output.count("Training has diverged") == 1
    assert "Restart" not in output
    assert "Training has diverged" in Path("run/train.log").read_text()
    assert not machine.orphans()


@pytest.mark.parametrize("victim", ["server", "worker"])
@pytest.mark.thorough
def test_in_a_cluster_a_death_ends_every_other_process(machine, victim):
    roles = [env | {"DMLC_WORKER_ID": str(max(0, place - 2))} for place, env in enumerate(machine.dmlc())]
    processes = [
        machine.start(*TRAIN, *LONG, "dist=cluster", "dist.heartbeat_timeout=5", env=env) for env in roles
    ]
    processes[2].wait_for(STEPPING)
    processes.pop({"server": 1, "worker": 3}[victim]).kill()
    outputs = [process.finish(LOST, seconds=60) for process in processes]
    assert f"Error: No heartbeat has come from 1 {victim}" in outputs[0]
    assert "The scheduler has gone" in Path("run/train.log").read_text()
    assert not machine.orphans()


_SCRIPT = """
import os, time
import numpy as np
import train, zoo

def metric(logits, labels):
    if os.environ["SLURM_PROCID"] == "1":
        {fault}
    return 0

data = np.zeros((64, 28, 28), np.uint8), np.arange(64) % 10
dist = {{"name": "cluster", "timeout": {seconds}}}
train.fit(zoo.get_model("mlp"), data, batch_size=8, metrics={{"m": metric}}, dist=dist, run_dir="run")
"""


@pytest.mark.parametrize(
    ("fault", "seconds", "code", "message"),
    [
        ("time.sleep(600)", 2, LOST, "No step has finished for 2 s"),
        ("raise KeyError('mine')", 300, 1, "Worker 1 has failed: KeyError('mine')"),
    ],
    ids=["stall", "error"],
)
@pytest.mark.thorough
def test_one_workers_trouble_ends_all(machine, fault, seconds, code, message):
    put("script.py", _SCRIPT.format(fault=fault, seconds=seconds).encode())
    processes = [machine.start(sys.executable, "script.py", env=env) for env in machine.ranks()]
    outputs = [process.finish(code, seconds=60) for process in processes]
    assert message in ("".join(outputs) if code == LOST else Path("run/train.log").read_text())
    assert not machine.orphans()


_FAULTS_OF_ONE_WORKER = """
import os
from pathlib import Path
import numpy as np
import train, zoo

rank = os.environ["SLURM_PROCID"]
data = np.zeros((64, 28, 28), np.uint8), np.arange(64) % 10

def fail(event):
    raise KeyError("mine")

def attempt(culprit, data=data, **fault):
    settings = {"run_dir": "run", "resume": True, "engine": "torch", "dist": "cluster", "batch_size": 8}
    try:
        train.fit(zoo.get_model("mlp", widths=[4]), data, **settings | (fault if rank == culprit else {}))
    except Exception as error:
        print("ended with", zoo.system.child.exit_code_of(error), repr(error))

attempt("1", data="missing.rec" if rank == "1" else data)
attempt("0", run_dir="taken")
attempt("0", callbacks=[fail])
"""


@pytest.mark.thorough
def test_on_pytorch_one_workers_error_before_or_after_joining_is_every_workers(machine):
    put("script.py", _FAULTS_OF_ONE_WORKER.encode())
    put("taken/train.log", b"")
    processes = [machine.start(sys.executable, "script.py", env=env) for env in machine.ranks()]
    for process in processes:
        process.wait(120)
    for rank, process in enumerate(processes):
        endings = re.findall(r"ended with (\d+) (.*)", process.output)
        assert [code for code, _ in endings] == ["1"] * 3, process.output
        assert all(
            cause in text for cause, (_, text) in zip(["missing", "overwrite", "mine"], endings, strict=True)
        )
        assert ["has failed" in text for _, text in endings] == [rank == 0, rank == 1, rank == 1]


@pytest.mark.thorough
def test_on_pytorch_a_run_dir_that_cannot_be_written_is_not_worth_a_restart(machine):
    put("file", b"")
    keys = "dist=cluster", "engine=torch", "run_dir=file/run"
    for process in [machine.start(*TRAIN, *keys, env=env) for env in machine.ranks()]:
        assert "choose another run_dir" in process.finish(1)
    assert not machine.orphans()


@pytest.mark.thorough
def test_a_server_with_another_count_is_noticed(machine):
    roles = machine.dmlc()
    roles[1]["DMLC_NUM_WORKER"] = "1"
    processes = [machine.start(sys.executable, "-m", "zoo", "doctor", "--cluster", env=env) for env in roles]
    assert all("Give every process the same counts" in process.finish(1) for process in processes[2:])


@pytest.mark.thorough
def test_workers_that_differ_are_refused(machine):
    extras = [], ["lr=0.5", "epochs=3", "data=synthetic", "data.size=28", "data.samples=70"]
    pairs = zip(machine.ranks(), extras, strict=True)
    for process in [
        machine.start(*TRAIN, "dist=cluster", "epochs=2", *extra, env=env) for env, extra in pairs
    ]:
        output = process.finish(1)
        assert "lr: 0.05 on worker 0, 0.5 on worker 1" in output
        assert "epochs: 2 on worker 0, 3 on worker 1" in output
        assert re.search(r'data: "5000 samples, \w+" on worker 0, "70 samples', output)
    assert not Path("runs").exists()
    assert not machine.orphans()


@pytest.mark.parametrize(
    ("rank", "message"),
    [(0, "is not complete after 3 s. It needs 2 workers"), (1, "nothing listens on 127.0.0.1")],
)
@pytest.mark.thorough
def test_nobody_waits_for_ever_for_a_process_that_never_comes(machine, rank, message):
    process = machine.start(
        sys.executable, "-m", "zoo", "doctor", "--cluster", "--timeout=3", env=machine.ranks()[rank]
    )
    assert message in process.finish(LOST, seconds=60)
    assert not machine.orphans()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dist": "local"}, "start the script with mpirun"),
        ({"dist": "clutser"}, "Did you mean cluster"),
        ({"dist": {"workers": 2}}, "dist=none does not read dist.workers. Use dist=local or dist=cluster"),
        ({"dist": {"name": "cluster", "max_restarts": 1}}, "does not read dist.max_restarts"),
        ({"dist": {"name": "cluster", "timeout": 0}}, "dist.timeout must be a number of at least 1"),
        ({"dist": {"name": "cluster", "workers": 3}, "batch_size": 2}, "2 cannot be split over 3 devices"),
        ({"dist": "cluster", "batch_size": "auto"}, "measures one process"),
        ({"kvstore": "dist_sync"}, "comes with dist=local or dist=cluster"),
    ],
)
def test_impossible_settings_are_refused_before_any_process_starts(digits, settings, message):
    with pytest.raises(zoo.ZooError, match=message):
        train.fit(zoo.get_model("mlp"), digits, **settings)
