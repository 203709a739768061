"""What the workers agree on in each step. One that paused on its own would leave the others waiting."""

from typing import NamedTuple

from train.objective.totals import Totals
from zoo.cluster.team import Team


class Wishes(NamedTuple):
    """Reasons to pause that one worker may have and another not."""

    signal: int | None = None
    is_time_to_save: bool = False


def agree(team: Team, totals: Totals, wishes: Wishes) -> tuple[Totals, Wishes]:
    """Sum the workers' totals, and give the wishes that all are to follow.

    The wait for data is the longest, a signal to any worker counts, and the clock is the chief's.
    """
    if team.size == 1:
        return totals, wishes
    of_each = team.gather([totals.to_json(), *wishes])
    parts = [Totals.from_json(content) for content, _, _ in of_each]
    total = Totals.sum_of(parts)
    total.waiting = max(part.waiting for part in parts)
    signal = next((number for _, number, _ in of_each if number), None)
    return total, Wishes(signal, is_time_to_save=of_each[0][2])
