"""The PyTorch engine against the MXNet one."""

import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import train
import zoo
from tests.clusters import TRAIN, summary, weights
from tests.support import board, first, largest_difference, metrics
from tests.train.cluster.cluster_fits import convolutions, margin
from train.config.settings import OPTIMIZERS
from train.engines.loss_scale import LossScale
from zoo import mx
from zoo.data import Augment
from zoo.data.records import mnist
from zoo.diagnostics import doctor
from zoo.formats.params import read_params

ENGINES = "mxnet", "torch"


def focal(logits, labels):
    log_p = mx.sym.pick(logits.log_softmax(), labels)
    return -((1 - log_p.exp()) ** 2) * log_p


@pytest.fixture
def fit(register, digits):
    """Twenty steps, with the rate falling after ten."""
    register(convolutions, input_shape=(1, 28, 28), num_classes=10)

    def run(name="convolutions", data=None, **settings):
        model = zoo.get_model(name, seed=0, **({"batchnorm": True} if name == "convolutions" else {}))
        recipe = {"epochs": 4, "batch_size": 32, "lr": 0.02, "lr_steps": [2], "log_interval": 1}
        return model, train.fit(model, data or first(digits, 160), first(digits, 97), **recipe | settings)

    return run


def state_of(run_dir):
    return read_params(Path(run_dir, "checkpoints/last/training.params"))


def test_twenty_mlp_steps_across_a_change_of_rate(fit):
    (one, expected), (other, result) = (fit("mlp", engine=engine) for engine in ENGINES)
    print(f"{largest_difference(one, other):.1e}")
    assert largest_difference(one, other) < 1e-4 < largest_difference(one, zoo.get_model("mlp", seed=0))
    assert (result["steps"], result["val_loss"]) == (20, pytest.approx(expected["val_loss"], abs=1e-5))


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "nesterov", "warmup_epochs": 1, "weight_decay": 0.05, "no_bias_decay": True},
        {"optimizer": "adamw", "lr": 0.001, "head_lr": 0.004, "weight_decay": 0.1, "freeze": "conv"},
        {"ema_decay": 0.9, "accumulate": 2, "clip_norm": 0.5, "lr_factor": 0},
        {"augment": Augment(mixup=0.4), "label_smoothing": 0.1, "class_weights": list(range(1, 11))},
        {"label_smoothing": 0.1, "class_weights": "balanced", "freeze": "bn", "momentum": 0},
        {"loss": focal, "optimizer": "lars", "lr": 1},
        {"loss": mx.gluon.loss.SoftmaxCELoss()},
    ],
    ids=lambda settings: "-".join(settings),
)
@pytest.mark.thorough
def test_each_part_of_a_recipe_gives_the_same_weights(fit, settings):
    (one, expected), (other, result) = (fit(engine=engine, run_dir=engine, **settings) for engine in ENGINES)
    assert largest_difference(one, other) < 1e-4
    assert result["train_loss"] == pytest.approx(expected["train_loss"], rel=1e-4)
    assert state_of("mxnet").keys() == state_of("torch").keys()


@pytest.mark.parametrize(
    "settings",
    [{}, {"optimizer": "adam", "lr": 0.001, "freeze": "conv", "ema_decay": 0.9}],
    ids=["sgd", "adam"],
)
def test_five_steps_on_one_engine_and_five_on_the_other_match_ten_on_either(fit, settings):
    settings = {"lr_steps": [1.4], "resume": True, **settings}
    unbroken = [fit(engine=engine, run_dir=engine, max_steps=10, **settings)[0] for engine in ENGINES]
    for order in (ENGINES, ENGINES[::-1]):
        for engine, steps in zip(order, (5, 10), strict=True):
            model, _ = fit(engine=engine, run_dir="-".join(order), max_steps=steps, **settings)
        print(f"{max(largest_difference(model, one) for one in unbroken):.1e}")
        assert all(largest_difference(model, one) < 1e-5 for one in unbroken)


