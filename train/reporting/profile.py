"""``profile=true``: the time that each operator takes in a few steps."""

import logging

from train.engines import Engine
from train.reporting.observers import Observer, Position, Step

log = logging.getLogger(__name__)

_STEPS = 10


class Profile(Observer):
    """It leaves out the first step, which compiles, and stops before a validation."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._steps = 0
        self._is_warm = self._is_running = False

    def epoch_started(self, first: Position) -> None:
        self._start_if_warm()

    def step_done(self, step: Step) -> None:
        self._steps += self._is_running
        self._is_warm = True
        if self._steps == _STEPS:
            self._stop()
        self._start_if_warm()

    def epoch_ended(self) -> None:
        self._stop()

    def _start_if_warm(self) -> None:
        if self._is_warm and not self._is_running and not self._steps:
            self._engine.start_profile()
            self._is_running = True

    def close(self) -> None:
        if not self._steps:
            log.warning("There is no profile: the run ended too soon.")

    def _stop(self) -> None:
        if not self._is_running:
            return
        times = sorted(self._engine.end_profile(), key=lambda one: -one.seconds)
        self._is_running, steps = False, self._steps
        if not steps:
            return
        total, width = sum(one.seconds for one in times), max(len(one.name) for one in times)
        log.info(f"Time by operator, for one step (the mean of {steps}), summed over the devices:")
        log.info(f"  {'operator':{width}}   calls        ms   share")
        for name, calls, seconds in times:
            figures = f"{calls / steps:6.4g}  {seconds / steps * 1000:8.3f}  {seconds / total:6.1%}"
            log.info(f"  {name:{width}}  {figures}")
        log.info(f"  {'total':{width}}  {'':6}  {total / steps * 1000:8.3f}")
