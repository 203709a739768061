"""Whole networks leave for phones and boards."""

import re
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter

import zoo
from benchmarks.responsive import responsive
from tests.support import builders, noise, relative_error, sample, zoo_command
from tests.translations import bare_model, in_litert
from zoo import mx
from zoo.formats.litert.files import read_litert
from zoo.formats.litert.metadata import stated_labels, stated_preprocessing

NAMES = builders("resnet50", "resnet18_v1b", "darknet19", "darknet_ref", "efficientnet")


def built(name):
    has_own_size = name in ("mlp", "lenet", "convnet9") or name.startswith(("vit", "dinov2"))
    return responsive(zoo.get_model(name, num_classes=10, input_shape=None if has_own_size else (3, 64, 72)))


def operators_in(path):
    file = read_litert(Path(path))
    return Counter(map(file.name_of, file.graph.operators))


@pytest.mark.parametrize("name", sample(NAMES, *set(NAMES) - {"mobilenetv3_small_050"}))
def test_each_builder_agrees_in_litert_and_in_ncnn(name):
    model = built(name)
    model.export("net.tflite")
    batch = noise(model, 3)
    assert relative_error(in_litert("net.tflite", batch), model(batch)) < 1e-4
    assert relative_error(zoo.import_model("net.tflite")(batch), model(batch)) < 1e-4
    operators = operators_in("net.tflite")
    assert not operators["TRANSPOSE"] or name.startswith(("shufflenet", "vit", "dinov2"))
    assert not operators["RELU"] or name.startswith("shufflenet_v1")  # There it follows a concatenation.
    model.save("saved")
    if name.startswith("vit"):
        with pytest.raises(zoo.ZooError, match=r"no translation to ncnn:\n  Tensor\.reshape"):
            model.export("net.param")
        assert not list(Path().glob("net.[pb]*"))
    else:
        result = zoo_command("convert", "saved", "-o", "net.param", "--json")
        assert (result["checked_in"], result["files"]) == ("ncnn", ["net.param", "net.bin"])
        assert result["relative_error"] < 1e-4


@pytest.mark.thorough
def test_a_split_of_the_channels_runs_in_ncnn():
    first, second = mx.sym.split(mx.sym.Convolution(mx.sym.var("data"), num_filter=4, kernel=(1, 1)), 2)
    bare_model(first * mx.sym.relu(second), (3, 4, 5)).export("net.param")
    assert re.search(r"^Slice .*-23300=2,2,", Path("net.param").read_text(), re.MULTILINE)


def test_the_file_holds_the_classes_and_the_preprocessing():
    model = zoo.get_model("lenet", num_classes=3, input_shape=(3, 20, 24))
    model.classes, model.thresholds = ["cat", "sea\nlion", "émeu"], 0.4
    model.preprocess = zoo.Preprocess(mean=(1, 2, 3), std=(4, 5, 6), resize="letterbox")
    model.export("net.tflite")
    assert zipfile.ZipFile("net.tflite").read("labels.txt").decode() == "cat\nsea lion\némeu\n"
    file = read_litert(Path("net.tflite"))
    assert list(stated_labels(file).values()) == ["cat", "sea lion", "émeu"]
    assert (stated_preprocessing(file).mean, stated_preprocessing(file).std) == ((1, 2, 3), (4, 5, 6))
    again = zoo.import_model("net.tflite")
    assert (again.classes, again.thresholds, again.preprocess) == (
        model.classes,
        model.thresholds,
        model.preprocess,
    )


@pytest.mark.thorough
def test_float16_halves_the_files_also_at_a_fixed_batch_size():
    model = zoo.get_model("lenet", seed=0)
    model.export("whole.tflite")
    model.export("half.tflite", half=True, batch_size=3)
    model.export("half.param", half=True)
    for half in ("half.tflite", "half.bin"):
        assert Path(half).stat().st_size / Path("whole.tflite").stat().st_size == pytest.approx(0.5, abs=0.02)
    assert Interpreter("half.tflite").get_input_details()[0]["shape_signature"].tolist() == [3, 28, 28, 1]
    batch = noise(model, 3)
    for outputs in (in_litert("half.tflite", batch), zoo.import_model("half.tflite")(batch)):
        assert 1e-6 < relative_error(outputs, model(batch)) < 1e-2


def test_every_layer_without_a_translation_is_named_and_nothing_is_written():
    x = mx.sym.Deconvolution(mx.sym.var("data"), num_filter=2, kernel=(2, 2), name="up")
    model = bare_model(mx.sym.erf(mx.sym.erf(x, name="one") + 1, name="two"), (3, 4, 4))
    with pytest.raises(zoo.ZooError, match="Deconvolution: up\n  erf: one, two"):
        model.export("net.tflite")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "options", [{}, {"half": True, "batch_size": 1}, {"int8": "noise", "int8_budget": 100}], ids=str
)
def test_with_the_preprocessing_it_takes_uint8_pixels_and_gives_floats(options):
    model = zoo.get_model("lenet", num_classes=3, input_shape=(3, 20, 24), seed=0)
    model.preprocess = zoo.Preprocess(mean=(90, 120, 150), std=(40, 50, 60), channel_order="bgr")
    pixels = np.random.default_rng(0).integers(0, 256, (30, 20, 24, 3), np.uint8)
    model.export("net.tflite", preprocess=True, **options | ({"int8": pixels} if "int8" in options else {}))
    logits = Interpreter("net.tflite").get_signature_runner()(image=pixels[:1])["logits"]
    tolerance = 0.1 if options else 1e-4
    assert logits.dtype == np.float32
    assert relative_error(logits, model(pixels[:1])) < tolerance
    assert relative_error(zoo.import_model("net.tflite")(pixels), model(pixels)) < tolerance


def test_a_module_that_comes_back_has_a_state_dict_of_its_new_weights_alone():
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Flatten())
    zoo.import_model(module.eval(), input_shape=(3, 3, 3)).export("net.tflite")
    again = zoo.import_model("net.tflite")
    assert again.state_dict().keys() == again.params.keys()
