"""The fine-tuning benchmark's bookkeeping, and what its synthetic sets promise."""

import json
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from PIL import Image

from benchmarks import fine_tuning, synthetic_sets
from benchmarks.harness import SideFailedError


def test_an_interrupted_benchmark_runs_only_what_is_missing(monkeypatch):
    for name in "ab":
        Path("sets", name, "train").mkdir(parents=True)
    calls = []

    def run_peer(cell, _folder):
        calls.append((cell.set, cell.seed))
        if len(calls) == 2:
            raise SideFailedError("no memory")
        return {"accuracy": {"a": 0.5, "b": 0.7}[cell.set] + cell.seed / 10, "seconds": 3}

    monkeypatch.setattr(fine_tuning, "_run_peer", run_peer)
    arguments = "sets --column probe --backbone resnet18 --seed 0 --seed 1 --results done.jsonl"
    first, second = (CliRunner().invoke(fine_tuning.main, arguments) for _ in range(2))
    assert (first.exit_code, second.exit_code) == (1, 0)
    assert (
        "| a | resnet18 | 55.0 % in 3 s |\n| b | resnet18 | - |\n| **Mean** | resnet18 | - |" in first.output
    )
    assert "| **Mean** | resnet18 | 65.0 % in 3 s |" in second.output
    assert calls[4:] == [("b", 0)]
    assert json.loads(Path("done.jsonl").read_text().splitlines()[-1])["accuracy"] == 0.7


def test_edge_marks_lie_outside_the_central_square():
    paths = sorted(synthetic_sets.edge_marks(Path("set"), count=12, side=64).glob("*/*/*"))
    assert len({path.read_bytes() for path in paths}) == 24
    for path in paths:
        is_ink = np.asarray(Image.open(path).convert("L")) < 65
        middle = is_ink.shape[1] // 2
        assert is_ink.any() == (path.parent.name != "sound")
        assert not is_ink[:, middle - 32 : middle + 32].any()


def test_scans_use_12_of_16_bits():
    for path in synthetic_sets.scans(Path("set"), count=3, side=32).glob("*/*/*"):
        pixels = np.asarray(Image.open(path))
        assert pixels.dtype == np.uint16
        assert 1024 < pixels.max() < 4096
