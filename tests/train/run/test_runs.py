import io
import json
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

import train
import zoo
from tests.support import board, first, largest_difference, metrics, train_command
from train.reporting.pictures import confusion_picture
from zoo.data import Augment
from zoo.data.loader.batcher import Batcher
from zoo.tasks import TASKS

RECIPE = {"epochs": 3, "batch_size": 32, "schedule": "step", "lr_steps": [1.5], "log_interval": 1}


def fit(data, dropout=0.0, **settings):
    model = zoo.get_model("mlp", dropout=dropout, seed=0)
    return model, train.fit(model, first(data, 150), first(data, 50), **{**RECIPE, **settings})


def start_long_run():
    arguments = ["run_dir=run", "epochs=10000", "checkpoint_interval=7", "log_interval=1"]
    process = subprocess.Popen([sys.executable, "-m", "train", *arguments], stdout=subprocess.DEVNULL)
    deadline = time.monotonic() + 120
    while not Path("run/checkpoints/best").exists():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return process


def saved_step():
    return json.loads(Path("run/checkpoints/last/training.json").read_text())["step"]


def test_tensorboard_reads_everything_back(digits):
    model, summary = fit(digits, run_dir="run", lr=0.03)
    events = board("run")
    for split, names in {
        "train": ["loss", "top1", "top5", "lr", "samples_per_second", "data_wait"],
        "val": ["loss", "top1", "top5"],
    }.items():
        for name in names:
            logged = {one["step"]: one[name] for one in metrics("run", split) if name in one}
            assert {one.step: one.value for one in events.Scalars(f"{split}/{name}")} == pytest.approx(logged)
    assert [one.step for one in events.Scalars("val/top1")] == [5, 10, 15]
    assert events.Scalars("val/top1")[-1].value == pytest.approx(summary["val_top1"])

    nodes = events.Graph().node
    assert [node.op for node in nodes].count("FullyConnected") == 3
    assert {source for node in nodes for source in node.input} < {node.name for node in nodes}
    assert len(nodes) == len(model.summary().layers) + len(model.params) + 1
    assert events.Images("train/batch")[0].width == 4 * 30
    content = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    values = HParamsPluginData.FromString(content).session_start_info.hparams
    assert (values["lr"].number_value, values["model.name"].string_value) == (0.03, "mlp")


def test_tensorboard_gets_histograms_the_confusion_matrix_and_mistakes(digits):
    start = zoo.get_model("mlp", seed=0)
    model, _ = fit(digits, run_dir="run", max_steps=1, lr=0.1, weight_decay=0, calibrate=False)
    events = board("run")
    for name, weight in model.params.items():
        for group, values in (("weights", weight), ("gradients", (start.params[name] - weight) / 0.1)):
            histogram = events.Histograms(f"{group}/{name}")[0].histogram_value
            assert (histogram.num, histogram.max) == pytest.approx((values.size, values.max()), rel=1e-3)
    assert events.Images("val/worst_mistakes")[0].width > 1000
    picture = np.array(Image.open(io.BytesIO(events.Images("val/confusion")[0].encoded_image_string)))
    is_blank = (picture[-406:-8:40, -406:-8:40] == 255).all(axis=2)  # A corner of each cell
    assert np.array_equal(is_blank, model.evaluate(first(digits, 50)).confusion == 0)


def test_the_worst_mistakes_are_the_most_confident_ones():
    generator = np.random.default_rng(0)
    logits, labels = generator.standard_normal((200, 3000), np.float32), generator.integers(0, 3000, 200)
    result = TASKS["classification"].new_metrics(zoo.get_model("mlp", widths=[1], num_classes=3000).card)
    for rows in np.split(np.arange(200), 8):
        result.add(rows, logits[rows], labels[rows])
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(200), labels]
    assert [result.result(one.row).sample for one in result.mistakes()][:18] == np.argsort(-losses)[
        :18
    ].tolist()
    assert confusion_picture(result.pairs(), ["class"] * 3000).size == (1000, 1000)


def test_a_profile_counts_each_operator_and_changes_no_weight(digits, capsys):
    plain, _ = fit(digits)
    for _ in range(2):
        assert largest_difference(plain, fit(digits, profile=True)[0]) == 0
        calls = dict(re.findall(r"^  (\w+) +([\d.]+) .*%$", capsys.readouterr().out, re.MULTILINE))
        assert [calls[name] for name in ("FullyConnected", "sgd_mom_update")] == ["3", "2"]


def test_training_needs_no_shared_memory_and_no_worker_process(digits):
    def look(event):
        links = [str(path.resolve()) for path in Path("/proc/self/fd").iterdir()]
        children = [path.read_text() for path in Path("/proc/self/task").glob("*/children")]
        seen.append(({one for one in links if "/dev/shm" in one}, "".join(sorted(children))))

    seen = []
    look(None)
    fit(digits, augment=Augment(), workers=2, callbacks=[look])
    assert seen == [seen[0]] * (1 + 15 + 3)


