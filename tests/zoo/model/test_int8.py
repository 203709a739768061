"""INT8 exports: their budget, their report, and running them."""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import train
import zoo
from tests.support import encoded, first, put, zoo_command
from tests.translations import in_onnxruntime
from zoo import mx
from zoo.builders.initialize import initial_arrays
from zoo.model.quantizing import agreement


def three_convs(data, classes):
    x = mx.sym.Convolution(data, name="first", kernel=(3, 3), stride=(2, 2), num_filter=8)
    x = mx.sym.Convolution(mx.sym.relu(x), name="second", kernel=(3, 3), stride=(2, 2), num_filter=16)
    x = zoo.conv_act_layer(mx.sym.relu(x), "third", 32)
    return mx.sym.FullyConnected(x, name="fc", num_hidden=classes)


@pytest.fixture(scope="module")
def trained(digits, tmp_path_factory):
    symbol = three_convs(mx.sym.var("data"), 10)
    card = zoo.get_model("mlp").card
    model = zoo.Model(symbol, initial_arrays(symbol, card.input_shape, 0), replace(card, name="net"))
    train.fit(model, first(digits, 600), epochs=4, batch_size=32, run_dir=tmp_path_factory.mktemp("run"))
    return model


@pytest.fixture
def model(trained):
    return copy.deepcopy(trained)


def make_sensitive(model):
    """Spread the first layer's channels over many orders of size, which changes nothing in float."""
    factors = np.geomspace(1, 1e5, 8, dtype=np.float32)
    model.params["first_weight"] *= factors.reshape(-1, 1, 1, 1)
    model.params["first_bias"] *= factors
    model.params["second_weight"] /= factors.reshape(1, -1, 1, 1)


def folder_of(images):
    for number, image in enumerate(images):
        put(f"images/{number}.png", encoded(image[..., 0]))
    return "images"


def test_the_file_is_int8_and_scores_as_the_float_model(model, digits):
    model.save("saved")
    report = zoo_command(
        "convert", "saved", "-o", "net.onnx", "--int8", folder_of(digits[0][:300]), "--json"
    )["int8"]
    assert (report["calibration_images"], report["held_out_images"], report["kept_in_float"]) == (
        100,
        200,
        [],
    )
    assert report["int8_bytes"] == Path("net.onnx").stat().st_size < report["float_bytes"] / 2
    onnx.checker.check_model(graph := onnx.load("net.onnx"), full_check=True)
    assert (
        sum(one.data_type == onnx.TensorProto.INT8 and len(one.dims) > 1 for one in graph.graph.initializer)
        == 4
    )
    images, labels = digits[0][600:], digits[1][600:]
    shipped = in_onnxruntime("net.onnx", model.preprocess.normalize(images)).argmax(axis=1)
    quantized = zoo.import_model("net.onnx")
    assert quantized.evaluate((images, labels)).top1 == pytest.approx((shipped == labels).mean())
    assert (shipped == labels).mean() > model.evaluate((images, labels)).top1 - 0.02 > 0.7
    assert zoo_command("predict", "net.onnx", "images/0.png", "--json")[0]["predictions"][0]["index"] == 7


def test_sensitive_layers_stay_in_float(model, digits):
    make_sensitive(model)
    model.save("saved")
    arguments = (
        "convert",
        "saved",
        "-o",
        "net.onnx",
        "--int8",
        folder_of(digits[0][:150]),
        "--force",
        "--json",
    )
    careless = zoo_command(*arguments, "--int8-budget", "100")["int8"]
    careful = zoo_command(*arguments)["int8"]
    assert careless["agreement"] < 0.8 < 0.97 < careful["agreement"]
    assert sorted(careful["kept_in_float"]) == ["first", "second"]


def test_past_the_budget_nothing_is_written(model, digits):
    model.params["third_bn_gamma"] *= (factors := np.geomspace(1, 1e5, 32, dtype=np.float32))
    model.params["third_bn_beta"] *= factors
    model.params["fc_weight"] /= factors.repeat(36)
    put("net.onnx", b"earlier")
    with pytest.raises(zoo.ZooError, match=r"agrees with float on \d+\.\d%.*Nothing was written"):
        model.export("net.onnx", int8=digits[0][:90])
    assert [path.read_bytes() for path in Path().iterdir()] == [b"earlier"]


def test_it_takes_labelled_data_and_can_hold_the_preprocessing(model, digits):
    model.export("plain.onnx", int8=first(digits, 60))
    model.export("net.onnx", int8=first(digits, 60), preprocess=True)
    onnx.checker.check_model("net.onnx", full_check=True)
    images = digits[0][600:620]
    expected = zoo.import_model("plain.onnx")(images)
    np.testing.assert_allclose(in_onnxruntime("net.onnx", images), expected, atol=1e-5)
    np.testing.assert_allclose(copy.deepcopy(zoo.import_model("net.onnx"))(images), expected, atol=1e-5)


def test_what_cannot_be_done_is_said(model, digits):
    with pytest.raises(zoo.ZooError, match=r"at least 20 images.*got 5"):
        model.export("net.onnx", int8=folder_of(digits[0][:5]))
    with pytest.raises(zoo.ZooError, match="points of accuracy, from 0 to 100"):
        model.export("net.onnx", int8=digits, int8_budget=-1)
    model.export("net.onnx", int8=digits[0][:60])
    quantized = zoo.import_model("net.onnx")
    for attempt in (quantized.summary, lambda: quantized.save("a"), lambda: train.fit(quantized, digits)):
        with pytest.raises(zoo.ZooError, match="INT8, so it only predicts and evaluates"):
            attempt()


def test_a_close_call_costs_less_than_a_sure_one():
    card = zoo.get_model("mlp", num_classes=2).card
    exact = np.log([[0.9, 0.1], [0.5001, 0.4999], [0.7, 0.3], [0.7, 0.3]])
    sure, close = (
        agreement(exact, np.where(np.arange(4)[:, None] == row, -exact, exact), card) for row in (0, 1)
    )
    assert (sure.share, close.share) == (0.75, 0.75)
    assert (sure.loss, close.loss) == pytest.approx((25 * 0.8 / 0.7, 2.5), rel=1e-3)
    both = agreement(
        np.array([[4.0, -4], [4, -4]]), np.array([[4.0, 4], [3, -3]]), replace(card, thresholds=0.5)
    )
    assert (both.share, both.loss) == pytest.approx((0.5, 50 * np.tanh(2)))


@pytest.mark.thorough
def test_the_real_mobilenet_keeps_its_accuracy(downloaded, reference_data):
    downloaded("resnet18_v1b.a1_in1k")  # Skips if nothing downloads.
    model = zoo.import_model("mobilenetv3_small_100.lamb_in1k")
    photographs = sorted((reference_data / "imagenet/images").iterdir())
    model.export("net.onnx", int8=photographs[::2])
    answers = [one(photographs[1::2]).argmax(axis=1) for one in (model, zoo.import_model("net.onnx"))]
    assert np.equal(*answers).mean() >= 0.88
