"""What commit 247751d stored still opens, and its stopped runs resume. `released/make_v2.py` wrote it."""

import json
import shutil
from pathlib import Path

import numpy as np
import PIL
import pytest
from packaging.version import Version

import zoo
from tests.released import cases, cases_v2
from tests.support import metrics, relative_error, train_command, zoo_command
from zoo.data import Records

RELEASED = Path(cases.__file__).with_name("v2")
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
TRAINED_ON_CENTRAL_CROPS = ("cached_features", *cases_v2.FITS)
CHANGED = {
    "a1": "drop_path covered 1 of the 2 residual branches, and now covers all",
    "two_heads": "head_lr was ignored, and now acts on each of the model's heads",
}


@pytest.fixture(autouse=True)
def _copy_of_the_files(_empty_working_folder):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)


def assert_logits(model, expected):
    assert relative_error(model(cases.noise()), np.array(expected, np.float32)) < 1e-5


def distance_from_released_end(name):
    if name in TRAINED_ON_CENTRAL_CROPS and Version(PIL.__version__).major < 13:
        pytest.skip("the stored weights need Pillow 13, which rounds some resized pixels the other way")
    ended = zoo.import_model(f"stopped/{name}/checkpoints/last").params
    stopped = zoo.import_model(RELEASED / f"stopped/{name}/checkpoints/last").params
    with np.load(f"stopped/{name}.npz") as expected:
        assert ended.keys() == set(expected)
        assert max(np.abs(stopped[key] - expected[key]).max() for key in ended) > 1e-3
        return max(np.abs(ended[key] - expected[key]).max() for key in ended)


@pytest.mark.parametrize(
    ("name", "task", "heads"),
    [
        ("plain", "classification", ["fc"]),
        ("window", "classification", ["fc"]),
        ("letterbox", "classification", ["fc"]),
        ("thresholds", "multi_label", ["fc"]),
        ("two_heads", "classification", ["head", "head_dist"]),
        ("features", "features", []),
    ],
)
def test_an_older_model_card_gets_its_task_and_head(name, task, heads):
    model = zoo.import_model(f"models/{name}")
    assert_logits(model, EXPECTED["logits"][name])
    assert (model.task, model.card.trained) == (task, False)
    assert [head.weights for head in model.card.heads] == [
        {f"{layer}_weight": 0, f"{layer}_bias": 0} for layer in heads
    ]
    model.save("again")
    assert zoo.import_model("again").card == model.card


def test_an_older_model_card_keeps_what_it_stated():
    assert zoo.import_model("models/window").preprocess.window == (0, 4095)
    assert zoo.import_model("models/thresholds").thresholds == [0.2, 0.5, 0.7]
    letterbox = zoo.import_model("models/letterbox").preprocess
    assert (letterbox.resize, letterbox.crop_rounding) == ("letterbox", "down")


def test_an_older_checkpoint_counts_as_trained():
    assert zoo.import_model("stopped/sizes").card.trained


def test_an_older_model_cards_licence_moves_to_its_own_field():
    path = Path("models/plain/model.json")
    content = json.loads(path.read_text())
    content["origin"] |= {"pretrained": "tiny.a1", "licence": "Apache-2.0"}
    path.write_text(json.dumps(content))
    card = zoo.import_model("models/plain").card
    assert (card.licence, card.trained, "licence" in card.origin) == ("Apache-2.0", True, False)


@pytest.mark.parametrize("files", [("net.prototxt", "net.caffemodel"), ("net.cfg", "net.weights")])
def test_the_caffe_and_darknet_exports_open_with_their_model_card(files):
    model = zoo.import_model(*(f"exports/{name}" for name in files))
    assert_logits(model, EXPECTED["logits"]["thresholds"])
    assert (model.task, model.thresholds) == ("multi_label", [0.2, 0.5, 0.7])
    assert model.card.class_axes