def test_a_resumed_run_with_dropout_repeats_bit_for_bit(fit, normed):
    settings = {"engine": "torch", "optimizer": "adam", "lr": 0.001, "resume": True}
    unbroken, _ = fit("normed_net", run_dir="unbroken", **settings)
    for steps in (3, 12, None):
        model, _ = fit("normed_net", run_dir="run", max_steps=steps, **settings)
    assert largest_difference(model, unbroken) == 0


def test_the_curves_show_the_true_gradients(fit):
    for engine in ENGINES:
        fit(engine=engine, run_dir=engine, max_steps=3, clip_norm=0.1)
    one, other = (board(engine).Histograms("gradients/fc_weight")[-1].histogram_value for engine in ENGINES)
    assert (other.min, other.max) == pytest.approx((one.min, one.max), rel=1e-3)


@pytest.mark.thorough
def test_processes_match_mxnets_replicas(fit, digits, capsys):
    """The last batch has one sample, which leaves the second device none."""
    settings = {
        "cpu_replicas": 2,
        "accumulate": 2,
        "metrics": {"margin": margin},
        "loss": mx.gluon.loss.SoftmaxCELoss(),
    }
    results = [fit(data=first(digits, 129), engine=engine, run_dir=engine, **settings) for engine in ENGINES]
    (one, expected), (other, result) = results
    assert "as one of 2 processes joined by gloo" in capsys.readouterr().out
    assert largest_difference(one, other) < 1e-5
    assert [result[key] for key in ("val_samples", "val_margin")] == pytest.approx(
        [97, expected["val_margin"]], rel=1e-4
    )
    assert all(
        np.allclose(state_of("torch")[key], array, atol=1e-5) for key, array in state_of("mxnet").items()
    )


@pytest.mark.thorough
def test_a_killed_device_is_an_error_in_the_script(fit, machine):
    def kill(event):
        for child in psutil.Process().children():
            if event.step == 7 and "device 1" in child.cmdline():
                child.kill()

    with pytest.raises(zoo.ZooError, match="Device 1 was ended by signal 9"):
        fit(
            data=mnist.packed("mnist_sample")[1],
            engine="torch",
            cpu_replicas=2,
            callbacks=[kill],
            run_dir="run",
            checkpoint_interval=5,
        )
    assert (
        fit(data=mnist.packed("mnist_sample")[1], engine="torch", run_dir="run", resume=True, max_steps=9)[1][
            "steps"
        ]
        == 9
    )


@pytest.mark.thorough
def test_torchrun_needs_no_other_setting(machine):
    torchrun = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    )
    output = machine.start(*torchrun, "-m", "train", "max_steps=20", "run_dir=run").finish()
    assert "engine=auto takes PyTorch, since MXNet has no torchrun" in output
    assert output.count("batch 64 = 32 + 32") == 1
    machine.start(*TRAIN, "max_steps=20", "run_dir=alone").finish()
    assert largest_difference(weights("run"), weights("alone")) < 1e-5
    assert not machine.orphans()


@pytest.mark.thorough
def test_torchrun_joins_two_machines_that_share_no_disk(machine):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"
    keys = f"--master-port={machine.port()}", "-m", "train", "max_steps=20", "run_dir=run", "resume=true"
    nodes = [machine.start(*torchrun, f"--node-rank={rank}", *keys, folder=f"node{rank}") for rank in (0, 1)]
    outputs = [node.finish() for node in nodes]
    assert "batch 64 = 32 + 32" in outputs[0]
    assert not Path("node1/run").exists()
    machine.start(*TRAIN, "max_steps=20", "run_dir=alone").finish()
    assert largest_difference(weights("node0/run"), weights("alone")) < 1e-5


