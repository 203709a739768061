"""A cluster must compute what one process does."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import zoo
from tests.clusters import TRAIN, clean_machine, summary, weights
from tests.support import REPOSITORY, largest_difference, metrics, noisy, put, write_with_mxnet
from tests.train.cluster import cluster_fits
from zoo.formats.params import read_params

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The folders of one server and two workers, which have run each case in turn."""
    folder = tmp_path_factory.mktemp("cluster")
    sides = [400 if number < 5 else 28 for number in range(65)]
    images = [(number % 10, noisy(number, (side, side))) for number, side in enumerate(sides)]
    write_with_mxnet(folder / "unequal.rec", images)
    with pytest.MonkeyPatch.context() as patch, clean_machine() as machine:
        patch.chdir(folder)
        processes = [
            machine.start(sys.executable, cluster_fits.__file__, env=env, folder=name)
            for env, name in zip(machine.tf_configs(), ("server", "worker0", "worker1"), strict=True)
        ]
        for process in processes[::-1]:
            process.finish()
        assert not machine.orphans()
    return folder


@pytest.fixture
def alone(register, cluster):
    register(cluster_fits.convolutions, input_shape=(1, 28, 28), num_classes=10)
    return cluster_fits.fit


@pytest.mark.parametrize("case", ["plain", "adam", "mixed", "devices", "callback"])
def test_two_workers_match_one_process(cluster, alone, case):
    model, expected = alone(case, cpu_replicas=1, accumulate=1)
    difference = largest_difference(weights(cluster / "worker0" / case), model)
    print(f"{case}: {difference:.1e} after {expected['steps']} steps")
    assert difference < 1e-5 < largest_difference(model, zoo.get_model("convolutions", seed=0))
    result = summary(cluster / "worker0" / case)
    assert (result["val_samples"], result["steps"]) == (97, {"plain": 20, "callback": 3}.get(case, 10))
    for key in set(expected) - {"samples_per_second", "data_wait"}:
        assert result[key] == pytest.approx(expected[key], abs=1e-5), key
    losses = [[one["loss"] for one in metrics(run, "train")] for run in (cluster / "worker0" / case, case)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


@pytest.mark.parametrize("case", ["batchnorm", "averaged"])
def test_with_batchnorm_two_workers_match_two_devices(cluster, alone, case):
    model, expected = alone(case, cpu_replicas=2)
    assert largest_difference(weights(cluster / "worker0" / case), model) < 1e-5
    assert summary(cluster / "worker0" / case)["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-5)
    ours, theirs = (
        read_params(one / case / "checkpoints/last/training.params") for one in (cluster / "worker0", Path())
    )
    assert ours.keys() == theirs.keys() >= {"replica0:bn_moving_mean", "replica1:bn_moving_mean"}
    assert all(np.allclose(ours[key], theirs[key], atol=1e-5) for key in ours)


def test_every_worker_ends_with_the_same_model_and_summary(cluster):
    for case in cluster_fits.CASES:
        chief, other = (zoo.import_model(cluster / name / f"{case}.model") for name in ("worker0", "worker1"))
        assert (
            largest_difference(chief, other)
            == largest_difference(chief, weights(cluster / "worker0" / case))
            == 0
        )
        assert json.loads((cluster / "worker1" / f"{case}.json").read_text()) == summary(
            cluster / "worker0" / case
        )


def test_only_the_chief_writes_and_calls_back(cluster):
    assert {path.suffix for path in (cluster / "worker1").iterdir()} == {".model", ".json"}
    assert not list((cluster / "server").iterdir())
    assert len(list(cluster.glob("worker0/called-at-*"))) == 3


def test_records_of_unequal_size_give_equal_step_counts(cluster):
    assert [json.loads(path.read_text())["steps"] for path in cluster.glob("worker?/unequal.json")] == [
        10,
        10,
    ]


def test_the_weights_stop_when_the_rate_falls_to_0(cluster):
    folder = cluster / "worker0/rate_to_0"
    at_the_fall = zoo.import_model(folder / "checkpoints/step-00000004")
    assert [one["lr"] for one in metrics(folder, "train")] == [0.02] * 4 + [0] * 8
    assert largest_difference(weights(folder), at_the_fall) == 0
    assert metrics(folder, "train")[3]["loss"] < metrics(folder, "train")[0]["loss"]


def test_a_server_unpickles_nothing(cluster):
    assert not (cluster / "unpickled").exists()


def test_the_dropout_mlp_learns_mnist_from_roles_started_seconds_apart(machine, reference_data):
    command = (
        *TRAIN,
        "experiment=mlp_dropout",
        f"data.root={reference_data}/mnist",
        "epochs=1",
        "dist=cluster",
    )
    server, chief, other = machine.tf_configs()
    processes = [machine.start(*command, env=other), machine.start(*command, env=server)]
    processes[0].wait_for("joining")
    time.sleep(1)
    processes.append(machine.start(*command, env=chief))
    outputs = [process.finish() for process in processes]
    (run,) = Path("runs").iterdir()
    assert len(list(run.glob("tensorboard/*"))) == len(metrics(run, "val")) == 1
    assert (summary(run)["steps"], summary(run)["val_samples"]) == (120, 10_000)
    assert summary(run)["val_top1"] > 0.85
    assert "batch 500 = 250 + 250" in outputs[2]
    assert "epoch" not in outputs[0]


_RECORDER = """
import zlib
import zoo
from tests.train.cluster.cluster_fits import convolutions
from train.engines.mxnet.engine import MXNetEngine

zoo.register_model(convolutions)
compute = MXNetEngine.compute_gradients

def recording(self, batch, step, total):
    with open(self._settings.run_dir + ".seen", "a") as file:
        file.write("".join(f"{step} {zlib.crc32(image.copy())}\\n" for image in batch.images))
    return compute(self, batch, step, total)

MXNetEngine.compute_gradients = recording
"""


def test_two_workers_then_three_then_one_see_the_samples_of_an_unbroken_run(machine):
    put("net.py", _RECORDER.encode())
    put("mine/model/net.yaml", b"# @package _global_\nimports: [net.py]\nmodel: {name: convolutions}")
    command = (
        *TRAIN,
        "--config-dir=mine",
        "model=net",
        "batch_size=250",
        "lr_steps=[1.5]",
        "data.pad=2",
        "resume=true",
    )

    def run(*more):
        return machine.start(*command, *more, env={"PYTHONPATH": str(REPOSITORY)}).finish()

    run("run_dir=unbroken", "max_steps=50")
    for workers, steps in ((2, 13), (3, 34), (1, 50)):
        output = run("run_dir=run", "dist=local", f"dist.workers={workers}", f"max_steps={steps}")
        assert f"[worker 0] cluster {workers} worker" in output
    seen, expected = (sorted(Path(f"{name}.seen").read_text().splitlines()) for name in ("run", "unbroken"))
    assert len(seen) == 50 * 250
    assert seen == expected
    difference = largest_difference(weights("run"), weights("unbroken"))
    print(f"{difference:.1e}")
    assert difference < 1e-4
    assert not machine.orphans()
