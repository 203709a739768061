"""Starts a model's head from a linear probe's solution."""

import logging
from dataclasses import replace

from train.plan import Plan
from train.plan.fine_tuning import head_to_probe
from train.plan.probing.samples import IMAGES_TO_FIT
from train.plan.probing.views import View, Views
from zoo import Model
from zoo.graph import Graph
from zoo.model import stored
from zoo.scoring.probe import Linear

log = logging.getLogger(__name__)

# A probe fits the training images so well that they would give the other layers no gradient.
_SOFTENING = 0.5


def with_probed_head(plan: Plan, views: Views) -> Model:
    """Correct the head by a probe. A model whose head is frozen, or no linear layer, stays as it is."""
    model, weights = plan.model, stored(plan.model).arrays
    head = head_to_probe(model)
    trainable = {node.name for node in Graph(plan.training_symbol).trainable()}
    if not head or not {head.weight, head.bias} <= trainable:
        log.info("probe   the head starts as it is, since it is frozen, very large or no single linear layer")
        return model
    plain, start = View(model.preprocess), Linear(*head.read(weights))
    trial = views.trial(plain)
    features = views.of(plain, IMAGES_TO_FIT)
    if start.weight.shape[1] != features.values.shape[1]:  # It slides over a feature map with a wide kernel.
        return model
    probe = replace(views.probe_for(features), penalty=trial.probe.penalty, head=start)
    linear = probe.fit([features.values])
    factor = trial.probe.calibration_factor(trial.logits)
    if trainable != {head.weight, head.bias}:
        factor *= _SOFTENING
    log.info(f"probe   the head starts from the probe, with {views.score(trial)} in cross-validation")
    changed = head.written(linear.weight * factor, linear.bias * factor, like=weights)
    return Model(model.symbol, weights | changed, model.card)
