"""Starts a model's head from a linear probe's solution."""

import logging
from dataclasses import replace

from train.plan import Plan
from train.plan.fine_tuning import head_to_probe
from train.plan.probing.views import IMAGES_TO_FIT, View, Views
from zoo import Model
from zoo.graph import Graph
from zoo.model import stored
from zoo.scoring.probe import Linear

log = logging.getLogger(__name__)

# A probe fits the training images so well that they would give the other layers no gradient.
_SOFTENING = 0.5
# A head is kept if it lowers the probe's loss to this share, which a random one hardly does by chance.
_TO_KEEP_HEAD = 0.95


def with_probed_head(plan: Plan, views: Views) -> Model:
    """Give the model a probe as its head, or if its own head knows more, correct that by a probe."""
    model, weights = plan.model, stored(plan.model).arrays
    head = head_to_probe(model)
    trainable = {node.name for node in Graph(plan.training_symbol).trainable()}
    if not head or not {head.weight, head.bias} <= trainable:
        log.info("probe   the head starts as it is, since it is frozen, very large or no single linear layer")
        return model
    plain, own = View(model.preprocess), Linear(*head.read(weights))
    features = views.of(plain, IMAGES_TO_FIT)
    if own.weight.shape[1] != features.values.shape[1]:  # It slides over a feature map with a wide kernel.
        return model
    probe, afresh, corrected = views.probe_for(features), views.trial(plain), views.trial_from(own, plain)
    has_further_classes = not probe.targets.any(axis=0).all()
    if has_further_classes or corrected.loss < afresh.loss * _TO_KEEP_HEAD:
        log.info(f"probe   corrects the model's own head, to {views.score(corrected)} in cross-validation")
        linear = replace(probe, penalty=corrected.probe.penalty, head=own).fit([features.values])
    else:
        log.info(f"probe   becomes the head, with {views.score(afresh)} in cross-validation")
        factor = afresh.probe.calibration_factor(afresh.logits)
        if trainable != {head.weight, head.bias}:
            factor *= _SOFTENING
        matrix, bias = replace(probe, penalty=afresh.probe.penalty).fit([features.values])
        linear = Linear(matrix * factor, bias * factor)
    return Model(model.symbol, weights | head.written(*linear, like=weights), model.card)