@pytest.mark.thorough
def test_the_local_launcher_restarts_it_and_a_signal_saves_it(machine):
    keys = (
        "engine=torch",
        "dist=local",
        "dist.min_workers=1",
        "epochs=1000",
        "checkpoint_interval=10",
        "run_dir=run",
    )
    launcher = machine.start(*TRAIN, *keys)
    position = launcher.wait_for(r"batch 30/").end()
    os.kill(int(re.search(r"worker 1 \((\d+)\)", launcher.output)[1]), signal.SIGKILL)
    launcher.wait_for(r"batch \d+/", launcher.wait_for("resumed after step", position).end())
    launcher.terminate()
    assert "Worker 1 was ended by signal 9" in launcher.finish(-signal.SIGTERM)
    assert summary("run")["stopped_by"] == "signal"
    assert not machine.orphans()


@pytest.mark.thorough
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_learns_like_float32(fit, monkeypatch, precision):
    monkeypatch.setattr("train.engines.base.LossScale", lambda: LossScale(1 << 19))
    (full, expected), (half, result) = (
        fit("mlp", engine="torch", precision=one, run_dir=one, epochs=12, lr_steps=[10])
        for one in ("float32", precision)
    )
    assert result["val_top1"] > expected["val_top1"] - 0.05 > 0.85
    assert largest_difference(full, half) > 1e-5
    assert precision == "bfloat16" or 1 < metrics(precision, "train")[-1]["loss_scale"] < 1 << 19


def test_divergence_names_the_layer(digits):
    model = zoo.get_model("mlp")
    model.params["fc2_weight"][0, 0] = -1e30  # One step's decay makes it infinite.
    with pytest.raises(
        zoo.ZooError, match=r"not finite is fc2 \(FullyConnected, whose fc2_weight is not either"
    ):
        train.fit(model, digits, engine="torch", weight_decay=1e9, lr=1)


def test_the_profile_lists_pytorchs_operators(fit, capsys):
    fit(engine="torch", profile=True)
    assert re.search(r"aten::convolution_backward +2 ", capsys.readouterr().out)


def test_the_doctors_convolution_runs_in_pytorch(monkeypatch):
    doctor.convolve(None, in_pytorch=True)
    monkeypatch.setattr("torch.conv2d", lambda images, kernels: images[..., 1:-1, 1:-1])
    with pytest.raises(zoo.ZooError, match="PyTorch's convolution gives wrong numbers"):
        doctor.convolve(None, in_pytorch=True)


@pytest.mark.thorough
def test_a_failure_to_join_does_not_hang_the_next_run(fit, monkeypatch):
    def refuse(*_arguments, **_options):
        raise RuntimeError("No transport")

    with monkeypatch.context() as patch:
        patch.setattr("torch.distributed.distributed_c10d._new_process_group_helper", refuse)
        with pytest.raises(zoo.ZooError, match="No transport"):
            fit("mlp", engine="torch", cpu_replicas=2)
    assert fit("mlp", engine="torch", cpu_replicas=2, max_steps=1)[1]["steps"] == 1


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_float16_step_that_overflows_leaves_no_trace(fit, monkeypatch, optimizer):
    monkeypatch.setattr("train.engines.base.LossScale", lambda: LossScale(1 << 10))
    settings = {
        "engine": "torch",
        "precision": "float16",
        "optimizer": optimizer,
        "ema_decay": 0.9,
        "lr": 0.001,
    }
    found = []
    for steps in (2, 4):
        model, _ = fit(run_dir="run", resume=True, max_steps=steps, clip_norm=1, **settings)
        found.append(model.params | state_of("run"))
        monkeypatch.setattr(LossScale, "load_state", lambda scale, _: setattr(scale, "value", 1 << 30))
    assert [row["loss_scale"] for row in metrics("run", "train")] == [1 << 10, 1 << 10, 1 << 30, 1 << 29]
    assert [name for name in found[0] if not np.array_equal(found[0][name], found[1][name])] == [
        "loss_scale:state"
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine": "mxnet", "precision": "bfloat16"}, "MXNet has no precision=bfloat16"),
        ({"engine": "torch", "kvstore": "local"}, "belongs to MXNet"),
        ({"engine": "torch", "gpus": 64}, "64 GPUs .* are asked for"),
    ],
)
def test_what_an_engine_lacks_is_refused(fit, settings, message):
    with pytest.raises(zoo.ZooError, match=message):
        fit(**settings)
