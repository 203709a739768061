import csv
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve

import train
import zoo
from tests.support import encoded, largest_difference, put, train_command, write_with_mxnet, zoo_command
from train.config.settings import Settings
from train.engines.choice import create_engine
from train.objective import Objective
from zoo.data import Augment, Batch
from zoo.tasks import TASKS
from zoo.tasks.task import LossOptions

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@pytest.fixture(scope="module")
def pairs(digits):
    """300 pictures of two digits side by side, and their flags."""
    images, labels = digits
    flags = np.maximum(np.eye(10)[labels[:300]], np.eye(10)[labels[300:600]]).astype(np.float32)
    return np.concatenate([images[:300], images[300:600]], axis=2), flags


def mlp():
    return zoo.get_model("mlp", input_shape=(1, 28, 56), seed=0)


def write_table(pairs):
    rows = ["file,labels"]
    for number, (image, flags) in enumerate(zip(*pairs, strict=True)):
        put(f"images/{number}.png", encoded(image[..., 0]))
        rows.append(f'images/{number}.png,"{",".join(NAMES[label] for label in np.flatnonzero(flags))}"')
    return put("labels.csv", "\n".join(rows).encode())


@pytest.mark.parametrize("engine", ["mxnet", "torch"])
@pytest.mark.parametrize("weights", [(), tuple(np.linspace(0.5, 3, 10))], ids=["plain", "weighted"])
def test_the_loss_and_gradients_are_pytorchs(engine, weights, pairs):
    model, batch = mlp(), Batch(pairs[0][:16], pairs[1][:16])
    settings = Settings(engine=engine, batch_size=16)
    ours = create_engine(model, settings, False, Objective(LossOptions(10), TASKS["multi_label"], weights))
    forward = ours.compute_gradients(batch, 0, 16)
    module = model.to_torch()
    logits = module(torch.from_numpy(model.preprocess.normalize(batch.images)))
    loss = torch.nn.functional.binary_cross_entropy_with_logits(
        logits, torch.from_numpy(batch.labels), pos_weight=torch.tensor(weights).float() if weights else None
    )
    loss.backward()
    assert forward.loss / 16 == pytest.approx(loss.item(), rel=1e-5)
    gradients = ours.gradients(forward)
    for name, parameter in module.named_parameters():
        np.testing.assert_allclose(gradients[name], parameter.grad.numpy(), rtol=1e-4, atol=1e-7)


@given(st.integers(0, 1 << 30), st.integers(2, 40), st.integers(0, 2))
def test_average_precision_and_thresholds_agree_with_scikit_learn(seed, count, decimals):
    generator = np.random.default_rng(seed)
    flags = generator.random((count, 3)) < 0.4
    flags[0], flags[1] = True, False
    logits = (generator.normal(size=(count, 3)) + flags).round(decimals)  # With ties
    expected = average_precision_score(flags, logits, average=None)
    card = zoo.card.Card(name="net", input_shape=(1, 1, 1), classes="abc", preprocess=zoo.Preprocess())
    metrics = TASKS["multi_label"].new_metrics(card)
    metrics.add(np.arange(count), logits, flags)
    metrics.tune()
    assert list(metrics.evaluation({}).per_class.values()) == pytest.approx(expected)
    is_given = 1 / (1 + np.exp(-logits)) >= metrics.card.thresholds
    for column in range(3):
        precision, recall, _ = precision_recall_curve(flags[:, column], logits[:, column])
        best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-9))
        assert f1_score(flags[:, column], is_given[:, column]) == pytest.approx(best)


@pytest.mark.thorough
def test_from_a_table_to_an_export_without_a_flag(pairs):
    zoo_command("pack", write_table(pairs), "-o", "set", "--multi-label", "--val-fraction", 0.2)
    arguments = "data=records data.train=set_train.rec data.val=set_val.rec optimizer=adam lr=0.003 epochs=12"
    output, summary = train_command(*arguments.split())
    assert "with validation mAP" in output
    assert "by average precision" in output
    model, result = zoo.import_model("run"), zoo_command("evaluate", "run", "--json")
    assert summary["best_val_map"] == pytest.approx(result["map"], abs=1e-4)
    assert result["map"] > 0.6
    assert len(set(model.thresholds)) == 10
    last = zoo_command("evaluate", "run/checkpoints/last", "--json")
    assert last["exact_match"] == summary["val_exact_match"]

    zoo_command("predict", "run", "images", "--csv", "all.csv")
    rows = {row["file"]: row for row in csv.DictReader(Path("all.csv").read_text("utf-8-sig").splitlines())}
    chances = torch.sigmoid(torch.from_numpy(model(pairs[0]))).numpy()
    for number, is_given in enumerate(chances >= model.thresholds):
        assert set(rows[f"images/{number}.png"]["label"].split(",")) - {""} == set(
            np.array(model.classes)[is_given]
        )

    model.export("net.onnx")
    metadata = onnxruntime.InferenceSession("net.onnx").get_modelmeta().custom_metadata_map
    assert any(
        json.loads(text).get("thresholds") == model.thresholds for text in metadata.values() if text[0] == "{"
    )
    assert zoo.import_model("net.onnx").thresholds == model.thresholds


