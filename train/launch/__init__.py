"""Starts and watches the processes of a run."""

from typing import Any

from train.launch.membership import Seat
from train.run import Run
from zoo.cluster.team import Team


def start(run: Run, place: Team | Seat) -> dict[str, Any]:
    """Train in this process, and on PyTorch in one more for each further device. Returns the summary."""
    run, early = run.with_late_settings()
    if isinstance(place, Team):
        return run.train(place, early)
    from train.launch.devices import on_each_device  # It loads PyTorch.

    return on_each_device(run, place.role, early)
