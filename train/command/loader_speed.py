"""``data_only=true``: how fast the loader is with no model waiting for it."""

import logging
import math
import time
from dataclasses import replace
from itertools import chain
from typing import Any

from train.config.settings import AUTO, Settings
from train.plan.batch_size import largest_batch_size
from train.plan.fine_tuning import with_length_and_balance
from train.plan.inputs import model_and_data
from train.plan.job import Job
from train.run.folder import claim_run_folder
from train.run.loaders import training_loader
from zoo.cluster.team import ALONE
from zoo.data import Loader
from zoo.system.outputs import RUN_VERSION, SUMMARY_FILE
from zoo.system.progress import progress
from zoo.system.storage import write_json, writing_to

log = logging.getLogger(__name__)

_SECONDS = 30


def measure_loader(job: Job) -> dict[str, Any]:
    """Read the run's own batches: all, up to ``max_steps``, or without that for half a minute at most."""
    model, sets, _ = model_and_data(job, stopped=None)
    settings = replace(job.settings)
    if settings.batch_size == AUTO:
        settings.precision = "float32"
        settings.batch_size = largest_batch_size(model, sets.train, settings)
    settings = with_length_and_balance(settings, sets.train, earlier={})
    loader = training_loader(model.card, sets, settings, ALONE)
    shape = "x".join(map(str, loader.shape))
    log.info(f"Reading batches of {settings.batch_size} images of {shape}, with workers={loader.workers}.")
    steps, samples, seconds = _read(loader, settings)
    summary = {
        "format_version": RUN_VERSION,
        "steps": steps,
        "samples": samples,
        "samples_per_second": samples / seconds,
    }
    log.info(
        f"The loader alone: {samples / seconds:,.0f} samples/s ({samples:,} samples in {seconds:.1f} s)."
    )
    if settings.run_dir:
        with claim_run_folder(replace(settings, resume=False), "loader") as folder, writing_to(folder):
            write_json(folder / SUMMARY_FILE, summary)
    return summary


def _read(loader: Loader, settings: Settings) -> tuple[int, int, float]:
    steps, samples, start = 0, 0, time.perf_counter()
    deadline = math.inf if settings.max_steps else start + _SECONDS
    with progress("Reading", None, "samples") as advance:
        for batch in chain.from_iterable(map(loader.epoch, range(settings.epochs))):
            steps, samples = steps + 1, samples + len(batch.labels)
            advance(len(batch.labels))
            now = time.perf_counter()
            if now > deadline or steps == settings.max_steps:
                break
    return steps, samples, now - start