@pytest.mark.parametrize("name", ["net.safetensors", "net.npz"])
def test_the_array_exports_give_a_builder_its_weights_and_model_card(name, register):
    @register(input_shape=(3, 16, 16), num_classes=3)
    def tiny(data, num_classes):
        return zoo.mx.sym.load("models/plain/model-symbol.json")(data=data)

    model = zoo.import_model("tiny", f"exports/{name}")
    assert (model.task, model.classes) == ("multi_label", ["ellipse", "line", "rectangle"])
    assert_logits(model, EXPECTED["logits"]["thresholds"])


def test_the_int8_export_runs():
    model = zoo.import_model("exports/int8.onnx")
    assert relative_error(model(cases.noise()), np.array(EXPECTED["int8_logits"], np.float32)) < 0.05
    assert (model.task, model.card.trained) == ("multi_label", True)


def test_the_multi_label_pack_opens_whole():
    records = Records("pack/tags_train.rec")
    assert records.classes == ("ellipse", "even", "line", "rectangle")
    assert records.labels.tolist() == EXPECTED["flags"]


@pytest.mark.parametrize("name", cases_v2.COMMANDS)
def test_a_stopped_command_ends_at_the_same_weights_or_says_why_not(name):
    output, summary = train_command(*cases_v2.COMMANDS[name], "resume=true", run_dir=f"stopped/{name}")
    assert f"resumed after step {cases_v2.STOPPED_AT}" in output
    assert (summary["steps"], summary["finished"]) == (cases_v2.STEPS, True)
    assert [record["step"] for record in metrics(f"stopped/{name}", "val")] == [5, 7, 10, 15]
    if name in CHANGED:
        assert f"it goes on differently: {CHANGED[name]}" in output
        assert distance_from_released_end(name) > 1e-3
    else:
        assert "goes on differently" not in output
        # Another processor rounds differently. With AVX-512, that release itself ends "enlarged" 1.5e-5 away.
        bound = 1e-4 if name == "enlarged" else 1e-5
        assert distance_from_released_end(name) < bound


@pytest.mark.parametrize("name", cases_v2.FITS)
def test_a_stopped_script_ends_at_the_same_weights_when_it_is_stopped_once_more(name):
    for max_steps in (11, None):
        summary = cases_v2.fit(name, f"stopped/{name}", resume=True, max_steps=max_steps)
    assert summary["steps"] == cases_v2.STEPS
    assert distance_from_released_end(name) < 1e-5


@pytest.mark.parametrize("name", ["folder", "multi_label", "fit_finetune"])
def test_an_older_run_is_scored_on_its_own_validation_set(name):
    result = zoo_command("evaluate", f"stopped/{name}/checkpoints/last", "--json")
    logged = metrics(f"stopped/{name}", "val")[-1]
    score = "map" if name == "multi_label" else "top1"
    assert (result["samples"], result[score]) == (logged["samples"], pytest.approx(logged[score]))


def test_an_older_run_is_repeated_at_the_size_that_it_had():
    train_command("--config-dir", "stopped/enlarged", "max_steps=1")
    assert zoo.import_model("run").input_shape == (3, 224, 224)


def test_an_older_face_model_keeps_its_embedding():
    """That release saved an embedding's values as classes without names."""
    model = zoo.import_model("models/plain")
    symbol = zoo.mx.sym.BatchNorm(model.symbol, name="fc1")
    norm = {f"fc1_{name}": np.ones(3) for name in ("gamma", "beta", "moving_mean", "moving_var")}
    zoo.Model(symbol, model.params | norm, model.card).save("face")
    content = json.loads(Path("models/plain/model.json").read_text())
    Path("face/model.json").write_text(json.dumps(content | {"classes": ["0", "1", "2"]}))
    adapted = zoo.import_model("face", num_classes=5)
    assert np.array_equal(adapted.params["fc_weight"], model.params["fc_weight"])
    assert [head.features for head in adapted.card.heads] == ["fc1"]
