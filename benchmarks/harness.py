"""Runs the sides of a case in turn, each in a new process, and reports medians and ratios."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

OURS = "Symbol Zoo"
# With these, glibc keeps the memory that is freed in each step, as it does for the zoo's trainer.
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
# Taken before this process loads MXNet, when the zoo sets its threads for all children too
_ENVIRONMENT = dict(os.environ)

# Samples per second, or several named ones from one process
Side = Callable[[], float | dict[str, float]]


class SideFailedError(SystemExit):
    """Ends the benchmark with its message, unless it is caught."""


@dataclass(frozen=True)
class Case:
    title: str
    ours: Side
    peers: Mapping[str, Side]
    # With it, each speed is also given as a share of the machine's matrix-multiply rate.
    flops_per_sample: float | None = None


def report(
    case: Case, rounds: int, deadline: float | None = None, keep: Callable[[str, float], None] | None = None
) -> dict[str, Any]:
    """Run the sides in turn, and compare them. After the first, no round starts that would miss the deadline.

    Ratios are taken within each round, since the machine's own speed drifts from one to the next.
    """
    start = time.monotonic()
    speeds: dict[str, list[float]] = {}
    rates, sides = [], [(OURS, case.ours), *case.peers.items()]
    for number in range(rounds):
        now = time.monotonic()
        if deadline and number and now + (now - start) / number > deadline:
            break
        if case.flops_per_sample:
            rates.append(number_from(["-m", "benchmarks.matmul"]))
        for name, measure in sides[:: -1 if number % 2 else 1]:
            found = measure()
            for suffix, speed in found.items() if isinstance(found, dict) else [("", found)]:
                speeds.setdefault(name + suffix, []).append(speed)
                if keep:
                    keep(name + suffix, speed)
    result: dict[str, Any] = {"title": case.title, "sides": {}}
    for name, values in speeds.items():
        side: dict[str, Any] = result["sides"].setdefault(name, {"samples_per_second": spread(values)})
        if name != OURS:
            side["ours_over_this"] = spread([a / b for a, b in zip(speeds[OURS], values, strict=True)])
        if case.flops_per_sample:
            result["matmul_flops"] = spread(rates)
            side["share_of_matmul"] = (
                statistics.median(values) * case.flops_per_sample / statistics.median(rates)
            )
    _show(result)
    return result


def spread(values: Sequence[float]) -> dict[str, Any]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values), "rounds": [*values]}


def written(figure: Mapping[str, float], digits: int) -> str:
    return "{:,.{n}f} ({:,.{n}f} to {:,.{n}f})".format(
        figure["median"], figure["min"], figure["max"], n=digits
    )


def _show(result: dict[str, Any]) -> None:
    print(f"\n{result['title']}")
    digits = 0 if result["sides"][OURS]["samples_per_second"]["median"] > 100 else 2
    for name, side in result["sides"].items():
        share = f"{side['share_of_matmul']:4.0%} of matmul  " if "share_of_matmul" in side else ""
        ratio = f"ours is {written(side['ours_over_this'], 2)} x" if name != OURS else ""
        print(
            f"  {name:36}{written(side['samples_per_second'], digits):28}{share}{ratio}".rstrip(), flush=True
        )


def python(
    arguments: Sequence[object],
    interpreter: str = sys.executable,
    cwd: Path | None = None,
    /,
    **environment: str,
) -> str:
    command = [interpreter, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=_ENVIRONMENT | environment, capture_output=True, text=True)
    if result.returncode:
        raise SideFailedError(f"{' '.join(command)} failed:\n{result.stderr}")
    return result.stdout


def number_from(
    arguments: Sequence[object], interpreter: str = sys.executable, /, **environment: str
) -> float:
    return float(python(arguments, interpreter, **environment).split()[-1])


def mxnet_peer(*arguments: object, **environment: str) -> Side:
    return lambda: number_from(["-m", "benchmarks.peers", *arguments], **environment)


def torch_peer(interpreter: str, *arguments: object, **environment: str) -> Side:
    return lambda: number_from(["-m", "benchmarks.torch_peers", *arguments], interpreter, **environment)
