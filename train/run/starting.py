"""Where a run starts: at its newest checkpoint, or else at the model's own weights."""

from train.config.settings import Settings
from train.engines import Engine
from train.engines.choice import create_engine
from train.objective import Objective
from train.objective.findings import Best
from train.objective.totals import Totals
from train.run.checkpoints import Checkpoint, Checkpoints
from train.run.zero_gamma import with_silent_branches
from zoo import Model
from zoo.cluster.team import Team


def starting_point(
    store: Checkpoints | None, model: Model, settings: Settings, team: Team
) -> tuple[Checkpoint, Best | None]:
    """Get the chief's checkpoint and the score to beat, so that the other workers need no shared disk."""
    last, best = store.load() if store else (None, None)
    own = last or Checkpoint(with_silent_branches(model) if settings.zero_gamma else model.params, {}, 0)
    facts = [own.step, own.epoch.to_json(), own.thresholds, best and best.best]
    step, epoch, thresholds, score = team.from_chief(facts)
    weights, state = team.arrays_from_chief(own.weights), team.arrays_from_chief(own.state)
    start = Checkpoint(weights, state, step, Totals.from_json(epoch), thresholds=thresholds)
    return start, Best(*score) if score else None


def engine_at(
    start: Checkpoint, model: Model, settings: Settings, preprocessed: bool, objective: Objective, team: Team
) -> Engine:
    weights = {name: start.weights[name] for name in model.params}
    engine = create_engine(Model(model.symbol, weights, model.card), settings, preprocessed, objective, team)
    if start.step:
        engine.load_state(start.state)
    return engine
