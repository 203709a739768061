"""``model=auto`` and ``train.auto``, on two tiny models that stand in for the catalog's, and on real ones."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import train
import zoo
from tests.colours import built, folder_of, images_of, residual
from tests.support import largest_difference, python, randomize, train_command, train_refusal
from train.command.auto import pooling, search
from train.command.auto.costs import Way
from train.plan.probing.views import Views
from zoo import ZooError, mx
from zoo.builders import vit
from zoo.pretrained import catalog

COLOURS = ["blue", "green", "red"]
DATA = ["model=auto", "data.root=images", "data.size=16", "data.val_fraction=0.25", "threads=1"]


def colour_blind(data, num_classes):
    return residual(mx.sym.mean(data, axis=1, keepdims=True), num_classes)


@pytest.fixture
def tiny_zoo(register, monkeypatch):
    """The colour-blind model is tried first. It gives the names of the models that have been opened."""
    models = {one.__name__: randomize(built(one, ["a", "b"])) for one in (colour_blind, residual)}
    opened = []

    def get_model(name, **_):
        opened.append(name)
        if name not in models:
            raise ZooError("Cannot download it.")
        model = models[name]
        return zoo.Model(model.symbol, dict(model.params), replace(model.card, trained=True))

    monkeypatch.setattr(zoo, "get_model", get_model)
    monkeypatch.setattr(search, "CANDIDATES", {"colour_blind": 1, "offline": 1, "residual": 1, "huge": 1e12})
    entry = catalog.find("resnet18_v1b")
    monkeypatch.setattr(catalog, "find", lambda name, tag=None: replace(entry, model=name))
    folder_of("images", COLOURS)
    return opened


def test_every_candidate_may_be_used_commercially_and_needs_no_other_framework():
    for weights in map(catalog.find, search.CANDIDATES):
        assert weights.licence == "Apache-2.0"
        assert weights.model in zoo.list_models()
        assert weights.checked_with_real_file


def test_the_best_is_trained_and_a_stopped_run_resumes_without_searching(tiny_zoo):
    output, _ = train_command(*DATA, "epochs=2", run_dir="whole")
    table = {line.split()[0]: line for line in output.partition("model=auto tried:\n")[2].splitlines()}
    assert "accuracy 100.0%" in table["residual"]
    assert "chosen: trains for 2 epochs" in table["residual"]
    assert "chosen" not in table["colour_blind"]
    assert "cannot be used" in table["offline"]
    assert "no time" in table["huge"]
    assert "huge" not in tiny_zoo
    assert "mirror: the probe" in Path("whole/train.log").read_text()
    config = yaml.safe_load(Path("whole/config.yaml").read_text())
    assert (config["model"], config["pretrained"], config["epochs"]) == ({"name": "residual"}, True, 2)

    train_command(*DATA, "epochs=2", "max_steps=1", run_dir="stopped")
    train_command("--config-dir", "stopped", "resume=true", "max_steps=2", run_dir="stopped")
    tiny_zoo.clear()
    train_command(*DATA, "epochs=2", "resume=true", run_dir="stopped")
    assert tiny_zoo == ["residual"]
    assert largest_difference(zoo.import_model("whole"), zoo.import_model("stopped")) == 0


def test_a_script_gets_a_multi_label_model_and_its_settings_win(tiny_zoo):
    data = images_of(["red", "green", "yellow"], each=12)
    flags = [[label != 1, label != 0] for label in data[1]]
    settings = {"freeze": "backbone", "mirror": False, "size": 16, "epochs": 3, "run_dir": "run"}
    model = train.auto((data[0], flags), threads=1, **settings)
    assert (model.name, model.task) == ("residual", "multi_label")
    assert model.evaluate((data[0], flags)).map == 1
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"]["mirror"] is False
    assert json.loads(Path("run/run.json").read_text())["kept_views"] == 1


@pytest.mark.parametrize(("most_classes", "options"), [(3, {"pooled_blocks": 4}), (2, {})])
def test_dinov2s_earlier_blocks_are_read_if_they_help_a_few_classes(monkeypatch, most_classes, options):
    get_model = zoo.get_model

    def with_a_blind_last_block(name, pretrained, **given):
        model = get_model(name, num_classes=2, seed=0, **given)
        model.params["encoder.layer.3.mlp.fc2.bias"][:] = 1e9 * np.arange(1, 17)  # It drowns the image.
        return zoo.Model(model.symbol, model.params, replace(model.card, trained=True))

    monkeypatch.setitem(vit.SIZES, "small", (16, 4, 2))
    monkeypatch.setattr(zoo, "get_model", with_a_blind_last_block)
    monkeypatch.setattr(search, "CANDIDATES", {"dinov2_small": 1})
    monkeypatch.setattr(pooling, "_MOST_CLASSES", most_classes)
    folder_of("images", COLOURS)
    settings = [*DATA, "data.size=14", "epochs=2", "freeze=backbone"]
    train_command(*settings, run_dir="run")
    assert yaml.safe_load(Path("run/config.yaml").read_text())["model"] == {"name": "dinov2_small"} | options
    accuracy = zoo.import_model("run").evaluate(images_of(COLOURS, seed=1)).top1
    assert accuracy == pytest.approx(1 if options else 1 / 3)

    train_command(*settings, "max_steps=1", run_dir="stopped")
    train_command(*settings, "resume=true", run_dir="stopped")
    assert largest_difference(zoo.import_model("run"), zoo.import_model("stopped")) == 0


def test_dinov2s_earlier_blocks_are_left_out_if_they_distract(monkeypatch):
    get_model, embed = zoo.get_model, Views._batch

    def tiny(name, pretrained, **given):
        model = get_model(name, num_classes=2, seed=0, **given)
        return zoo.Model(model.symbol, model.params, replace(model.card, trained=True))

    def with_noise_in_earlier_blocks(views, batcher, view, number):
        features = embed(views, batcher, view, number)
        for half in np.hsplit(features.values, 2):
            half[:, 16:] = np.random.default_rng(number).normal(size=half[:, 16:].shape)
        return features

    monkeypatch.setitem(vit.SIZES, "small", (16, 4, 2))
    monkeypatch.setattr(zoo, "get_model", tiny)
    monkeypatch.setattr(Views, "_batch", with_noise_in_earlier_blocks)
    monkeypatch.setattr(search, "CANDIDATES", {"dinov2_small": 1})
    folder_of("images", COLOURS)
    output, _ = train_command(*DATA, "data.size=14", "epochs=2", "freeze=backbone", run_dir="run")
    assert "pooled_blocks=1: a loss of" in output
    assert yaml.safe_load(Path("run/config.yaml").read_text())["model"] == {"name": "dinov2_small"}
    assert zoo.import_model("run").evaluate(images_of(COLOURS, seed=1)).top1 == 1


@pytest.mark.thorough
def test_the_limits_rule_models_out(tiny_zoo, monkeypatch):
    output, _ = train_command(*DATA, "minutes=0.001", "epochs=2")
    assert set(tiny_zoo) == {"colour_blind"}
    assert "chosen: trains only the head" in output

    monkeypatch.setattr(
        search, "_milliseconds_for_one_image", lambda model: 9 if model.name == "residual" else 2
    )
    output, _ = train_command(*DATA, "max_latency_ms=5", "epochs=1", run_dir="quick")
    assert "over max_latency_ms" in output
    assert zoo.import_model("quick").name == "colour_blind"
    assert "takes 2.0 ms" in train_refusal(*DATA, "max_latency_ms=1")
    assert "holds a run" in train_refusal(*DATA, "run_dir=quick")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("minutes=3", "minutes belongs to model=auto"),
        ("model=auto minutes=0", "minutes must be a number above 0"),
        ("model=auto +model.dropout=0.1", "Leave out their options"),
        ("model=auto probe=false", "chooses by probing"),
        ("model=auto dist=local", "does not go with dist"),
        ("model=auto", "data=folder needs its images"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    assert message in train_refusal(*settings.split())


@pytest.mark.thorough
def test_real_models_need_no_pytorch_and_the_run_repeats_and_exports(downloaded):
    for name in ("mobilenetv3_small_100", "dinov2_small"):
        downloaded(name)
    folder_of("images", COLOURS)
    script = """
