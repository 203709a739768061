"""Probes pretrained models on a job's data, while the time lasts, and chooses one."""

import logging
import statistics
import time
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from train.command.auto.choice import Choice, job_for
from train.command.auto.costs import Way, ways_to_train
from train.command.auto.pooling import best_pooling, widest_pooling
from train.config import Config
from train.plan import make_plan
from train.plan.job import Job
from train.plan.probing.augmentation import choose_augmentation
from train.plan.probing.views import BATCH_SIZE, View, Views
from train.reporting.console import warnings_only
from zoo import Model, ZooError
from zoo.data.samples.turns import IMAGES_TO_TUNE
from zoo.model import settled_runtime
from zoo.pretrained import catalog
from zoo.system.text import aligned

log = logging.getLogger(__name__)

# In the order of trying, each with its time for an image over the first's, on a CPU. The first also chooses
# the augmentation. Every licence allows commercial use, and none of them needs PyTorch.
CANDIDATES = {
    "mobilenetv3_small_100": 1,
    "dinov2_small": 14,
    "efficientnet_b0": 4,
    "resnet18_v1b": 3,
    "convnext_tiny": 11,
}
USUAL_MINUTES = 10
_SHARE_FOR_SEARCH = 0.45
_TIMINGS = 5


@dataclass
class _Tried:
    name: str
    # Why it is out, if it is
    refusal: str = ""
    milliseconds: float | None = None
    score: str = ""
    loss: float | None = None
    ways: list[Way] = field(default_factory=list)
    features: dict[Any, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


def best_job(job: Job, config: Config) -> Job:
    """Choose the model and the way to train it that promise the least loss in the time that is left."""
    weights = [catalog.find(name) for name in CANDIDATES]
    sizes = ", ".join(f"{one.model} ({one.bytes / 1e6:.0f} MB, {one.licence})" for one in weights)
    log.info(f"model=auto downloads, once, those that it has the time to try of {sizes}.")
    searcher = _Searcher(job, config)
    tried = [searcher.tried(name) for name in CANDIDATES]
    winner, way = _best(tried, searcher.seconds_left())
    table = _table(tried, winner, way)
    choice = Choice(winner.name, winner.options, way.settings, searcher.augmentation, table)
    log.info(f"auto    takes {winner.name}, and trains {way.title}, in about {way.seconds / 60:.1f} minutes")
    return replace(job_for(choice, job, config), known_features=winner.features)


class _Searcher:
    def __init__(self, job: Job, config: Config) -> None:
        self._job, self._config = job, config
        self._seconds = 60 * (config.minutes or USUAL_MINUTES)
        self._began = time.monotonic()
        self.augmentation: dict[str, Any] = {}
        # The time to probe a candidate whose entry in the table is 1, as the last one to be probed shows it
        self._unit_of_time = 0.0

    def seconds_left(self) -> float:
        return self._seconds - (time.monotonic() - self._began)

    def tried(self, name: str) -> _Tried:
        spare = self.seconds_left() - self._seconds * (1 - _SHARE_FOR_SEARCH)
        is_first = name == next(iter(CANDIDATES))
        if not is_first and self._unit_of_time * CANDIDATES[name] > spare:
            return _Tried(name, "no time to try it")
        try:
            return self._probed(name, is_first)
        except ZooError as error:
            if is_first:  # The fault is probably the data's, or the network's.
                raise
            log.warning(f"model=auto goes on without {name}. {error}")
            return _Tried(name, "it cannot be used, as the warning says")

    def _probed(self, name: str, is_first: bool) -> _Tried:
        options = widest_pooling(name)
        job = job_for(Choice(name, options, data=self.augmentation), self._job, self._config)
        # The first opens the data. The run that follows says the rest, of the winner.
        with nullcontext() if is_first else warnings_only():
            plan = make_plan(job, is_alone=True)
        milliseconds, limit = _milliseconds_for_one_image(plan.model), self._config.max_latency_ms
        if limit and milliseconds > limit:
            if is_first:
                raise ZooError(
                    f"Even {name} takes {milliseconds:.1f} ms for an image on this CPU. "
                    f"Raise max_latency_ms={limit:g}, or lower data.size."
                )
            return _Tried(name, "over max_latency_ms", milliseconds)
        views = Views(plan)
        if is_first:
            self.augmentation = choose_augmentation(plan, views)
            plan = plan.with_augmentation(self.augmentation)
        plain = View(plan.model.preprocess)
        if options:
            options, views = best_pooling(views, plain, len(plan.model.classes))
        trial = views.trial(plain)
        images = max(min(len(plan.sets.train), IMAGES_TO_TUNE), BATCH_SIZE)
        self._unit_of_time = views.seconds_per_image * images / CANDIDATES[name]
        score = views.score(trial)
        log.info(f"auto    {name}: {score} and a loss of {trial.loss:.2f}, in cross-validation")
        ways = list(ways_to_train(plan, self._config, views.seconds_per_image, trial.knowledge))
        return _Tried(name, "", milliseconds, score, trial.loss, ways, {plain: views.known[plain]}, options)


def _milliseconds_for_one_image(model: Model) -> float:
    """Time the model in the runtime that would serve it."""
    channels, height, width = model.input_shape
    image = np.zeros((1, channels, height, width), np.float32)
    settled_runtime(model, image)
    seconds = []
    for _ in range(1 + _TIMINGS):
        began = time.perf_counter()
        model(image)
        seconds.append(time.perf_counter() - began)
    return 1000 * statistics.median(seconds[1:])


def _best(tried: list[_Tried], seconds: float) -> tuple[_Tried, Way]:
    pairs = [(one, way) for one in tried for way in one.ways]
    in_time = [(one, way) for one, way in pairs if way.seconds <= seconds]
    if not in_time:
        log.warning("Nothing trains on this data within the time, so model=auto takes the quickest way.")
        return min(pairs, key=lambda pair: pair[1].seconds)
    # A poor probe leaves more to gain, but that is no reason to prefer it to a better one.
    unbeaten = [pair for pair in in_time if not any(_beats(other, pair) for other in in_time)]
    return min(unbeaten, key=lambda pair: (pair[0].loss or 0) * pair[1].remaining_loss)


def _beats(first: tuple[_Tried, Way], second: tuple[_Tried, Way]) -> bool:
    """Say whether the first has the better probe, and trains at least as thoroughly."""
    (one, its_way), (other, others_way) = first, second
    return (one.loss or 0) < (other.loss or 0) and its_way.thoroughness >= others_way.thoroughness


def _table(tried: list[_Tried], winner: _Tried, way: Way) -> list[str]:
    rows = [("model", "ms an image", "probe", "loss", "")]
    for one in tried:
        note = one.refusal
        if one is winner:
            note = f"chosen: trains {way.title}"
        elif one.loss is not None and one.loss < (winner.loss or 0) * way.remaining_loss:
            note = "no time to train it"
        milliseconds = "" if one.milliseconds is None else f"{one.milliseconds:.1f}"
        rows.append((one.name, milliseconds, one.score, "" if one.loss is None else f"{one.loss:.2f}", note))
    return aligned(rows, "<>>><")
