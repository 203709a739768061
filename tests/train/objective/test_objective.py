"""Another task is one class, and needs no change in the loop, the engines or the reports."""

import numpy as np
import pytest

import train
import zoo
from tests.support import first, largest_difference, metrics
from zoo import mx
from zoo.tasks import TASKS
from zoo.tasks.classification import Classification, ClassMetrics


def has_right_parity(logits, labels):
    return (logits[:, 0] > 0.5) == labels % 2


class ParityMetrics(ClassMetrics):
    def _reduce(self, logits, labels):
        return super()._reduce(logits, labels) | {"right": has_right_parity(logits, labels)}

    def evaluation(self, unreadable):
        evaluation = super().evaluation(unreadable)
        vars(evaluation)["right"] = float(self.columns["right"].mean())
        return evaluation


class Parity(Classification):
    """Whether a digit is odd, from the first logit."""

    best_by, titles, loss_name = "right", {"right": "right parity"}, "parity"

    def loss(self, logits, labels, options, weights):
        odd = mx.sym.BlockGrad(labels - 2 * mx.sym.floor(labels / 2))
        return mx.sym.square(mx.sym.slice_axis(logits, 1, 0, 1).reshape((-1,)) - odd)

    def count_hits(self, logits, labels):
        return {"right": float(np.sum(has_right_parity(logits, labels)))}

    def new_metrics(self, card):
        return ParityMetrics(card)


def test_a_task_of_its_own_trains_and_resumes_alike_on_both_engines(monkeypatch, digits, capsys):
    monkeypatch.setitem(TASKS, "classification", Parity())
    models = [zoo.get_model("mlp", seed=0) for _ in range(2)]
    for model, engine in zip(models, ("mxnet", "torch"), strict=True):
        for max_steps in (7, None):
            settings = {"engine": engine, "run_dir": engine, "resume": True, "max_steps": max_steps}
            summary = train.fit(model, digits, first(digits, 300), epochs=4, lr=0.01, **settings)
        assert summary["best_val_right"] == max(row["right"] for row in metrics(engine, "val")) > 0.85
        assert summary["train_right"] == pytest.approx(summary["val_right"], abs=0.05)
        assert "val_top1" not in summary
    assert largest_difference(*models) < 1e-3
    assert "with validation right parity" in capsys.readouterr().out