import sys
sys.modules["torch"] = None
import train
from train.command.auto import search
search.CANDIDATES = {"dinov2_small": 1, "mobilenetv3_small_100": 1}
train.auto("images", size=56, freeze="backbone", run_dir="run").export("net.onnx")
"""
    result = python("-c", script)
    assert not result.returncode, result.stderr
    assert zoo.import_model("net.onnx").evaluate(folder_of("test", COLOURS, seed=1)).top1 == 1
    train_command("--config-dir", "run", run_dir="again")
    assert largest_difference(zoo.import_model("run"), zoo.import_model("again")) == 0


@given(st.lists(st.floats(0, 0.95), min_size=2, max_size=5, unique=True))
def test_the_best_probe_wins_if_there_is_time_for_all(knowledges):
    def tried(knowledge):
        gain = max(0.1, 0.7 - 1.3 * knowledge)
        ways = [Way("all", {}, 9, 1 - gain, thoroughness=1), Way("head", {}, 1, 1)]
        return search._Tried(str(knowledge), loss=1 - knowledge, ways=ways)

    winner, way = search._best(list(map(tried, knowledges)), seconds=10)
    assert (winner.loss, way.title) == (1 - max(knowledges), "all")


def test_a_poor_probe_that_can_train_beats_a_better_one_that_cannot():
    quick = search._Tried("quick", loss=0.6, ways=[Way("all", {}, 9, 0.5, thoroughness=1)])
    slow = search._Tried("slow", loss=0.4, ways=[Way("all", {}, 99, 0.8, 1), Way("head", {}, 1, 1)])
    assert search._best([quick, slow], seconds=10)[0] is quick
