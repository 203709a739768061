from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

import train
import zoo
from tests.support import but_the_slowest, first, largest_difference, randomize, train_command
from train.config.settings import Settings
from train.engines.choice import create_engine
from train.engines.inference import Inference
from train.objective import Objective
from train.objective.teacher import Distillation, DistillationLoader, Teacher
from train.plan.objective import distillation_from
from zoo.data import Augment, Batch, Loader
from zoo.data.datasets import open_dataset
from zoo.tasks import TASKS
from zoo.tasks.task import LossOptions


def student():
    return zoo.get_model("mlp", seed=0, widths=[16])


@pytest.fixture(scope="module")
def wise(digits, tmp_path_factory):
    model = zoo.get_model("mlp", seed=1)
    train.fit(model, digits, epochs=4, run_dir=tmp_path_factory.mktemp("wise"))
    return model


@pytest.mark.parametrize("engine", ["mxnet", "torch"])
@pytest.mark.parametrize("is_multi_label", [False, True])
def test_the_loss_and_gradients_are_pytorchs(engine, is_multi_label, digits):
    model, (images, labels) = student(), first(digits, 16)
    taught = np.random.default_rng(0).normal(0, 5, (16, 10)).astype(np.float32)
    own = np.eye(10, dtype=np.float32)[labels] if is_multi_label else labels
    task = TASKS["multi_label" if is_multi_label else "classification"]
    objective = Objective(LossOptions(10), task, distillation=Distillation(None, tuple(range(10)), 0.7, 3))
    ours = create_engine(model, Settings(engine=engine, batch_size=16), False, objective)
    forward = ours.compute_gradients(Batch(images, np.column_stack([own, taught]).astype(np.float32)), 0, 16)

    module, own, softened = model.to_torch(), torch.from_numpy(own), torch.from_numpy(taught) / 3
    logits = module(torch.from_numpy(model.preprocess.normalize(images)))
    if is_multi_label:
        hard = functional.binary_cross_entropy_with_logits(logits, own)
        sides = [torch.distributions.Bernoulli(logits=one) for one in (softened, logits / 3)]
        soft = torch.distributions.kl_divergence(*sides).mean()
    else:
        hard = functional.cross_entropy(logits, own.long())
        soft = functional.kl_div((logits / 3).log_softmax(1), softened.softmax(1), reduction="batchmean")
    loss = 0.3 * hard + 0.7 * 9 * soft
    loss.backward()
    assert forward.loss / 16 == pytest.approx(loss.item(), rel=1e-5)
    gradients = ours.gradients(forward)
    for name, parameter in module.named_parameters():
        np.testing.assert_allclose(gradients[name], parameter.grad.numpy(), rtol=1e-3, atol=1e-6)


def test_the_teacher_sees_the_students_crop_in_its_own_way(digits):
    teacher, model = (
        randomize(zoo.get_model("lenet", input_shape=(3, 40, 36), num_classes=12, seed=0)),
        student(),
    )
    teacher.preprocess = replace(teacher.preprocess, crop_fraction=0.5, channel_order="bgr")
    teacher.classes, model.classes = list("lkjihgfedcba"), list("abcdefghij")
    source, options = open_dataset(first(digits, 8)), {"augment": Augment(erase=1), "shuffle": True}
    (plain,) = Loader(source, **options)
    distillation = distillation_from(teacher, model.card, source, Settings(), trusts_order=False)
    on_cpu = Teacher(distillation, Inference(teacher, Settings(), False, images_at_once=3).queue)
    (taught,) = DistillationLoader(source, teacher=on_cpu, **options)
    larger = [
        Image.fromarray(one[..., 0]).convert("RGB").resize((36, 40), Image.BILINEAR) for one in plain.images
    ]
    expected = teacher(teacher.preprocess.normalize(np.stack(larger)))[:, :1:-1]
    np.testing.assert_array_equal(taught.images, plain.images)
    np.testing.assert_array_equal(taught.labels[:, 0], plain.labels)
    np.testing.assert_allclose(taught.labels[:, 1:], expected, atol=1e-5)


def test_a_student_learns_from_the_teacher_alone_and_is_scored_on_the_labels(wise, digits):
    wrong, seen = (digits[0], (digits[1] + 1) % 10), []

    def note(logits, labels):
        seen.append((labels.shape, labels.dtype))
        return 0

    settings = {"teacher_weight": 1, "epochs": 4, "lr": 0.02, "batch_size": 50, "metrics": {"note": note}}
    summary = train.fit(student(), wrong, digits, teacher=wise, **settings)
    assert summary["val_top1"] > 0.8 > 0.1 > summary["train_top1"]
    assert set(seen) == {((50,), np.dtype(np.int32)), ((1000,), np.dtype(np.int32))}


@pytest.mark.parametrize("settings", [{"engine": "mxnet", "cpu_replicas": 2}, {"engine": "torch"}], ids=str)
def test_a_run_resumes_exactly_and_only_with_its_teacher(settings, wise, digits):
    settings |= {"epochs": 2, "lr": 0.01, "augment": Augment(cutmix=1), "label_smoothing": 0.1}
    unbroken, data = student(), first(digits, 200)
    train.fit(unbroken, data, teacher=wise, **settings)
    wise.save("wise")
    settings |= {"run_dir": "run", "resume": True}
    train.fit(student(), data, teacher=wise, max_steps=3, **settings)
    for other in (None, zoo.get_model("mlp", seed=5)):
        with pytest.raises(zoo.ZooError, match="loss: was cross-entropy, with the teacher mlp"):
            train.fit(student(), data, teacher=other, **settings)
    resumed = student()
    train.fit(resumed, data, teacher="wise", **settings)
    assert largest_difference(unbroken, resumed) == 0


@pytest.mark.thorough
@pytest.mark.parametrize("engine", but_the_slowest(["mxnet", "torch"], "torch"))
def test_two_workers_learn_as_one_does(engine, wise):
    wise.save("the (wise)")
    common = ["teacher=the (wise)", "max_steps=10", "lr=0.01", f"engine={engine}"]
    output, _ = train_command(*common, run_dir="alone")
    train_command(*common, "dist=local", "dist.workers=2", run_dir="team")
    assert "for 90% of the loss" in output
    assert largest_difference(zoo.import_model("alone"), zoo.import_model("team")) < 1e-4


def test_a_teacher_that_does_not_fit_is_refused(wise, digits):
    named, flagged, model = zoo.get_model("mlp"), zoo.get_model("mlp"), student()
    named.classes, model.classes, flagged.thresholds = list("aklmnopqrs"), list("abcdefghij"), 0.5
    floats = wise.preprocess.normalize(digits[0]), digits[1]
    for data, settings, message in [
        (digits, {"teacher": zoo.get_model("mlp", num_classes=5)}, "has 5 classes, and the student 10"),
        (digits, {"teacher": named}, "does not know b, c"),
        (digits, {"teacher": flagged}, "is multi_label, and that of the data is classification"),
        (digits, {"teacher": wise, "multi_label": True}, "give it thresholds"),
        (floats, {"teacher": zoo.get_model("mlp", input_shape=(1, 32, 32))}, "Pass uint8 pixels"),
        (digits, {"teacher": "nowhere/"}, "The teacher cannot be opened"),
        (digits, {"teacher_temperature": 2}, "need teacher=MODEL"),
        (digits, {"teacher": wise, "teacher_weight": 1.5}, "at most 1"),
    ]:
        with pytest.raises(zoo.ZooError, match=message):
            train.fit(model, data, **settings)