@pytest.mark.parametrize(("failure", "raised"), [(SystemError, SystemError), (MemoryError, zoo.ZooError)])
def test_a_dying_loader_worker_ends_the_run_with_a_checkpoint(failure, raised, digits, monkeypatch):
    def fill(batcher, rows, part, original=Batcher.fill):
        if rows.places[0] > 200:
            raise failure
        return original(batcher, rows, part)

    unbroken, _ = fit(digits, augment=Augment())
    with monkeypatch.context() as patch:
        patch.setattr(Batcher, "fill", fill)
        with pytest.raises(raised):
            fit(digits, augment=Augment(), run_dir="run")
    assert saved_step() == 7
    assert largest_difference(unbroken, fit(digits, augment=Augment(), run_dir="run", resume=True)[0]) == 0


def test_best_is_the_checkpoint_of_the_best_validation(digits):
    model = zoo.get_model("mlp", seed=0)
    images, labels = first(digits, 200)
    summary = train.fit(model, digits, (images, (labels + 1) % 10), epochs=4, lr=0.01, run_dir="run")
    best = [record for record in metrics("run", "val") if record["is_best"]][-1]
    assert best["step"] < summary["steps"]
    saved = zoo.import_model("run/checkpoints/best")
    hits = saved(saved.preprocess.normalize(images)).argmax(axis=1) == (labels + 1) % 10
    assert hits.mean() == best["top1"] == summary["best_val_top1"]
    assert largest_difference(model, zoo.import_model("run/checkpoints/last")) == 0


def test_a_run_resumes_on_other_devices_but_not_with_another_recipe(digits):
    fit(digits, run_dir="run", max_steps=4)
    with pytest.raises(zoo.ZooError, match=r"lr: was 0\.05, now 0\.2"):
        fit(digits, run_dir="run", resume=True, lr=0.2)
    with pytest.raises(zoo.ZooError, match="resume=true"):
        fit(digits, run_dir="run")
    assert (
        largest_difference(fit(digits)[0], fit(digits, run_dir="run", resume=True, cpu_replicas=3)[0]) < 1e-5
    )


def test_a_resume_refuses_other_training_images_and_forgets_the_best_of_another_validation_set(digits):
    images, labels = data = first(digits, 64)

    def resumed(train_data, val_data, epochs):
        model = zoo.get_model("mlp", seed=0)
        return train.fit(model, train_data, val_data, epochs=epochs, run_dir="run", resume=True)

    assert resumed(data, data, 20)["best_val_top1"] > 0.8
    assert resumed(data, (images, (labels + 1) % 10), 21)["best_val_top1"] < 0.2
    with pytest.raises(zoo.ZooError, match="data: was 64 samples"):
        resumed((255 - images, labels), data, 22)


def test_a_users_files_are_not_overwritten(digits):
    Path("config.yaml").write_text("mine")
    with pytest.raises(zoo.ZooError, match=r"would overwrite its config\.yaml"):
        fit(digits, run_dir=".")
    assert Path("config.yaml").read_text() == "mine"


def test_two_runs_in_one_second_get_two_folders(digits, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda *_: "now")
    assert [fit(digits, max_steps=1)[1]["run_dir"] for _ in range(2)] == ["runs/now_mlp", "runs/now_mlp_2"]


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(digits):
    with pytest.raises(
        zoo.ZooError, match=r"diverged.*\n.*checkpoints/last.*\n.*at step 5.*checkpoints/best"
    ):
        fit(digits, run_dir="run", lr_steps=[1], lr_factor=1e15)
    assert saved_step() == 5
    assert all(np.isfinite(array).all() for array in zoo.import_model("run/checkpoints/last").params.values())
    assert "diverged" in Path("run/train.log").read_text()


@pytest.mark.parametrize("replicas", [1, 2])
def test_divergence_names_the_first_layer_that_is_not_finite(replicas, digits):
    model = zoo.get_model("mlp", seed=0)
    model.params["fc1_weight"] *= 1e25
    model.params["fc2_weight"] = np.abs(model.params["fc2_weight"]) * 1e25
    with pytest.raises(zoo.ZooError, match=r"at step 1, .* not finite is fc2 \(FullyConnected\)"):
        train.fit(model, digits, cpu_replicas=replicas)


def test_a_failed_write_keeps_the_previous_checkpoint(digits):
    before, _ = fit(digits, run_dir="run", max_steps=2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))  # Less than the weights
    try:
        with pytest.raises(zoo.ZooError, match=r"Cannot write run/checkpoints/last.*resume=true"):
            fit(digits, run_dir="run", resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert largest_difference(before, zoo.import_model("run/checkpoints/last")) == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.thorough
def test_a_signal_saves_the_current_step(number):
    process = start_long_run()
    process.send_signal(number)
    assert process.wait(60) in (128 + number, -number)
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["steps"] == saved_step() == metrics("run", "train")[-1]["step"]
    assert not summary["finished"]


@pytest.mark.thorough
def test_a_running_job_keeps_its_folder_and_survives_a_kill(digits):
    process = start_long_run()
    try:
        with pytest.raises(zoo.ZooError, match="Another run is using"):
            fit(digits, run_dir="run", resume=True)
    finally:
        process.kill()
        process.wait()
    end = saved_step() + 20
    train_command("epochs=10000", "log_interval=1", "resume=true", f"max_steps={end}")
    assert [one["step"] for one in metrics("run", "train")] == list(range(1, end + 1))
    assert [one.step for one in board("run").Scalars("train/loss")] == list(range(1, end + 1))
