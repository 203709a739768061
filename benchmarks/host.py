"""What the training process itself spends, which decides how many cards one host can feed."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import pairwise
from typing import Any

import train
import zoo
from benchmarks.harness import python, spread, written
from benchmarks.inputs import Inputs
from zoo.data import Augment, Loader

BATCH, _RECORDS = 64, 1536
_BUSY_SHARE = 0.7
_REPLICAS, _STEPS = 4, 12
# Each function below, with its line in the report
_FIGURES = {
    "spinning_over_sleeping": ("One worker: a caller that spins, over one that sleeps", 2),
    "microseconds_an_image": ("Loading, in µs of the calling process an image", 1),
    "milliseconds_a_step": (
        f"resnet50_v2 on {_REPLICAS} MXNet replicas, in ms of the training thread a step",
        1,
    ),
}


def report(inputs: Inputs, rounds: int) -> dict[str, Any]:
    title, records = "The training process's own cost", inputs.records(count=_RECORDS)
    print(f"\n{title}")
    result: dict[str, Any] = {"title": title}
    for name, (line, digits) in _FIGURES.items():
        result[name] = spread([json.loads(python(["-m", __name__, name, records])) for _ in range(rounds)])
        print(f"  {line:76}{written(result[name], digits)}", flush=True)
    return result


def spinning_over_sleeping(records: str) -> float:
    """Compare two callers that each take 70 % of a batch's time. The one that spins holds the GIL."""
    loader = _warm_loader(records, workers=1)
    busy = _BUSY_SHARE * _seconds_of_epoch(loader) / len(loader)

    def spin() -> None:
        end = time.perf_counter() + busy
        while time.perf_counter() < end:
            pass

    return _seconds_of_epoch(loader, lambda: time.sleep(busy)) / _seconds_of_epoch(loader, spin)


def microseconds_an_image(records: str) -> float:
    """Measure the processor time of all this process's threads."""
    loader = _warm_loader(records, workers=None)
    start = time.process_time()
    _seconds_of_epoch(loader)
    return (time.process_time() - start) / _RECORDS * 1e6


def milliseconds_a_step(records: str) -> float:
    """Measure the thread that drives all replicas: its Python, and MXNet's queueing. Each has one image."""
    clock: list[float] = []
    with tempfile.TemporaryDirectory() as run_dir, redirect_stdout(sys.stderr):
        train.fit(
            zoo.get_model("resnet50_v2", seed=0),
            records,
            augment=Augment(),
            callbacks=[lambda _event: clock.append(time.thread_time())],
            batch_size=_REPLICAS,
            cpu_replicas=_REPLICAS,
            lr=0.001,
            max_steps=_STEPS,
            run_dir=run_dir,
        )
    return statistics.median(later - earlier for earlier, later in pairwise(clock)) * 1e3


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
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
