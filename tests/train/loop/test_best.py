"""Which checkpoint is best: in simulated runs whose true accuracy is known, and in real ones."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest, norm
from sklearn.metrics import balanced_accuracy_score, f1_score

import train
import zoo
from tests.support import cross_entropy, first, metrics, train_command, train_refusal, zoo_command
from train.loop.best import next_best
from train.reporting.observers import Validation
from zoo.tasks.figures import interval_of_mean, wilson_interval

RISING = [0.6, 0.68, 0.72, 0.75, 0.77, 0.78, 0.79, 0.795, 0.8, 0.8]
OVERFITTING = [0.6, 0.72, 0.8, 0.8, 0.76, 0.7, 0.62, 0.55, 0.5, 0.5]


def validation(accuracy, images, loss=0.5, loss_interval=(0.4, 0.6)):
    intervals = {"top1": wilson_interval(accuracy * images, images), "loss": loss_interval}
    return Validation({"top1": accuracy, "loss": loss}, intervals, range(images), None, 0)


def simulated_run(accuracies, images, generator):
    """Validate a model of each true accuracy. An image is about as hard for all of them."""
    ease, validations = generator.normal(size=images), []
    for accuracy in accuracies:
        margins = norm.ppf(accuracy) + 0.9 * ease + 0.436 * generator.normal(size=images)
        losses = np.logaddexp(0, -1.7 * margins)
        validations.append(validation((margins > 0).mean(), images, losses.mean(), interval_of_mean(losses)))
    return validations


def best_of(validations, by="top1"):
    best = None
    for step, one in enumerate(validations):
        best = next_best(best, one, by, step) or best
    return best


def highest(validations):
    return max(
        range(len(validations)),
        key=lambda step: (validations[step].figures["top1"], -validations[step].figures["loss"]),
    )


def true_accuracies(accuracies, images, runs):
    """Give that of the best checkpoint, and that of the one with the highest score, in each run."""
    generator = np.random.default_rng(0)
    simulated = [simulated_run(accuracies, images, generator) for _ in range(runs)]
    return np.array([(accuracies[best_of(run).step], accuracies[highest(run)]) for run in simulated]).T


def test_on_30_images_luck_does_not_choose_an_early_epoch():
    chosen, luckiest = true_accuracies(RISING, 30, runs=100)
    assert luckiest.mean() + 0.005 < chosen.mean() > RISING[-1] - 0.004


def test_a_plainly_overfitted_epoch_is_not_chosen():
    assert true_accuracies(OVERFITTING, 300, runs=30)[0].min() >= 0.76
    assert true_accuracies(OVERFITTING, 30, runs=100)[0].mean() > 0.73


def test_on_50_000_images_the_highest_score_wins():
    assert best_of([validation(0.76, 50_000), validation(0.759, 50_000)]).step == 0
    assert best_of([validation(0.76, 50_000), validation(0.7596, 50_000)]).step == 1


def test_one_lucky_loss_after_the_first_epoch_does_not_decide():
    """These are from ResNet-18 on 30 photographs, where the last epoch is far better on other images."""
    epochs = [(0.7, 0.61), (0.43, 1.26), (0.67, 0.78), (0.63, 0.97), (0.67, 0.87), (0.7, 0.75)]
    validations = [validation(top1, 30, loss, (loss - 0.25, loss + 0.25)) for top1, loss in epochs]
    assert best_of(validations).step == len(epochs) - 1


def test_one_flawless_epoch_on_15_images_does_not_decide():
    flawless, later = validation(1, 15, 0.07, (0.02, 0.12)), validation(14 / 15, 15, 0.16, (0, 0.35))
    assert best_of([flawless, later]).step == 1


def test_one_epoch_without_a_confident_mistake_does_not_decide():
    """These are from MobileNetV3 on 15 photographs, where the last epoch is better on other images."""
    lucky, last = validation(14 / 15, 15, 0.18, (0.03, 0.33)), validation(13 / 15, 15, 0.41, (0, 0.9))
    assert best_of([lucky, last]).step == 1


def test_small_losses_do_not_add_up_and_are_no_improvement():
    best = best_of([validation(right / 30, 30) for right in range(27, 10, -1)])
    assert (round(best.figures["top1"] * 30), best.since) == (23, 0)
    rising_losses = [validation(0.9, 30, loss, (loss - 0.1, loss + 0.1)) for loss in np.arange(0.3, 1, 0.03)]
    assert best_of(rising_losses).step == 5  # 0.45, since two mistakes would add 0.17


@pytest.mark.parametrize("by", ["top1", "loss"])
@pytest.mark.parametrize("loss", [3, math.inf, math.nan])
def test_a_diverged_epoch_is_not_chosen_even_if_its_accuracy_hides_it(by, loss):
    sound, diverged = validation(0.9, 30), validation(0.9, 30, loss, (0, 2 * loss))
    assert best_of([sound, diverged], by).step == 0
    assert best_of([diverged, sound], by).step == 1


@pytest.fixture
def fit(digits):
    def run(**settings):
        val = digits[0][-40:], digits[1][-40:]
        settings = {"run_dir": "run", "epochs": 4, "batch_size": 32, "resume": True} | settings
        return train.fit(zoo.get_model("mlp", seed=0), first(digits, 128), val, **settings)

    return run


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("f1", lambda logits, labels: f1_score(labels, logits.argmax(axis=1), average="macro")),
        ("balanced_accuracy", lambda logits, labels: balanced_accuracy_score(labels, logits.argmax(axis=1))),
        ("loss", cross_entropy),
    ],
)
@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.thorough
def test_the_summary_has_the_chosen_figure_of_the_best_checkpoint(name, reference, fit, digits):
    summary, best = fit(best_by=name), zoo.import_model("run")
    images, labels = digits[0][-40:], digits[1][-40:]
    assert summary[f"best_val_{name}"] == pytest.approx(reference(best(images), labels), rel=1e-5)
    low, high = summary[f"best_val_{name}_interval"]
    assert low < summary[f"best_val_{name}"] < high
    assert summary["best_step"] > 4
    right = int((best(images).argmax(axis=1) == labels).sum())
    assert summary["best_val_top1_interval"] == pytest.approx(
        binomtest(right, 40).proportion_ci(method="wilson")
    )


@pytest.mark.thorough
def test_a_users_metric_chooses_and_another_choice_starts_over(fit, capsys):
    own = {
        "f1": lambda logits, labels: cross_entropy(logits, labels)
    }  # It falls, and hides the built-in one.
    summary = fit(metrics=own, best_by="f1")
    assert (summary["best_step"], summary["best_val_f1_interval"]) == (4, None)
    assert summary["val_f1"] == pytest.approx(summary["val_loss"], rel=1e-5)
    assert zoo_command("runs", "run", "--json")[0]["best"] == summary["best_val_top1"] < summary["val_top1"]
    assert fit(metrics=own, best_by="f1", patience=2, run_dir="patient")["steps"] == 12

    assert fit(best_by="accuracy")["best_step"] == 16
    assert "best was chosen by f1. It starts over, by top1." in capsys.readouterr().out


@pytest.mark.thorough
def test_a_run_that_is_stopped_after_each_epoch_chooses_as_an_unbroken_one(fit):
    settings = {"epochs": 8, "lr": 0.2, "schedule": "constant"}
    fit(run_dir="whole", **settings)
    for epoch in range(1, 9):
        fit(max_steps=4 * epoch, **settings)
    validations = metrics("whole", "val")
    assert metrics("run", "val") == validations
    chosen = [one["top1"] for one in validations if one["is_best"]]
    assert len(chosen) < 8
    assert chosen != sorted(chosen)
    whole, resumed = (
        json.loads(Path(run, "checkpoints/best/training.json").read_text()) for run in ("whole", "run")
    )
    assert resumed["best"] == whole["best"]


@pytest.mark.thorough
def test_the_commands_print_the_interval():
    output, summary = train_command("epochs=1")
    low, high = summary["val_top1_interval"]
    assert f"accuracy {summary['val_top1']:.2%} (95% interval {low:.1%} to {high:.1%})" in output
    assert f"top-1: 95% interval {low:.1%} to {high:.1%}" in zoo_command("evaluate", "run")
    assert zoo_command("evaluate", "run", "--json")["intervals"]["top1"] == [low, high]


def test_an_unknown_figure_is_refused_before_training(digits):
    assert "Choose from: top1, top5, f1, balanced_accuracy, loss." in train_refusal(
        "best_by=map", "run_dir=run"
    )
    assert not Path("run").exists()
    with pytest.raises(zoo.ZooError, match="best_by needs validation data"):
        train.fit(zoo.get_model("mlp"), digits, best_by="loss")


def test_the_log_calls_only_a_record_the_best(fit, capsys):
    fit(lr=0, epochs=2)
    lines = [line for line in capsys.readouterr().out.splitlines() if "  val  " in line]
    assert [line.rpartition("  ")[2] for line in lines] == ["(best)", "(saved as best: no clear drop)"]