@pytest.mark.thorough
@pytest.mark.parametrize("settings", [{"engine": "mxnet", "cpu_replicas": 2}, {"engine": "torch"}], ids=str)
def test_a_resumed_run_has_the_same_weights_and_thresholds(settings, pairs):
    settings |= {"epochs": 2, "batch_size": 50, "augment": Augment(mixup=0.3), "class_weights": "balanced"}
    unbroken = mlp()
    expected = train.fit(unbroken, pairs, pairs, **settings)
    for max_steps in (4, None, None):
        resumed = mlp()
        summary = train.fit(
            resumed, pairs, pairs, run_dir="run", resume=True, max_steps=max_steps, **settings
        )
    assert largest_difference(unbroken, resumed) == 0
    assert resumed.thresholds == unbroken.thresholds == zoo.import_model("run/checkpoints/last").thresholds
    assert summary["val_map"] == expected["val_map"]
    assert summary["val_map"] == pytest.approx(average_precision_score(pairs[1], resumed(pairs[0])), abs=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["mxnet", "torch"])
def test_two_workers_find_what_one_does(engine, pairs):
    common = [
        "data=folder",
        f"data.root={write_table(pairs)}",
        "data.multi_label=true",
        "epochs=2",
        f"engine={engine}",
    ]
    _, alone = train_command(*common, run_dir="alone")
    _, team = train_command(*common, "dist=local", "dist.workers=2", run_dir="team")
    assert team["val_map"] == pytest.approx(alone["val_map"], abs=1e-3)
    assert zoo.import_model("team").thresholds == pytest.approx(
        zoo.import_model("alone").thresholds, abs=1e-3
    )


def test_im2recs_label_arrays_are_flags_or_on_request_class_numbers(pairs):
    files = [encoded(image[..., 0]) for image in pairs[0]]
    numbers = [np.append(np.flatnonzero(row), [-1, -1])[:3] for row in pairs[1]]
    write_with_mxnet("flags.rec", list(zip(pairs[1], files, strict=True)))
    write_with_mxnet("numbers.rec", list(zip(numbers, files, strict=True)))
    models = [mlp() for _ in range(3)]
    train.fit(models[0], pairs, pairs, epochs=1)
    train.fit(models[1], "flags.rec", "flags.rec", epochs=1)
    train.fit(models[2], "numbers.rec", "numbers.rec", epochs=1, multi_label=True)
    assert [largest_difference(models[0], model) for model in models[1:]] == [0, 0]
    assert models[0].evaluate("numbers.rec").map == models[0].evaluate(pairs).map


def test_a_run_on_the_first_label_alone_resumes_as_it_began(pairs):
    write_with_mxnet("a.rec", [(flags, encoded(image[..., 0])) for image, flags in zip(*pairs, strict=True)])
    train.fit(mlp(), "a.rec", multi_label=False, epochs=1, max_steps=2, run_dir="run")
    assert "train_top1" in train.fit(mlp(), "a.rec", epochs=1, run_dir="run", resume=True)


def test_what_does_not_fit_the_task_is_refused_and_changes_nothing(pairs):
    model = mlp()
    for settings, message in [
        ({"balanced": True}, "class_weights=balanced"),
        ({"metrics": {"map": lambda *_: 0}}, "has a score named 'map'"),
        ({"loss": lambda logits, labels: zoo.mx.sym.pick(logits, labels)}, "a 0 or 1 for each class"),
    ]:
        with pytest.raises(zoo.ZooError, match=message):
            train.fit(model, pairs, **settings)
    assert model.thresholds is None


def test_training_on_one_label_each_takes_the_thresholds_away(pairs):
    model = mlp()
    model.thresholds = 0.3
    train.fit(model, (pairs[0], pairs[1].argmax(axis=1)), epochs=1, multi_label=False)
    assert model.thresholds is None
