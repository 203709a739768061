"""``batch_size=auto``, and the learning rate that goes with a batch."""

import logging
import math
from dataclasses import fields, replace
from typing import Any

import numpy as np

from train.config.settings import OPTIMIZERS, Settings
from train.engines.choice import allocating_for, create_engine
from train.objective import Objective
from zoo import Model
from zoo.data import Batch
from zoo.data.samples import Dataset
from zoo.diagnostics.capacity import largest_batch, usual_limit
from zoo.errors import OutOfMemoryError
from zoo.runtime.devices import Gauge, gpu_memory, memory_used
from zoo.system.child import handed_over, taken_over
from zoo.system.memory import GB, free_memory
from zoo.system.trial import call_in_child
from zoo.tasks.task import LossOptions

log = logging.getLogger(__name__)

# The loader's queue, and the one in use
_BATCHES_HELD = 4


def scaled_learning_rates(settings: Settings) -> Settings:
    """Scale the learning rate to the batch.

    That is linear for SGD (Goyal et al., 2017), and by the square root for Adam (Malladi et al., 2022).
    """
    meant_for, size = settings.lr_batch_size, settings.batch_size
    if not meant_for or meant_for == size:
        return settings
    ratio = size / meant_for
    factor = math.sqrt(ratio) if OPTIMIZERS[settings.optimizer].is_adaptive else ratio
    rate, head = (one and float(f"{one * factor:.6g}") for one in (settings.lr, settings.head_lr))
    stated = f"The recipe's lr of {settings.lr:g} is for a batch of {meant_for}"
    if not settings.scale_lr:
        log.info(f"{stated}, and is not scaled for {size}. scale_lr=true makes it {rate:g}.")
        return settings
    log.info(f"{stated}, and is scaled to {rate:g} for {size}. lr= or scale_lr=false prevents that.")
    return replace(settings, lr=rate or 0, head_lr=head, lr_batch_size=size)


def largest_batch_size(model: Model, data: Dataset, settings: Settings) -> int:
    """Find the largest batch that fits in memory. ``model`` has the graph to train."""
    if settings.engine == "torch" and settings.devices > 1:  # Its processes are alike, so one is tried.
        one_device = replace(settings, cpu_replicas=1, gpus=settings.gpu_ids[:1])
        if not settings.gpu_ids:
            one_device.memory_limit = (settings.memory_limit or usual_limit([]) / GB) / settings.devices
        one = largest_batch_size(model, data, one_device)
        return max(min(one * settings.devices, len(data)), settings.devices * settings.accumulate)
    limit = (settings.memory_limit or 0) * GB or usual_limit(settings.gpu_ids, _gauge(settings))
    room = min(math.inf if settings.gpu_ids else limit, free_memory())
    unit = settings.devices * settings.accumulate
    values = {one.name: getattr(settings, one.name) for one in fields(Settings) if one.name != "dist"}
    where = " on each GPU" if settings.gpu_ids else ""
    log.info(f"Looking for the largest batch within {limit / GB:.3g} GB{where}.")
    with handed_over(model) as model_file:

        def peak_at(size: int) -> float:
            return call_in_child(
                try_batch, model_file, values | {"batch_size": size}, data.preprocessed, memory=room
            )

        size = largest_batch(peak_at, limit, max(len(data), unit), unit)
    if not size:
        raise OutOfMemoryError(
            f"Not even a batch of {unit} fits in {limit / GB:.3g} GB. Raise memory_limit, or lower data.size."
        )
    return size


def _gauge(settings: Settings) -> Gauge:
    if settings.engine != "torch":
        return gpu_memory
    from zoo.runtime import pytorch

    return pytorch.gpu_memory


def try_batch(model_file: str, values: dict[str, Any], preprocessed: bool) -> int:
    """Run two steps, a checkpoint's copies and a validation in the child, and give the memory used."""
    model, settings = taken_over(model_file), Settings(**values)
    channels, height, width = model.input_shape
    shape, dtype = (model.input_shape, "float32") if preprocessed else ((height, width, channels), "uint8")
    labels = np.zeros(settings.batch_size, np.int32)
    batches = [Batch(np.ones((len(labels), *shape), dtype), labels) for _ in range(_BATCHES_HELD)]
    batches[0].images[::2] = 0
    with allocating_for(settings):
        engine = create_engine(model, settings, preprocessed, Objective(LossOptions(len(model.classes))))
        for step in range(2):
            engine.update(engine.compute_gradients(batches[0], step, len(labels)), lr=0)
        weights, _state = engine.weights(), engine.state()
        engine.evaluator(weights)(batches[0])()
    return memory_used(settings.gpu_ids, _gauge(settings))
