"""What earlier releases stored still opens, and their stopped runs resume. `released/make.py` wrote it."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import PIL
import pytest
import torch
from packaging.version import Version

import zoo
from tests.released import cases
from tests.support import metrics, read_with_mxnet, relative_error, sample, train_command, zoo_command
from zoo.data import Augment, Records
from zoo.data.loader import batcher
from zoo.data.records import index

RELEASED = Path(cases.__file__).with_name("v1")
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
LOGITS = np.array(EXPECTED["logits"], np.float32)


@pytest.fixture(autouse=True)
def _copy_of_the_files(_empty_working_folder):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)


def logits_of(model):
    return model(model.preprocess.normalize(cases.noise()))


def assert_ended_as_released(name):
    """Another processor rounds differently, so the bits may differ."""
    ended = zoo.import_model(f"stopped/{name}/checkpoints/last").params
    stopped = zoo.import_model(RELEASED / f"stopped/{name}/checkpoints/last").params
    with np.load(f"stopped/{name}.npz") as expected:
        assert ended.keys() == set(expected)
        error = max(np.abs(ended[key] - expected[key]).max() for key in ended)
        print(f"{error:.1e}")
        assert error < 1e-5 < 1e-2 < max(np.abs(stopped[key] - expected[key]).max() for key in ended)
    assert [record["step"] for record in metrics(f"stopped/{name}", "val")] == [5, 7, 10, 15]


@pytest.mark.parametrize("path", ["model", "exports/net.onnx"])
def test_the_model_opens_with_its_card(path):
    model = zoo.import_model(path)
    assert model.classes == ["ellipse", "line", "rectangle"]
    assert (model.preprocess.mean, model.preprocess.channel_order) == ((100, 110, 120), "bgr")
    assert relative_error(logits_of(model), LOGITS) < 1e-5


def test_the_onnx_file_that_takes_pixels_runs_and_opens():
    session = onnxruntime.InferenceSession("exports/pixels.onnx")
    (logits,) = session.run(None, {session.get_inputs()[0].name: cases.noise()})
    assert relative_error(logits, LOGITS) < 1e-5
    assert relative_error(logits_of(zoo.import_model("exports/pixels.onnx")), LOGITS) < 1e-5


@pytest.mark.parametrize("name", ["net.pt", "net.pt2"])
def test_the_pytorch_files_run_and_hold_the_card(name):
    extra = {"model.json": ""}
    if name == "net.pt":
        module = torch.jit.load(f"exports/{name}", _extra_files=extra)
    elif torch.__version__ < EXPECTED["versions"]["torch"]:
        pytest.skip("PyTorch does not read the .pt2 files of its later versions")
    else:
        module = torch.export.load(f"exports/{name}", extra_files=extra).module()
    preprocess = zoo.Preprocess(**json.loads(extra["model.json"])["preprocess"])
    logits = module(torch.from_numpy(preprocess.normalize(cases.noise())))
    assert relative_error(logits.detach().numpy(), LOGITS) < 1e-5


def test_the_pack_opens_whole():
    records = Records("pack/shapes_train.rec")
    assert records.classes == ("ellipse", "line", "rectangle")
    assert records.labels.tolist() == EXPECTED["labels"]
    stored = [image for _, image in read_with_mxnet("pack/shapes_train.rec").values()]
    assert [records.encoded(index) for index in range(len(records))] == stored
    assert "39" in zoo_command("inspect", "pack/shapes_train.rec")


def test_the_cached_index_is_used(monkeypatch):
    monkeypatch.setenv("ZOO_HOME", "home")
    monkeypatch.setattr(index, "_CACHE_FROM_BYTES", 0)
    Records("pack/shapes_train.rec")
    (cached,) = Path("home/indexes").glob("v1-*.npz")
    shutil.copy("index.npz", cached)
    monkeypatch.setattr(index, "_build", None)
    assert Records("pack/shapes_train.rec").labels.tolist() == EXPECTED["labels"]


@pytest.mark.parametrize("name", cases.AUGMENTS)
@pytest.mark.parametrize("crew", ["threads", "processes"])
def test_the_batches_have_the_same_bits(name, crew, monkeypatch):
    is_cropped_by_pillow = not cases.AUGMENTS[name] or not cases.AUGMENTS[name].random_crop
    if is_cropped_by_pillow and Version(PIL.__version__).major >= 13:
        pytest.skip("Pillow 13 rounds some resized pixels the other way; CI's oldest versions test this")
    monkeypatch.setattr(batcher, "_BYTES_PER_TASK", 1)
    monkeypatch.setattr(
        batcher.Batcher, "count_processes", lambda _, workers: workers * (crew == "processes")
    )
    assert cases.digest_of_batches(cases.AUGMENTS[name], workers=2) == EXPECTED["batches"][name]


@pytest.mark.parametrize("name", sample(cases.COMMANDS, *list(cases.COMMANDS)[1:]))
def test_a_stopped_command_resumes_to_the_same_weights(name):
    output, summary = train_command(*cases.COMMANDS[name], "resume=true", run_dir=f"stopped/{name}")
    assert f"resumed after step {cases.STOPPED_AT}" in output
    assert (summary["steps"], summary["finished"]) == (cases.STEPS, True)
    assert_ended_as_released(name)


def test_a_stopped_script_resumes_to_the_same_weights():
    cases.fit_with_own_loss("stopped/own_loss", resume=True)
    assert_ended_as_released("own_loss")


def rewrite_graph(change):
    path = Path("model/model-symbol.json")
    graph = json.loads(path.read_text())
    for node in graph["nodes"]:
        change(node, node.setdefault("attrs", {}))
    path.write_text(json.dumps(graph))


def test_a_run_resumes_when_its_graph_is_only_written_differently():
    def respell(node, attrs):
        attrs["__note__"] = "new"
        if node["op"] == "Convolution":
            node["name"] += "_renamed"
            attrs.update(kernel="[3,3]", no_bias="1")

    rewrite_graph(respell)
    cases.fit_with_own_loss("stopped/own_loss", resume=True)
    assert_ended_as_released("own_loss")


@pytest.mark.parametrize(
    ("layer", "setting", "value"), [("b_leaky", "slope", "0.3"), ("fc_weight", "__lr_mult__", "2")]
)
def test_a_run_refuses_a_graph_that_trains_differently(layer, setting, value):
    rewrite_graph(lambda node, attrs: node["name"] == layer and attrs.update({setting: value}))
    with pytest.raises(zoo.ZooError, match="model: was tiny, graph"):
        cases.fit_with_own_loss("stopped/own_loss", resume=True)


def test_a_run_refuses_other_preprocessing_by_name():
    card = Path("model/model.json")
    card.write_text(card.read_text().replace('"bgr"', '"rgb"'))
    with pytest.raises(zoo.ZooError, match=r"settings:\n  preprocess.channel_order: was bgr, now rgb\n"):
        cases.fit_with_own_loss("stopped/own_loss", resume=True)


def test_a_run_resumes_in_a_release_that_has_new_fields(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class LaterPreprocess(zoo.Preprocess):
        gamma: float = 1

    @dataclass(frozen=True, kw_only=True)
    class LaterAugment(Augment):
        blur: float = 0

    monkeypatch.setattr("zoo.card.Preprocess", LaterPreprocess)
    monkeypatch.setattr("train.plan.identity.Augment", LaterAugment)
    monkeypatch.setattr(cases, "Augment", lambda: LaterAugment(blur=2))
    with pytest.raises(zoo.ZooError, match=r"settings:\n  blur: was 0, now 2\n"):
        cases.fit_with_own_loss("stopped/own_loss", resume=True)
    monkeypatch.setattr(cases, "Augment", LaterAugment)
    cases.fit_with_own_loss("stopped/own_loss", resume=True)
    assert_ended_as_released("own_loss")
