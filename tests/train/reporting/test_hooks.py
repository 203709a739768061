"""A loss, metrics and callbacks of the user's own."""

import numpy as np
import pytest

import train
import zoo
from tests.support import board, first, largest_difference, metrics
from zoo import mx


@pytest.fixture
def fit(digits):
    def run(**settings):
        model = zoo.get_model("mlp", seed=0)
        return model, train.fit(model, first(digits, 150), first(digits, 103), **{"epochs": 2} | settings)

    return run


def squared_error(logits, labels):
    return mx.sym.sum(mx.sym.square(logits - mx.sym.one_hot(labels, 10)), axis=1)


def test_a_gluon_loss_trains_like_the_built_in_one_and_resumes(fit):
    for max_steps in (2, None):
        model, _ = fit(loss=mx.gluon.loss.SoftmaxCELoss(), run_dir="run", resume=True, max_steps=max_steps)
    assert largest_difference(model, fit(calibrate=False)[0]) < 1e-6
    with pytest.raises(zoo.ZooError, match="loss: was"):
        fit(loss=squared_error, run_dir="run", resume=True)


def test_an_own_loss_is_minimised_and_reported(fit, digits):
    start, (images, labels) = zoo.get_model("mlp", seed=0), first(digits, 150)
    fit(loss=squared_error, run_dir="run", batch_size=150, epochs=20, lr=0.01, cpu_replicas=2)
    losses = [one["loss"] for one in metrics("run", "train")]
    errors = start(start.preprocess.normalize(images)) - np.eye(10)[labels]
    assert losses[0] == pytest.approx((errors**2).sum(axis=1).mean(), rel=1e-5)
    assert losses[-1] < losses[0] / 2


def test_metrics_are_exact_over_uneven_batches(fit, digits):
    own = {
        "right": lambda logits, labels: logits.argmax(1) == labels,
        "label": lambda _, labels: labels.mean(),
    }
    _, summary = fit(metrics=own, run_dir="run")
    assert (summary["val_right"], summary["train_right"]) == pytest.approx(
        (summary["val_top1"], summary["train_top1"])
    )
    assert board("run").Scalars("val/label")[-1].value == pytest.approx(digits[1][:103].mean())


def test_callbacks_see_each_step_and_can_stop_the_run(fit):
    def watch(event):
        seen.append((event.kind, event.step, event.epoch))
        if event.step == 4:
            models.append(event.model())
            event.stop()

    seen, models = [], []
    _, summary = fit(callbacks=[watch], calibrate=False)
    assert seen == [
        *(("step", n, 1) for n in (1, 2, 3)),
        ("validation", 3, 1),
        ("step", 4, 2),
        ("validation", 4, 2),
    ]
    assert (summary["stopped_by"], summary["finished"]) == ("callback", False)
    assert largest_difference(models[0], fit(max_steps=4, calibrate=False)[0]) == 0


@pytest.mark.parametrize("kind", ["callback", "metric"])
def test_a_failure_in_the_users_code_loses_no_step(kind, normed, digits, capsys):
    def fail(*_):
        calls.append(1)
        return 1 / (5 - len(calls))

    def fit(**settings):
        model = normed()
        train.fit(model, digits, epochs=1, **settings)
        return model

    calls = []
    with pytest.raises(ZeroDivisionError):
        fit(run_dir="run", **({"callbacks": [fail]} if kind == "callback" else {"metrics": {"a": fail}}))
    assert largest_difference(fit(run_dir="run", resume=True), fit()) == 0
    assert "resumed after step 5" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"loss": lambda logits, labels: mx.sym.sum(squared_error(logits, labels))},
            "one value for each sample",
        ),
        ({"loss": lambda logits, labels: logits.asnumpy()}, "Write it with mx.sym"),
        ({"loss": lambda logits, labels: logits - labels}, "The labels are class numbers"),
        ({"loss": squared_error, "label_smoothing": 0.1}, "built-in loss"),
        ({"metrics": [len]}, "must be a dict"),
        ({"metrics": {"loss": max}}, "cannot be named 'loss'"),
        ({"metrics": {"a": lambda logits, _: logits}}, "a number for each sample"),
        ({"callbacks": print}, "list of functions"),
    ],
)
def test_mistakes_are_explained(settings, message, fit):
    with pytest.raises(zoo.ZooError, match=message):
        fit(**settings)
