"""Temperature scaling and the intervals, on simulated logits whose truth is known and in real runs."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from scipy.optimize import minimize_scalar
from scipy.special import softmax
from torch.nn.functional import binary_cross_entropy_with_logits

import train
import zoo
from tests.support import cross_entropy, first, largest_difference, noise, randomize, relative_error
from zoo import mx
from zoo.card import Card, Preprocess, numbered
from zoo.model.calibration import calibrated, scaling_weights
from zoo.tasks import TASKS
from zoo.tasks.figures import calibration, calibration_error
from zoo.tasks.temperature import TEMPERATURES, fit_temperature, losses_at


def calibrated_logits(generator, images, classes=6, separation=2.0, shares=None):
    """Draw each class from a Gaussian. These logits are then the true log-odds, if the shares are equal."""
    labels = generator.choice(classes, images, p=shares)
    points = generator.normal(size=(images, classes)) + separation * np.eye(classes)[labels]
    return (separation * points).astype(np.float32), labels


def curves(logits, labels, task="classification"):
    return TASKS[task].losses_by_temperature(logits, labels, TEMPERATURES)


def errors_before_and_after(factors):
    """Give the mean calibration error on new images, of models that are calibrated on 30."""
    generator, errors = np.random.default_rng(0), []
    new_logits, new_labels = calibrated_logits(generator, 3000)
    are_right = new_logits.argmax(axis=1) == new_labels
    for factor in factors:
        logits, labels = calibrated_logits(generator, 30)
        for temperature in (1, fit_temperature(curves(logits * factor, labels))):
            stated = softmax(new_logits * factor / temperature, axis=1).max(axis=1)
            errors.append(calibration_error(calibration([(stated, are_right)])))
    return np.reshape(errors, (-1, 2)).mean(axis=0)


def test_30_images_do_a_nearly_calibrated_model_no_harm():
    before, after = errors_before_and_after(np.geomspace(0.8, 1.25, 100).tolist())
    assert after < before


@pytest.mark.parametrize("factor", [0.3, 3])
def test_30_images_halve_a_large_error(factor):
    before, after = errors_before_and_after([factor] * 30)
    assert after < before / 2


@pytest.mark.parametrize("images", [15, 40])
@pytest.mark.parametrize("margin", [0.5, 2, 4, 12])
def test_a_set_without_mistakes_does_not_make_a_model_certain(images, margin):
    logits, labels = np.tile(np.float32([margin, 0, 0]), (images, 1)), np.zeros(images, int)
    after = softmax(logits[0] / fit_temperature(curves(logits, labels)))[0]
    assert after <= max(softmax(logits[0])[0], math.exp(-1 / images))


def test_a_large_set_gets_the_temperature_of_the_lowest_loss():
    logits, labels = calibrated_logits(np.random.default_rng(0), 5000, classes=50, separation=3)
    logits *= 1.7
    expected = minimize_scalar(lambda one: cross_entropy(logits / one, labels), bounds=(0.5, 4))
    losses = curves(logits, labels)
    assert fit_temperature(losses) == pytest.approx(expected.x, rel=0.005)
    assert losses_at(losses, expected.x).mean() == pytest.approx(expected.fun, rel=1e-5)
    losses[0] = np.nan
    assert fit_temperature(losses) == 1


@pytest.mark.parametrize("task", TASKS)
def test_the_intervals_hold_the_true_scores(task):
    generator = np.random.default_rng(0)
    card = Card(name="", input_shape=(1, 1, 1), classes=numbered(4), preprocess=Preprocess())

    def estimates(images):
        logits, labels = calibrated_logits(generator, images, 4, shares=[0.5, 0.25, 0.15, 0.1])
        if task == "multi_label":
            logits, labels = logits - 3, np.eye(4)[labels]
        record = TASKS[task].new_metrics(card)
        record.add(np.arange(images), logits, labels)
        return record.evaluation({}).estimates()

    truth, small_sets = estimates(50_000), [estimates(60) for _ in range(300)]
    for name in truth.keys() - {"top5"}:
        lows, highs = np.transpose([one[name].interval for one in small_sets])
        coverage = np.mean((lows <= truth[name].value) & (truth[name].value <= highs))
        assert 0.9 < coverage < 0.995, name


def dense(x, name):
    return mx.sym.FullyConnected(x, name=name, num_hidden=3)


HEADS = {
    "pooled": lambda x: mx.sym.Pooling(
        mx.sym.Convolution(x, name="a", kernel=(1, 1), num_filter=3).relu(), global_pool=True, pool_type="avg"
    ).flatten(),
    "distilled": lambda x: (dense(x, "a") + dense(x, "b")) / 2,
    "normed": lambda x: mx.sym.BatchNorm(dense(x, "a"), name="b", fix_gamma=False),
    "bounded": lambda x: dense(x, "a").tanh() * 5,
    "shifted": lambda x: mx.sym.BatchNorm(dense(x, "a"), name="b", fix_gamma=True),
}


@pytest.mark.parametrize("head", HEADS)
def test_a_head_takes_a_temperature_exactly_or_not_at_all(head, register):
    @register(input_shape=(3, 4, 4), num_classes=3)
    def net(data, num_classes):
        return HEADS[head](data)

    model = randomize(zoo.get_model("net", seed=0))
    if head in ("bounded", "shifted"):
        assert not scaling_weights(model.symbol, model.card)
        return
    cooled = zoo.Model(
        model.symbol, *calibrated(model.symbol, model.params, replace(model.card, temperature=2.5))
    )
    assert relative_error(cooled(noise(model)), model(noise(model)) / 2.5) < 1e-5


def trained(data, val, classes=10, **settings):
    model = zoo.get_model("mlp", num_classes=classes, seed=0)
    return model, train.fit(model, data, val, **{"epochs": 2, "label_smoothing": 0.3} | settings)


def test_every_form_of_the_model_is_calibrated_and_training_is_not(digits, capsys):
    images, labels = val = digits[0][600:], digits[1][600:]
    plain, of_plain = trained(first(digits, 600), val, calibrate=False)
    events = []
    for max_steps in (13, None):
        model, summary = trained(
            first(digits, 600),
            val,
            run_dir="run",
            resume=True,
            max_steps=max_steps,
            callbacks=[lambda event: event.kind == "validation" and events.append(event.model())],
        )
    temperature = summary["temperature"]
    assert f"temperature of {temperature:.3g}" in capsys.readouterr().out
    assert temperature < 0.6 < of_plain["temperature"] == 1
    assert summary["val_loss"] == pytest.approx(cross_entropy(model(images), labels), rel=1e-5)
    assert summary["val_loss"] < of_plain["val_loss"] - 0.1
    assert (summary["val_top1"], summary["train_loss"]) == (of_plain["val_top1"], of_plain["train_loss"])

    expected, last = plain(images) / temperature, zoo.import_model("run/checkpoints/last")
    last.classes = list("abcdefghij")
    last.save("run/checkpoints/last")
    model.save("saved")
    for one in (model, events[-1], *map(zoo.import_model, ("run", "run/checkpoints/last", "saved"))):
        assert relative_error(one(images), expected) < 1e-5
    last.export("net.onnx")
    (exported,) = onnxruntime.InferenceSession("net.onnx").run(
        None, {"data": last.preprocess.normalize(images)}
    )
    assert relative_error(exported, expected) < 1e-5

    again, _ = trained(first(digits, 600), val, run_dir="run", resume=True)
    assert largest_difference(again, model) == 0
    card = Path("run/checkpoints/last/model.json")
    card.write_text(json.dumps(json.loads(card.read_text()) | {"temperature": 0}))
    with pytest.raises(zoo.ZooError, match="temperature must be a number above 0"):
        zoo.import_model(card.parent)


@pytest.mark.thorough
def test_a_multi_label_model_gives_the_same_answers_when_it_is_calibrated(digits):
    images, labels = first(digits, 300)
    flags = np.stack([labels % 2, labels > 4, labels % 3 == 0], axis=1).astype(np.float32)
    data = images, flags
    (plain, _), (model, summary) = (
        trained(data, data, 3, multi_label=True, calibrate=one, lr=0.2) for one in (False, True)
    )
    assert summary["temperature"] < 0.9
    answers = [[[one.index for one in image] for image in each.predict(images)] for each in (plain, model)]
    assert answers[0] == answers[1]
    loss = binary_cross_entropy_with_logits(torch.tensor(model(images)), torch.tensor(flags))
    assert summary["val_loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    "settings", [{"loss": lambda logits, labels: -logits.pick(labels)}, {"freeze": "fc"}]
)
def test_a_users_loss_and_a_frozen_head_are_left_alone(settings, digits):
    data = first(digits, 64)
    assert trained(data, data, label_smoothing=0, **settings)[1]["temperature"] == 1
