"""``precision=auto``."""

from dataclasses import replace

from train.config.settings import AUTO, Settings
from train.engines.precisions import native_precisions
from train.run.folder import earlier_precision
from zoo.cluster.team import Team


def with_precision(settings: Settings, team: Team) -> Settings:
    """Replace auto by the fastest precision of all the team's devices. A resumed run keeps what it had."""
    if settings.precision != AUTO:
        return settings
    own, *others = team.gather(native_precisions(settings))
    common = [one for one in own if all(one in theirs for theirs in others)]
    earlier = team.from_chief(earlier_precision(settings) if team.is_chief else None)
    return replace(settings, precision=earlier if earlier in common else common[0])
