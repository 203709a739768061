"""What the training process itself spends, which decides how many cards one host can feed."""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import numpy as np

import train
import zoo
from benchmarks.harness import python, spread, written
from benchmarks.inputs import Inputs
from zoo.data import Augment, Loader

BATCH, _RECORDS = 64, 1536
_BUSY_SHARE = 0.7
_REPLICAS, _STEPS = 4, 12
# They release the GIL, and queue a whole forward or backward pass.
_PASSES_IN_C = ("MXInvokeCachedOpEx", "MXAutogradBackwardEx")
_LINES = {
    "spinning_over_sleeping": "One worker: a caller that spins, over one that sleeps",
    "microseconds_an_image": "Loading, in µs of the calling process an image",
    "python_milliseconds_a_step": f"resnet50_v2 on {_REPLICAS} MXNet replicas, in ms of Python a step",
    "milliseconds_a_step": "The same, with MXNet's own queueing of the passes",
}


def report(inputs: Inputs, rounds: int) -> dict[str, Any]:
    title, records = "The training process's own cost", inputs.records(count=_RECORDS)
    print(f"\n{title}")
    found = [json.loads(python(["-m", __name__, records])) for _ in range(rounds)]
    result: dict[str, Any] = {"title": title}
    for name, line in _LINES.items():
        result[name] = spread([one[name] for one in found])
        print(f"  {line:64}{written(result[name], 2)}", flush=True)
    return result


def measure(records: str) -> dict[str, float]:
    return {
        "spinning_over_sleeping": _spinning_over_sleeping(records),
        "microseconds_an_image": _microseconds_an_image(records),
        **_milliseconds_a_step(records),
    }


def _spinning_over_sleeping(records: str) -> float:
    """Compare two callers that each take 70 % of a batch's time. The one that spins holds the GIL."""
    loader = _warm_loader(records, workers=1)
    busy = _BUSY_SHARE * _seconds_of_epoch(loader) / len(loader)

    def spin() -> None:
        end = time.perf_counter() + busy
        while time.perf_counter() < end:
            pass

    return _seconds_of_epoch(loader, lambda: time.sleep(busy)) / _seconds_of_epoch(loader, spin)


def _microseconds_an_image(records: str) -> float:
    """Measure the processor time of all this process's threads."""
    loader = _warm_loader(records, workers=None)
    start = time.process_time()
    _seconds_of_epoch(loader)
    return (time.process_time() - start) / _RECORDS * 1e6


def _milliseconds_a_step(records: str) -> dict[str, float]:
    """Measure the thread that drives all replicas, which have one image each."""
    in_c = _time_passes_in_c()
    clocks: list[tuple[float, float]] = []
    with tempfile.TemporaryDirectory() as run_dir, redirect_stdout(sys.stderr):
        train.fit(
            zoo.get_model("resnet50_v2", seed=0),
            records,
            augment=Augment(),
            callbacks=[lambda _event: clocks.append((time.thread_time(), sum(in_c)))],
            batch_size=_REPLICAS,
            cpu_replicas=_REPLICAS,
            lr=0.001,
            max_steps=_STEPS,
            run_dir=run_dir,
        )
    whole, queueing = np.diff(clocks, axis=0).T * 1e3
    return {
        "milliseconds_a_step": np.median(whole),
        "python_milliseconds_a_step": np.median(whole - queueing),
    }


def _time_passes_in_c() -> list[float]:
    """Give a list that grows by the processor time of each such call."""
    seconds: list[float] = []

    def timed(function: Callable[..., int], *arguments: Any) -> int:
        start = time.thread_time()
        status = function(*arguments)
        seconds.append(time.thread_time() - start)
        return status

    library = zoo.mx.base._LIB
    for name in _PASSES_IN_C:
        setattr(library, name, partial(timed, getattr(library, name)))
    return seconds


def _warm_loader(records: str, workers: int | None) -> Loader:
    loader = Loader(records, BATCH, shuffle=True, augment=Augment(), workers=workers)
    _seconds_of_epoch(loader)
    return loader


def _seconds_of_epoch(loader: Loader, after_each_batch: Callable[[], None] = lambda: None) -> float:
    start = time.perf_counter()
    for _ in loader:
        after_each_batch()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
