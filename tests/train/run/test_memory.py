import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies

import train
import zoo
from tests.support import first, put, python, zoo_command
from zoo.diagnostics.capacity import largest_batch
from zoo.errors import OutOfMemoryError
from zoo.system import memory
from zoo.system.trial import call_in_child


@given(
    strategies.integers(0, 50_000),
    strategies.integers(1, 70_000),
    strategies.sampled_from([0, 0.5, 1, 2]),
    strategies.sampled_from([1, 4]),
)
def test_the_search_ends_within_two_percent(true, most, power, unit):
    def peak_at(size):
        tried.append(size)
        if size > true:
            raise OutOfMemoryError
        return 1000 + size**power

    tried = []
    found, largest = largest_batch(peak_at, 1000 + true**power, most, unit), min(true, most)
    assert 0.98 * (largest - largest % unit) <= found <= largest
    assert found % unit == 0
    assert len(set(tried)) == len(tried) <= (8 if power == 1 else 60)


@pytest.mark.thorough
def test_a_child_that_is_too_large_hangs_or_crashes_harms_nothing():
    assert call_in_child(os.getpid) != os.getpid()
    with pytest.raises(OutOfMemoryError):
        call_in_child(time.sleep, 60, memory=20e6)
    with pytest.raises(OutOfMemoryError):
        call_in_child(signal.raise_signal, signal.SIGKILL)
    with pytest.raises(zoo.ZooError, match="crashed: Illegal instruction"):
        call_in_child(signal.raise_signal, signal.SIGILL)
    with pytest.raises(zoo.ZooError, match="no answer within 1 s"):
        call_in_child(time.sleep, 60, seconds=1)


def test_a_child_does_not_outlive_a_killed_parent():
    put(
        "hold.py",
        b"import time\ndef hold():\n    f = open('pipe', 'w')\n    time.sleep(100)\n    f.write('alive')",
    )
    os.mkfifo("pipe")
    parent = subprocess.Popen(
        [sys.executable, "-c", "import hold, zoo.system.trial as c; c.call_in_child(hold.hold)"],
        env=os.environ | {"TMPDIR": "."},
    )
    with Path("pipe").open() as pipe:
        parent.kill()
        assert (parent.wait(), pipe.read()) == (-signal.SIGKILL, "")


@pytest.mark.thorough
def test_auto_finds_a_batch_within_the_limit_and_a_resume_keeps_it(capsys, monkeypatch):
    monkeypatch.setattr("zoo.diagnostics.capacity._PRECISION", 0.3)  # Each trial is a process.

    def fit(limit, max_steps):
        model = zoo.get_model("mlp", num_classes=2, widths=[], input_shape=(3, 256, 256))
        settings = {"batch_size": "auto", "memory_limit": limit, "run_dir": "run", "resume": True, "lr": 0}
        return train.fit(model, data, max_steps=max_steps, cpu_replicas=2, **settings)["batch_size"]

    data = np.zeros((300, 256, 256, 3), np.uint8), np.arange(300) % 2
    with pytest.raises(zoo.ZooError, match="Not even a batch of 2 fits"):
        fit(0.05, 1)
    size = fit(0.5, 1)  # Without any image, a process takes from 0.3 to 0.4 GB.
    assert 10 < size < 200  # Each image takes over 2 MB.
    assert f"A batch of {size} takes 0." in capsys.readouterr().out
    assert fit(0.05, 2) == size


@pytest.mark.thorough
def test_a_search_that_is_ended_leaves_nothing_behind(machine):
    Path("temporary").mkdir()
    environment = {"TMPDIR": str(Path("temporary").resolve())}
    process = machine.start(sys.executable, "-m", "train", "batch_size=auto", env=environment)
    process.wait_for("A batch of 1 takes")
    process.terminate()
    process.finish(-signal.SIGTERM)
    assert not list(Path("temporary").iterdir())


@pytest.mark.thorough
def test_the_benchmark_reports_speed_memory_and_the_largest_batch(monkeypatch):
    monkeypatch.setattr("zoo.diagnostics.capacity._PRECISION", 0.3)  # Each trial is a process.
    options = ["--option", "widths=[]", "--input-shape", "3,256,256", "--seconds", 0, "--batch-size", 64]
    report = zoo_command("benchmark", "mlp", *options, "--memory-limit", 0.5, "--json")
    assert (report["options"], report["device"]["kind"]) == ({"widths": []}, "cpu")
    for mode in ("training", "inference"):
        assert 64 * 3 * 256 * 256 * 4 < report[mode]["peak_bytes"] < 0.5e9
        assert report[mode]["samples_per_second"] > 0
    assert 64 <= report["largest_batch"] < 0.5e9 / (3 * 256 * 256 * 4)
    with pytest.raises(zoo.ZooError, match="does not compute in float16"):
        zoo_command("benchmark", "mlp", "--precision", "float16")


@pytest.mark.thorough
def test_a_run_that_cannot_fit_is_refused_with_advice(digits, monkeypatch, tmp_path):
    monkeypatch.setattr("train.engines.memory.free_memory", lambda: 5e7)
    monkeypatch.setattr("train.engines.memory.free_swap", lambda: 0)
    with pytest.raises(zoo.ZooError, match=r"64 images at once.*accumulate=2.*batch_size=auto"):
        train.fit(zoo.get_model("convnet9"), digits)
    assert not list(tmp_path.iterdir())
    assert train.fit(zoo.get_model("convnet9"), first(digits, 64), epochs=1, accumulate=4)["finished"]


@pytest.mark.parametrize("prelu", [False, True])
def test_a_run_that_may_not_fit_is_warned(prelu, digits, monkeypatch, capsys):
    monkeypatch.setattr(
        "train.engines.memory.free_memory", lambda: 5e7
    )  # 8 images take 20 MB, or 75 with PReLU.
    train.fit(zoo.get_model("convnet9", prelu=prelu), first(digits, 8), epochs=1)
    assert ("may be killed for lack of memory" in capsys.readouterr().out) == prelu


@pytest.mark.thorough
def test_a_failed_allocation_gives_advice_and_no_trace():
    script = """if True:
        import resource, sys, train.run, train.cli
        train.run.check_room = lambda *_: None
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
        train.cli.main()"""
    result = python("-c", script, "model=convnet9", "model.filters=256", "data.size=64", "batch_size=5000")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: Step 1 failed: out of memory. accumulate=2")
    assert result.stderr.count("\n") == 1


def test_a_containers_limit_counts_and_its_page_cache_does_not(monkeypatch, tmp_path):
    put("memory.max", b"5000000\n")
    put("memory.stat", b"anon 1000000\nfile 3000000\n")
    monkeypatch.setattr(memory, "_CGROUPS", [(tmp_path, "", "memory.max")])
    assert memory.free_memory() == 4_000_000
    put("memory.max", b"max\n")
    assert memory.free_memory() > 100_000_000
