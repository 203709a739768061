"""How a teacher and a frozen backbone run on a GPU, checked without one."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import zoo
from tests.meta_device import stand_in_for_gpu
from tests.support import first, randomize, relative_error
from train.config import DataConfig
from train.config.settings import Settings
from train.engines.inference import Inference
from train.engines.torch import inference as on_pytorch
from train.plan import make_plan
from train.plan.job import Job
from train.run.cached_features import CachedFeatures
from train.run.loaders import training_data
from zoo import mx
from zoo.cluster.team import ALONE
from zoo.data.augment import UNCHANGED
from zoo.runtime.pytorch import Device

# Only the last batch has nothing queued behind it.
LAST_BATCH_ONLY = ["an event with no work behind it"]


def plan_for_gpu(model, data, teacher=None, **settings):
    job = Job(
        model=model,
        train_data=data,
        val_data=None,
        data=DataConfig(),
        settings=Settings(engine="torch", gpus=1, batch_size=8, precision="float16", **settings),
        config={},
        augment=UNCHANGED,
        teacher=teacher,
    )
    return make_plan(job, is_alone=True)


@pytest.mark.parametrize("side", [28, 32])
def test_a_teacher_gets_bytes_and_works_one_batch_ahead(side, monkeypatch, normed, digits):
    teacher = zoo.get_model("lenet", input_shape=(1, side, side))
    plan = plan_for_gpu(normed(), first(digits, 24), teacher)
    with stand_in_for_gpu(monkeypatch) as traffic:
        loader = training_data(plan, ALONE)
        traffic.waits.clear()
        traffic.uploads.clear()
        assert [batch.labels.shape for batch in loader.epoch(0)] == [(8, 11)] * 3
    assert traffic.uploads == [(torch.uint8, (8, 28, 28, 1))] * 3
    assert (traffic.waits, traffic.misplaced) == (LAST_BATCH_ONLY, [])


def test_a_frozen_backbone_gets_bytes_and_works_one_batch_ahead(monkeypatch, normed, digits):
    plan = plan_for_gpu(normed(), first(digits, 300), freeze="backbone")
    to_train = zoo.Model(plan.training_symbol, plan.model.params, plan.model.card)
    with stand_in_for_gpu(monkeypatch) as traffic:
        cache = CachedFeatures(to_train, plan, ALONE)
        traffic.waits.clear()
        traffic.uploads.clear()
        cache.compute(is_stopped=lambda: False)
    assert traffic.uploads == [(torch.uint8, (count, 28, 28, 1)) for count in (128, 128, 44)]
    assert (traffic.waits, traffic.misplaced) == (LAST_BATCH_ONLY, [])


@pytest.fixture
def _cpu_as_gpu(monkeypatch):
    monkeypatch.setattr(on_pytorch, "Device", lambda _gpu: Device())
    monkeypatch.setattr("train.engines.mxnet.inference.gpu_contexts", lambda _ids: [mx.cpu()])


def teacher_and_images(shape=(24, 20, 3), interpolation="bilinear"):
    teacher = randomize(zoo.get_model("lenet", input_shape=(3, 24, 20), seed=0))
    teacher.preprocess = replace(teacher.preprocess, channel_order="bgr", interpolation=interpolation)
    return teacher, np.random.default_rng(0).integers(64, 192, (5, *shape), np.uint8)


@pytest.mark.usefixtures("_cpu_as_gpu")
@pytest.mark.parametrize("engine", ["mxnet", "torch"])
@pytest.mark.parametrize(
    ("shape", "interpolation", "bound"),
    [
        ((24, 20, 3), "bilinear", 1e-5),
        ((40, 31, 3), "bilinear", 0.02),
        ((16, 16, 3), "bicubic", 0.02),
        ((16, 16, 3), "lanczos", 1e-5),
        ((16, 16, 1), "bilinear", 1e-5),
    ],
)
def test_the_devices_path_computes_what_the_hosts_does(engine, shape, interpolation, bound):
    teacher, images = teacher_and_images(shape, interpolation)
    expected = Inference(teacher, Settings(), False, 2).queue(images)()
    found = Inference(teacher, Settings(engine=engine, gpus=1), False, 2).queue(images)()
    assert relative_error(found, expected) < bound


@pytest.mark.usefixtures("_cpu_as_gpu")
@pytest.mark.parametrize("engine", ["mxnet", "torch"])
def test_floats_are_taken_as_they_are(engine):
    teacher, images = teacher_and_images()
    floats = teacher.preprocess.normalize(images)
    found = Inference(teacher, Settings(engine=engine, gpus=1), True, 2).queue(floats)()
    assert relative_error(found, teacher(floats)) < 1e-5


@pytest.mark.usefixtures("_cpu_as_gpu")
@pytest.mark.parametrize(("factor", "least", "most"), [(1, 1e-5, 0.01), (1e6, 0, 1e-5)])
def test_it_runs_in_float16_unless_that_overflows(factor, least, most):
    teacher, images = teacher_and_images()
    teacher.params[teacher.symbol.list_arguments()[1]] *= factor
    inference = Inference(teacher, Settings(engine="torch", gpus=1, precision="float16"), False, 2)
    for fetch in [inference.queue(images) for _ in range(2)]:
        assert least <= relative_error(fetch(), teacher(teacher.preprocess.normalize(images))) < most
