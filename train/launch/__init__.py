"""Starts and watches the processes of a run."""

from collections.abc import Callable
from typing import Any

from train.launch.membership import Seat
from train.plan import make_plan
from train.plan.job import Job
from train.reporting.console import EarlyLines, logging_to
from train.run import run
from zoo import Model
from zoo.cluster.team import Team


def start(
    job: Job | Callable[[], Job], place: Team | Seat, hand_over: Callable[[Model], None] | None = None
) -> dict[str, Any]:
    """Plan a job and train, on PyTorch with one more process for each further device. Returns the summary.

    ``job`` may be a function that makes it, whose lines then belong to the run's log too.
    """
    early = EarlyLines()
    with logging_to(early):
        if callable(job):
            job = job()
        plan = make_plan(job, is_alone=isinstance(place, Team) and place.size == 1)
    if isinstance(place, Team):
        return run(plan, place, early, hand_over)
    from train.launch.devices import on_each_device  # It loads PyTorch.

    return on_each_device(plan, place, early, hand_over)
