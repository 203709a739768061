"""The loader alone: a random resized crop to 224 and a mirror, into uint8 batches."""

import json
import sys
import time
from functools import partial
from importlib import metadata
from pathlib import Path

from benchmarks.harness import Case, Side, mxnet_peer, number_from, python, torch_peer
from benchmarks.inputs import RECORDS, Inputs
from zoo.data import Augment, Loader
from zoo.system.parallel import default_workers

BATCH = 64


def cases(inputs: Inputs) -> list[Case]:
    small, workers = inputs.records(480), default_workers()
    of_mxnet = {
        "ImageRecordIter": mxnet_peer("record_iter", small, BATCH, 1),
        f"{workers} ImageRecordIters side by side": mxnet_peer("record_iter", small, BATCH, workers),
        "Gluon DataLoader": mxnet_peer("gluon_loader", small, BATCH, workers, OMP_NUM_THREADS="1"),
    }
    of_torch = {
        "PyTorch DataLoader, Pillow": torch_peer(inputs.peer_python, "loader", inputs.folder(), BATCH)
    }
    return [
        Case(
            f"Loader, {inputs.kind} {title}, {workers} workers",
            partial(_ours, path),
            peers | _dali(path, workers),
        )
        for title, path, peers in (
            ("at 480 px", small, of_mxnet),
            ("as they are", inputs.records(), of_torch),
        )
    ]


def speeds(path: str) -> dict[str, float]:
    """Time two epochs. The first starts the workers, and reads each file to its end to check it."""
    loader = Loader(path, BATCH, shuffle=True, augment=Augment())
    first, later = (RECORDS / _seconds_of_epoch(loader) for _ in range(2))
    return {"": later, ", first epoch": first}


def _seconds_of_epoch(loader: Loader) -> float:
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


def _ours(path: Path) -> dict[str, float]:
    return json.loads(python(["-m", "benchmarks.loading", path]))


def _dali(path: Path, threads: int) -> dict[str, Side]:
    if not any(metadata.distributions(name="nvidia-dali-cuda120")):
        print("nvidia-dali-cuda120 is not installed, so DALI is left out.")
        return {}
    arguments = ["-m", "benchmarks.dali_peer", path, BATCH, RECORDS // BATCH, threads]
    return {"DALI, on the CPU": partial(number_from, arguments)}


if __name__ == "__main__":
    print(json.dumps(speeds(sys.argv[1])))
