"""The linear probe, against scikit-learn."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from zoo.scoring.probe import Linear, Probe, _standardisation
from zoo.tasks import TASKS

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def clusters(seed, count=90, classes=3, distance=0.8):
    generator = np.random.default_rng(seed)
    labels = generator.permutation(np.arange(count) % classes)
    centres = distance * generator.normal(size=(classes, 8))
    features = (centres[labels] + generator.normal(size=(count, 8))) * generator.uniform(0.1, 9, 8) + 5
    return features.astype(np.float32), labels, np.eye(classes, dtype=np.float32)[labels]


def scikit_learns(features, labels, importance, penalty):
    mean, scale = _standardisation(features)
    inputs = np.column_stack([(features - mean) / scale, np.ones(len(features))])
    fitted = LogisticRegression(C=1 / penalty, fit_intercept=False, tol=1e-8).fit(inputs, labels, importance)
    return fitted.predict_proba(inputs)


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_scikit_learns_solution_for_either_task(seed):
    features, labels, targets = clusters(seed)
    importance = np.random.default_rng(seed).uniform(0.5, 1.5, len(labels))
    task = TASKS["classification"]
    logits = Probe(task, targets, importance, penalty=0.3).fit([features])(features)
    expected = scikit_learns(features, labels, importance, 0.3)
    np.testing.assert_allclose(task.probabilities(logits), expected, atol=0.01)
    assert task.log_loss(logits, targets).mean() == pytest.approx(log_loss(labels, expected), abs=0.005)

    task = TASKS["multi_label"]
    logits = Probe(task, targets, importance, penalty=0.3).fit([features])(features)
    for ours, has_class in zip(task.probabilities(logits).T, targets.T, strict=True):
        np.testing.assert_allclose(ours, scikit_learns(features, has_class, importance, 0.3)[:, 1], atol=0.01)


def test_cross_validation_finds_nothing_in_noise_that_a_probe_can_learn_by_heart():
    noise = np.random.default_rng(0).normal(size=(60, 200)).astype(np.float32)
    features, labels, targets = clusters(0, count=60, distance=2)
    probe = Probe(TASKS["classification"], targets, np.ones(60))
    assert (probe.fit([noise])(noise).argmax(axis=1) == labels).all()
    assert probe.knowledge(probe.losses(probe.tuned(noise)[1])) < 0.05
    assert probe.knowledge(probe.losses(probe.tuned(features)[1])) > 0.7


def test_a_strong_penalty_keeps_the_head_that_it_corrects():
    features, _, targets = clusters(0)
    head = Linear(np.ones((3, 8), np.float32), np.arange(3, dtype=np.float32))
    found = Probe(TASKS["classification"], targets, np.ones(90), penalty=1e6, head=head).fit([features])
    np.testing.assert_allclose(found(features), head(features), atol=0.01)
