"""Gives a run's checkpoints the summary of their training images that ``Model.novelty`` needs."""

import logging
from dataclasses import replace
from pathlib import Path

from train.plan import Plan
from train.plan.probing.views import View, Views
from train.plan.training_graph import BACKBONE
from train.run.checkpoints import BEST, LAST
from zoo import Model, ZooError
from zoo.card.novelty import NoveltySummary
from zoo.cluster.team import Team
from zoo.graph.novelty import layer_for_novelty
from zoo.model import stored
from zoo.model.folder import holds_model, read_uncalibrated
from zoo.model.outputs import ending_in_features_for_novelty
from zoo.scoring.novelty import FEWEST_IMAGES, MOST_IMAGES, summarise
from zoo.system.outputs import CARD_FILE
from zoo.system.storage import write_json

log = logging.getLogger(__name__)

_VALIDATION_IMAGES = 64


def add_novelty(plan: Plan, checkpoints: Path, is_best_last: bool, team: Team) -> NoveltySummary | None:
    """Write a novelty summary into the model cards of ``last`` and ``best``, and return the first."""
    has_embedding = bool(plan.model.card.heads)
    if not (plan.settings.novelty and has_embedding) or len(plan.sets.train) < FEWEST_IMAGES:
        return None
    summaries: dict[str, NoveltySummary] = {}
    try:
        for name in (LAST, BEST):
            if not holds_model(checkpoints / name):
                continue
            model = Model(*read_uncalibrated(checkpoints / name))
            if name == BEST and (is_best_last or _has_frozen_backbone(plan)):
                summaries[BEST] = summaries[LAST]
            else:
                summaries[name] = model.card.novelty or _summary_of(model, plan)
            write_json(checkpoints / name / CARD_FILE, replace(model.card, novelty=summaries[name]).to_json())
            team.note_progress()
    except ZooError as error:  # The run has its weights, and must end well.
        log.warning(
            f"The model will not recognise foreign images. {error} model.fit_novelty(images) tries again."
        )
    return summaries.get(LAST)


def _summary_of(model: Model, plan: Plan) -> NoveltySummary:
    plain = View(model.preprocess)
    if _has_frozen_backbone(plan):  # Training has not changed its embeddings, and the probe may know them.
        known = {} if plan.stopped else plan.known_features
        views = Views(replace(plan, model=model, known_features=known))
        return summarise(views.in_turns(plan.sets.train).of(plain, MOST_IMAGES).values)
    layer = layer_for_novelty(model.symbol, model.card)
    backbone = Model(*ending_in_features_for_novelty(stored(model), layer))
    views = Views(replace(plan, model=backbone, known_features={}))
    of_training = views.in_turns(plan.sets.train).of(plain, MOST_IMAGES).values
    of_validation = None
    if plan.sets.val:
        of_validation = views.in_turns(plan.sets.val).of(plain, _VALIDATION_IMAGES).values
    return summarise(of_training, of_validation, layer)


def _has_frozen_backbone(plan: Plan) -> bool:
    return BACKBONE in plan.settings.frozen_patterns
