"""``make bench``: Symbol Zoo beside stock MXNet and PyTorch."""

import platform
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import click

from benchmarks import inference, loading, packing, scaling, training
from benchmarks.harness import python, report
from benchmarks.inputs import Inputs
from zoo import ZooError
from zoo.runtime.cores import usable_cores
from zoo.runtime.memory import free_memory
from zoo.storage import write_json

_Folder = click.Path(exists=True, file_okay=False, path_type=Path)
_CASES = {
    "loader": loading.cases,
    "training": training.cases,
    "inference": inference.cases,
    "torch": training.engine_cases,
    "packing": packing.cases,
}
_GROUPS = [*_CASES, "scaling"]
_PACKAGES = ("symbol-zoo", "mxnet", "gluoncv", "torch", "onnxruntime", "numpy", "simplejpeg")
_PEER_VERSIONS = (
    "import timm, torch, torchvision; print(*(m.__version__ for m in (timm, torch, torchvision)))"
)


@click.command()
@click.option("--mnist", type=_Folder, help="MNIST's IDX files.  [default: download them]")
@click.option("--photos", type=_Folder, help="JPEG photographs.  [default: generated noise]")
@click.option("--peer-python", help="A Python that has timm and torchvision. Without it they are left out.")
@click.option("--only", type=click.Choice(_GROUPS), multiple=True, help="May be repeated.")
@click.option("--rounds", default=3, show_default=True, type=click.IntRange(1))
@click.option(
    "--json",
    "target",
    type=click.Path(dir_okay=False, path_type=Path),
    help="[default: runs/bench-TIME.json]",
)
def main(only: tuple[str, ...], rounds: int, target: Path | None, **given: Any) -> None:
    machine, cases = _machine(given["peer_python"]), list[dict[str, Any]]()
    target = target or Path(time.strftime("runs/bench-%Y%m%d-%H%M%S.json"))
    target.parent.mkdir(parents=True, exist_ok=True)
    print(f"{machine['processor']}, {machine['cores']} cores, {machine['vectors']}")
    print(f"Samples per second: the median (range) of {rounds} rounds")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for result in _results(Inputs(Path(scratch), **given), only or _GROUPS, rounds):
                cases.append(result)  # Written after each, since the whole takes long.
                write_json(
                    target, {"format_version": 1, "machine": machine, "rounds": rounds, "cases": cases}
                )
        except ZooError as error:
            sys.exit(f"Error: {error}")
    print(f"\nWrote {target}")


def _results(inputs: Inputs, groups: tuple[str, ...] | list[str], rounds: int) -> Iterator[dict[str, Any]]:
    for group in groups:
        if group == "scaling":
            yield scaling.report(inputs, rounds)
        else:
            yield from (report(case, rounds) for case in _CASES[group](inputs))
        if group == "loader":
            yield loading.python_cost(inputs, rounds)


def _machine(peer_python: str | None) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", cpuinfo)
    peers = python(["-c", _PEER_VERSIONS], peer_python).split() if peer_python else []
    return {
        "processor": name[1] if name else platform.machine(),
        "vectors": next((one for one in ("avx512f", "avx2", "avx") if one in cpuinfo), "no AVX"),
        "cores": usable_cores(),
        "free_memory_bytes": free_memory(),
        "system": platform.platform(),
        "python": platform.python_version(),
        "packages": {package: metadata.version(package) for package in _PACKAGES},
        "peer_packages": dict(zip(("timm", "torch", "torchvision"), peers, strict=False)),
    }


main()
