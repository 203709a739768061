"""A model's speed and memory on one device, with a batch of noise that is already there."""

import math
import platform
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from zoo.diagnostics.capacity import largest_batch, usual_limit
from zoo.errors import OutOfMemoryError, ZooError
from zoo.execution import InPlace, hybridized, upload, upload_all
from zoo.execution.buckets import Buckets
from zoo.execution.passes import Target, for_inference, for_training
from zoo.execution.training import DeviceModel
from zoo.graph import INPUT, Graph
from zoo.model import Model
from zoo.runtime import NDArray, cuda, explained, mx
from zoo.runtime.devices import NO_FLOAT16_ON_CPU, gpu_contexts, memory_used, onednn_block, threads_for
from zoo.runtime.frameworks import obstacle_for_mxnet
from zoo.runtime.threads import cpu_contexts, dismiss_idle_threads
from zoo.system.child import handed_over, taken_over
from zoo.system.cores import usable_cores
from zoo.system.memory import GB, free_memory
from zoo.system.trial import call_in_child

MOST_SAMPLES = 65_536
# Filling a large host would take many minutes.
_USUAL_CPU_LIMIT = 2 * GB
_WARM_UP_STEPS, _FEWEST_STEPS = 2, 3
_LESS_MEMORY = "Lower --batch-size or --input-shape."


def benchmark(
    model: Model, batch_size: int, gpu: int | None, precision: str, limit: float | None, seconds: float
) -> dict[str, Any]:
    """Measure a model's speed and memory.

    Each figure comes from a new process. ``limit`` is in bytes, and 0 skips the largest batch.
    """
    gpus = []
    if gpu is not None:
        gpus = [gpu]
        problem = cuda.absence(gpus) or obstacle_for_mxnet(gpus)
        if problem:
            raise ZooError(f"This benchmark runs on MXNet. {problem}")
    elif precision == "float16":
        raise ZooError(f"{NO_FLOAT16_ON_CPU} Pass --gpu, or leave --precision out.")
    if limit is None:
        limit = usual_limit(gpus) if gpus else min(usual_limit([]), _USUAL_CPU_LIMIT)
    report = {
        "model": model.name,
        "options": model.card.origin.get("options", {}),
        "input_shape": model.input_shape,
        "parameters": model.num_parameters,
        "device": _device(gpu),
        "precision": precision,
        "batch_size": batch_size,
    }
    with handed_over(model) as model_file:

        def trial(size: int, training: bool, seconds: float, memory: float) -> dict[str, float]:
            room = min(math.inf if gpus else memory, free_memory())
            return call_in_child(measure, model_file, gpus, precision, size, training, seconds, memory=room)

        try:
            for mode in ("training", "inference"):
                report[mode] = trial(batch_size, mode == "training", seconds, math.inf)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"A batch of {batch_size:,} does not fit. {_LESS_MEMORY}") from error
        most = None
        if limit:
            most = largest_batch(lambda size: trial(size, True, 0, limit)["peak_bytes"], limit, MOST_SAMPLES)
    return report | {"memory_limit_bytes": int(limit) or None, "largest_batch": most}


def measure(
    model_file: str, gpus: list[int], precision: str, size: int, training: bool, seconds: float
) -> dict[str, float]:
    """Time one batch size, in the child. With no ``seconds`` it measures only memory."""
    model = taken_over(model_file)
    if gpus:
        (context,), target = gpu_contexts(gpus), Target(on_cpu=False, float16=precision == "float16")
    else:
        (context,) = cpu_contexts(1, threads_for(model.summary().macs * size))
        target = Target(block=onednn_block())
    with explained(f"{model.name} cannot run", "Check it with `python -m zoo info`.", _LESS_MEMORY):
        noise = np.random.default_rng(0).standard_normal((size, *model.input_shape), np.float32)
        make_step = _training_step if training else _inference_step
        step = make_step(model, upload(noise, context), target)
        dismiss_idle_threads()
        for _ in range(_WARM_UP_STEPS):
            _timed(step)
        times, deadline = list[float](), time.perf_counter() + seconds
        while seconds and (len(times) < _FEWEST_STEPS or time.perf_counter() < deadline):
            times.append(_timed(step))
    peak: dict[str, float] = {"peak_bytes": memory_used(gpus)}
    if not times:
        return peak
    return {"samples_per_second": size / statistics.median(times), "steps": len(times), **peak}


def _inference_step(model: Model, images: NDArray, target: Target) -> Callable[[], Any]:
    symbol, params = for_inference(Graph(model.symbol, (1, *model.input_shape)), model.params, target)
    forward = hybridized(symbol, upload_all(params, images.context))
    return lambda: forward({INPUT: images})


def _training_step(model: Model, images: NDArray, target: Target) -> Callable[[], Any]:
    """Make a function that runs the trainer's two passes, and MXNet's update for SGD with momentum."""
    symbol, _, wide = for_training(model.symbol, model.params, images.shape, target, images.context)
    replica = DeviceModel(Graph(model.symbol), model.params, wide, images.context)
    replica.compile(partial(hybridized, -symbol.flatten().log_softmax().mean()))
    momentum = Buckets(replica.weights.layout, images.context)
    buckets = zip(replica.weights.flat, replica.gradients.flat, momentum.flat, strict=True)
    updates = [InPlace("sgd_mom_update", tensors, ("lr", "momentum")) for tensors in buckets]

    def train() -> None:
        replica.forward_backward({INPUT: images})
        for update in updates:
            update(0, 0.9)

    return train


def _timed(step: Callable[[], Any]) -> float:
    start = time.perf_counter()
    step()
    mx.nd.waitall()
    return time.perf_counter() - start


def _device(gpu: int | None) -> dict[str, Any]:
    software = {"mxnet": mx.__version__, "python": platform.python_version()}
    if gpu is not None:
        return {"kind": "gpu", **asdict((cuda.visible_gpus() or [])[gpu]), **software}
    names = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    return {"kind": "cpu", "name": names[0], "cores": usable_cores(), **software}
