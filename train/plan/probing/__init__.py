"""``probe=true``: a linear probe on the model's features chooses the augmentation and starts the head."""

from dataclasses import replace
from typing import Any

from train.plan import Plan
from train.plan.classes import has_one_label
from train.plan.probing.augmentation import choose_augmentation
from train.plan.probing.head import with_probed_head
from train.plan.probing.learning_rate import had_lower_lr, needs_lower_lr, with_lower_lr
from train.plan.probing.views import View, Views
from zoo.cluster.team import Team


def with_probe(plan: Plan, team: Team) -> Plan:
    """Have the chief probe, and give every worker its choices. Its head reaches them as the run starts."""
    if not plan.settings.probe or not plan.model.card.heads or has_one_label(plan.sets.train):
        return plan
    if not team.is_chief:
        return _with_chiefs_lr(plan.with_augmentation(team.from_chief(None)), team, None)
    if plan.stopped:
        plan = plan.with_augmentation(team.from_chief(_choices_so_far(plan)))
        return _with_chiefs_lr(plan, team, had_lower_lr(plan))
    views = Views(plan)
    plan = plan.with_augmentation(team.from_chief(choose_augmentation(plan, views)))
    plan = _with_chiefs_lr(plan, team, needs_lower_lr(plan, views))
    model, plain = with_probed_head(plan, views), View(plan.model.preprocess)
    return replace(plan, model=model, known_features={plain: views.known.get(plain, [])})


def _with_chiefs_lr(plan: Plan, team: Team, is_lower: bool | None) -> Plan:
    return with_lower_lr(plan) if team.from_chief(is_lower) else plan


def _choices_so_far(plan: Plan) -> dict[str, Any]:
    assert plan.stopped
    stored = plan.stopped.progress["identity"] | vars(plan.stopped.card.preprocess)
    return {key: stored[key] for key in plan.left_open}
