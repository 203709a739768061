"""Where a run starts: at its newest checkpoint, or else at the model's own weights."""

from train.objective.totals import Totals
from train.plan import Plan
from train.plan.residual import zero_init_residual
from train.reporting.observers import Best
from train.run.checkpoints import Checkpoint, Checkpoints
from zoo.cluster.team import Team
from zoo.graph import Graph
from zoo.model import stored


def starting_point(plan: Plan, checkpoints: Checkpoints | None, team: Team) -> tuple[Checkpoint, Best | None]:
    """Get the chief's checkpoint and the score to beat, so that the other workers need no shared disk."""
    own, best = Checkpoint({}, {}, step=0), None
    if checkpoints:
        last, best = checkpoints.load()
        own = last or _beginning(plan)
    facts = [own.step, own.epoch.to_json(), own.thresholds, own.temperature, best and best.best]
    step, epoch, thresholds, temperature, score = team.from_chief(facts)
    weights, state = team.arrays_from_chief(own.weights), team.arrays_from_chief(own.state)
    start = Checkpoint(
        weights, state, step, Totals.from_json(epoch), thresholds=thresholds, temperature=temperature
    )
    return start, Best(*score) if score else None


def _beginning(plan: Plan) -> Checkpoint:
    weights = dict(stored(plan.model).arrays)
    if plan.settings.zero_gamma:
        trainable = {node.name for node in Graph(plan.training_symbol).trainable()}
        weights |= zero_init_residual(plan.model, trainable)
    return Checkpoint(weights, {}, step=0, thresholds=plan.model.card.thresholds)
