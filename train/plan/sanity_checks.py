"""Warns of what can be trained, but probably is not what the user wants."""

import logging

from train.config.settings import OPTIMIZERS, Recipe
from train.plan import Plan
from train.plan.identity import UNSEEDED
from zoo import Model
from zoo.card.state import CONSTANT
from zoo.graph import Graph
from zoo.model import stored

log = logging.getLogger(__name__)

# The names that exporters give to the weights into which they have folded a BatchNorm
_SIGNS_OF_FOLDING = ("onnx::Conv", "_fused_bn", ".weight_bias")


def run_sanity_checks(plan: Plan) -> None:
    plan.sets.train.run_sanity_checks()
    _check_fixed_weights(plan.model)
    settings = plan.settings
    if plan.identity.of_training["function"] == UNSEEDED:
        log.warning(
            "Augment's function gave two results for one image and generator, so this run cannot be repeated "
            "or resumed exactly. Draw all its random numbers from the generator."
        )
    if settings.warmup_epochs > settings.epochs:
        log.warning(
            f"warmup_epochs={settings.warmup_epochs:g} is longer than the run, so the learning rate never "
            f"reaches lr. Lower it below epochs={settings.epochs}."
        )
    if OPTIMIZERS[settings.optimizer].is_adaptive and settings.momentum != Recipe.momentum:
        log.warning(f"{settings.optimizer} does not use momentum. Set betas, or pass recipe=finetune_sgd.")
    if plan.model.card.trained:
        _check_recipe(plan)
        _check_folded_batch_norm(plan.model)


def _check_fixed_weights(model: Model) -> None:
    trainable = {node.name for node in Graph(model.symbol).trainable()}
    matrices = [name for name, weight in stored(model).arrays.items() if weight.ndim > 1]
    fixed = [name for name in matrices if name not in trainable and not name.startswith(CONSTANT)]
    if fixed:
        log.warning(f"The model sets lr_mult to 0, so these do not train: {', '.join(fixed)}.")


def _check_recipe(plan: Plan) -> None:
    """Question plain SGD for trained weights, with which a new head learns as slowly as the rest."""
    settings = plan.settings
    if OPTIMIZERS[settings.optimizer].is_adaptive or settings.head_lr is not None or settings.frozen_patterns:
        return
    other = 'recipe="finetune"' if plan.is_from_script else "recipe=finetune"
    log.warning(
        f"{plan.model.name} has trained weights, and {settings.optimizer} at lr {settings.lr:g} moves all "
        f"layers alike. {other} often reaches a far higher accuracy on new classes."
    )


def _check_folded_batch_norm(model: Model) -> None:
    operators = [node.op for node in Graph(model.symbol).operators]
    if model.card.origin.get("format") != "onnx" or "Convolution" not in operators:
        return
    has_signs = any(sign in name for name in model.symbol.list_inputs() for sign in _SIGNS_OF_FOLDING)
    if has_signs or not any(op.endswith("Norm") for op in operators):
        log.warning(
            f"If {model.name} had BatchNorm, its ONNX exporter has folded that away, and training may "
            "diverge. Use freeze=backbone or a lower lr, or export it again: in PyTorch with optimize=False, "
            "or with dynamo=False and do_constant_folding=False."
        )
