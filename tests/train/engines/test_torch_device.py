"""What a step of the PyTorch engine asks of a GPU, checked without one."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import train
import zoo
from tests.meta_device import stand_in_for_gpu
from tests.support import first, largest_difference, sample
from tests.train.cluster.cluster_fits import convolutions
from train.config.settings import OPTIMIZERS, Settings
from train.engines.choice import create_engine
from train.engines.torch.network import Network
from train.objective import Objective
from zoo.data import Batch
from zoo.tasks.task import LossOptions


def engine_and_batch(model, **settings):
    channels, height, width = model.input_shape
    batch = Batch(np.zeros((8, height, width, channels), np.uint8), np.zeros(8, np.int32))
    objective = Objective(
        LossOptions(len(model.classes), smoothing=0.1), class_weights=(1.0,) * len(model.classes)
    )
    settings = Settings(engine="torch", gpus=1, batch_size=8, **settings)
    return create_engine(model, settings, False, objective), batch


def step(engine, batch, number):
    return engine.update(engine.compute_gradients(batch, number, len(batch.labels)), 0.1)


@pytest.mark.parametrize(
    "extras", [{}, {"clip_norm": 1, "ema_decay": 0.9, "accumulate": 2}], ids=["plain", "all"]
)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_an_ordinary_step_stays_on_the_device_and_never_lets_it_idle(
    monkeypatch, normed, precision, optimizer, extras
):
    with stand_in_for_gpu(monkeypatch) as traffic:
        engine, batch = engine_and_batch(normed(), precision=precision, optimizer=optimizer, **extras)
        traffic.waits.clear()
        for number in range(3):
            step(engine, batch, number)
        assert traffic.calls["convolution_backward"]
        assert traffic.waits == traffic.misplaced == []


def test_the_stand_in_notices_waits_and_misplaced_tensors(monkeypatch, normed):
    with stand_in_for_gpu(monkeypatch) as traffic:
        engine, batch = engine_and_batch(normed(), precision="float16")
        traffic.waits.clear()
        figures = step(engine, batch, 0)
        assert "gradient_norm" in figures()
        on_device = torch.ones(1, device="meta")
        on_device.item()
        on_device.cpu()
        on_device * torch.tensor(2.0)
    assert traffic.waits == [
        "an event with no work behind it",
        "_local_scalar_dense",
        "a blocking copy to cpu",
    ]
    assert traffic.misplaced == ["mul"]


def test_a_process_that_drives_a_gpu_copies_with_one_thread(monkeypatch, normed):
    monkeypatch.setattr("zoo.runtime.devices.usable_cores", lambda: 112)
    monkeypatch.setattr("zoo.runtime.devices._MACS_PER_THREAD", 1)
    torch.set_num_threads(2)
    with stand_in_for_gpu(monkeypatch):
        engine_and_batch(normed())
    assert torch.get_num_threads() == 1


def test_the_update_of_a_deep_model_takes_a_few_calls(monkeypatch):
    model = zoo.get_model("resnet18_v2", input_shape=(3, 64, 64), num_classes=4)
    with stand_in_for_gpu(monkeypatch) as traffic:
        engine, batch = engine_and_batch(model, precision="float16", ema_decay=0.9, no_bias_decay=True)
        forward = engine.compute_gradients(batch, 0, 8)
        traffic.calls.clear()
        engine.update(forward, 0.1)
    assert traffic.calls.total() < 30 < len(model.params)


class Layouts(TorchDispatchMode):
    """For each convolution, forward and backward, whether its channels are last in memory."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("convolution", "convolution_backward"):
            self.found.append(args[0].stride(1) == 1 or args[0].shape[2:] == (1, 1))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    "name",
    sample(
        [
            "shufflenet_v1",
            "shufflenet_v2",
            "resnet18_v2",
            "resnet18_v1b",
            "darknet53",
            "gluoncv:mobilenetv3_small",
        ],
        *("resnet18_v1b", "darknet53", "gluoncv:mobilenetv3_small"),
    ),
)
def test_every_convolution_gets_its_channels_last(name):
    model = zoo.get_model(name, input_shape=(3, 64, 64), num_classes=4)
    network = Network(model, False, "float32").train()
    with Layouts() as layouts:
        network(torch.zeros((2, 64, 64, 3), dtype=torch.uint8)).sum().backward()
    assert len(layouts.found) > 20
    assert all(layouts.found), f"{sum(layouts.found)} of {len(layouts.found)}"


def test_a_shuffle_gives_the_same_values_in_either_layout():
    model = zoo.get_model("shufflenet_v2", input_shape=(3, 64, 64), num_classes=4, seed=0)
    images = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), np.uint8)
    logits = Network(model, False, "float32").eval()(torch.from_numpy(images)).detach().numpy()
    expected = model(model.preprocess.normalize(images))
    assert np.abs(logits - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.thorough
def test_inductor_compiles_once_though_the_last_batch_is_short(register, digits):
    from torch._dynamo.utils import counters
    from torch._inductor import metrics

    register(convolutions, input_shape=(1, 28, 28), num_classes=10)
    eager, compiled = (zoo.get_model("convolutions", seed=0, batchnorm=True) for _ in range(2))
    recipe = {"engine": "torch", "epochs": 2, "batch_size": 32, "lr": 0.02}
    train.fit(eager, first(digits, 75), first(digits, 41), **recipe)
    torch.compiler.reset()
    counters.clear()
    metrics.reset()
    train.fit(compiled, first(digits, 75), first(digits, 41), compile=True, **recipe)
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["graph_break"]
    assert metrics.generated_kernel_count > 0
    assert largest_difference(eager, compiled) < 1e-4
