"""One way in for images and arrays, and for what a model says of them."""

import copy
import io
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import train
import zoo
from tests.support import encoded, largest_difference, noise, put, randomize, zoo_command
from zoo import mx


def small(channels=3):
    return randomize(
        zoo.get_model("convnet9", filters=4, input_shape=(channels, 8, 8), num_classes=4, seed=0)
    )


@pytest.fixture(scope="module")
def models():
    return {1: small(1), 3: small(3)}


def pixels_of(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def forms_of(pixels):
    content = encoded(pixels)
    planes = np.atleast_3d(pixels).transpose(2, 0, 1)
    forms = [
        put("a.png", content),
        "a.png",
        content,
        bytearray(content),
        io.BytesIO(content),
        Image.open("a.png"),
    ]
    forms += [pixels, pixels.tolist(), pixels.astype(np.int64), pixels[::-1].copy()[::-1]]
    forms += [torch.tensor(pixels), mx.nd.array(pixels, dtype="uint8")]
    return forms, torch.tensor(planes)


@settings(max_examples=25)
@given(
    st.integers(5, 20), st.integers(5, 20), st.sampled_from([(), (2,), (3,), (4,)]), st.sampled_from([1, 3])
)
def test_one_image_gives_one_prediction_in_any_form(models, height, width, depth, channels):
    model, pixels = models[channels], pixels_of(height, width, *depth, seed=height)
    forms, planes = forms_of(pixels)
    expected = model.predict(forms[0])
    assert len(expected) == 1
    assert all(model.predict(form) == expected for form in forms)
    together = model.predict([*forms, planes])
    assert [best[0].probability for best in together] == pytest.approx(
        [expected[0][0].probability] * (len(forms) + 1)
    )
    for floats in (planes / 255, (planes / 255).requires_grad_(), mx.nd.array(pixels), planes.bfloat16()):
        with pytest.raises(zoo.ZooError, match="Pass uint8 pixels"):
            model.predict(floats)


def test_every_entrance_takes_every_form(models):
    model, images = models[3], pixels_of(6, 8, 8, 3)
    labels = np.arange(6) % 4
    paths = [put(f"flat/{number}.png", encoded(image)) for number, image in enumerate(images)]
    logits, layer = model(model.preprocess.normalize(images)), model.summary().layers[1].name
    features = model.features(model.preprocess.normalize(images), layer)
    trained = small()
    train.fit(trained, (images, labels), epochs=1)
    forms = [images, torch.tensor(images).permute(0, 3, 1, 2), mx.nd.array(images, dtype="uint8"), paths]
    forms += [[*map(Path.read_bytes, paths)], [*map(Image.open, paths)], [*map(torch.tensor, images)]]
    for form in [*forms, "flat"]:
        np.testing.assert_allclose(model(form), logits, atol=1e-6)
        np.testing.assert_allclose(model.features(form, layer), features, atol=1e-6)
        assert [best[0].index for best in model.predict(form)] == logits.argmax(axis=1).tolist()
    for form in forms:
        assert model.evaluate((form, torch.tensor(logits.argmax(axis=1)))).top1 == 1
    for form in (paths, forms[1]):
        other = small()
        train.fit(other, (form, labels.tolist()), epochs=1)
        assert largest_difference(other, trained) == 0


def test_a_batch_with_gradients_or_in_half_precision_runs(models):
    batch = torch.tensor(noise(models[3])).bfloat16()
    assert np.array_equal(models[3](batch.clone().requires_grad_()), models[3](batch.float().numpy()))


@pytest.mark.parametrize(
    "images",
    [
        None,
        3,
        {"a": 1},
        [None],
        b"",
        b"junk",
        np.zeros((0, 0, 3), "u1"),
        np.zeros((4, 0), "u1"),
        np.zeros(9, "u1"),
        [[]],
        io.StringIO("a"),
        ".",
    ],
)
def test_what_is_no_image_is_refused(models, images):
    for call in (models[3].predict, models[3]):
        with pytest.raises(zoo.ZooError):
            call(images)


def test_planes_that_could_be_one_image_are_questioned(models, caplog):
    assert len(models[1].predict(pixels_of(3, 8, 8))) == 3
    assert "taken for 3 grey images" in caplog.text


def test_an_image_of_many_bands_is_not_taken_for_grey_ones(models):
    shape = 16, 16, 5
    with pytest.raises(zoo.ZooError, match=r"Pass list\(array\) for the first"):
        models[3].predict(pixels_of(*shape))
    assert len(models[3].predict(list(pixels_of(*shape)))) == shape[0]


def test_a_net_for_raw_pixels_still_takes_them_as_they_are():
    model, planes = small(), pixels_of(2, 3, 8, 8)
    model.preprocess = zoo.Preprocess(std=(1,), channel_order="bgr")
    assert np.array_equal(model(planes), model(planes.astype("f4")))
    assert np.array_equal(model(planes[:, ::-1].transpose(0, 2, 3, 1)), model(planes))


def test_float_pixels_are_questioned(models, caplog):
    model = copy.deepcopy(models[3])
    model(noise(model))
    assert not caplog.text
    for _ in range(3):
        model(pixels_of(1, 3, 8, 8).astype("f4"))
    assert caplog.text.count("look like raw pixels") == 1


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_a_batch_that_is_not_finite_is_refused(models, value):
    batch = noise(models[3]).astype("f8")
    batch[1, 0, 2, 2] = value
    with pytest.raises(zoo.ZooError, match="NaN or infinity"):
        models[3](batch)


@pytest.mark.parametrize(("ending", "value"), [("_weight", np.nan), ("_var", -1)])
def test_a_broken_array_names_no_class(ending, value):
    model, images = small(), pixels_of(2, 8, 8, 3)
    model.predict(images)
    name = next(name for name in model.params if name.endswith(ending))
    model.params[name].flat[0] = value
    uses = [
        model.predict,
        model,
        lambda x: model.evaluate((x, [0, 1])),
        lambda x: train.fit(model, (x, [0, 1])),
    ]
    for use in [*uses, lambda _: model.export("a.onnx")]:
        with pytest.raises(zoo.ZooError, match=name):
            use(images)


def test_numpy_numbers_count_as_numbers(models):
    assert len(models[3].predict(pixels_of(8, 8, 3), top_k=np.int64(2))[0]) == 2
    put("set/a/1.png", encoded(pixels_of(8, 8, 3)))
    zoo.data.pack("set", "packed", resize=np.int64(4), shards=np.int32(1))
    loader = zoo.data.Loader(
        "packed", np.int64(1), max_bad_share=np.float32(0), part=(np.int64(0), np.int64(1))
    )
    assert next(iter(loader)).images.shape == (1, 4, 4, 3)


@pytest.mark.parametrize(
    "classes",
    [
        {1: "dog", 0: "cat"},
        {"1": "dog", "0": "cat"},
        {"dog": 1, "cat": 0},
        {"dog": 2, "cat": 1},
        pd.Series({"dog": 1, "cat": 0}),
        pd.Series({1: "dog", 0: "cat"}),
        pd.Series(["cat", "dog"], index=[7, 3]),
        {"0": ["n1", "cat"], "1": ["n2", "dog"]},
        np.array([b"cat", b"dog"]),
    ],
)
def test_classes_go_by_their_numbers(classes):
    model = zoo.get_model("mlp", num_classes=2)
    model.classes = classes
    assert model.classes == ["cat", "dog"]


@pytest.mark.parametrize("classes", [{"cat": 0, "dog": 0}, {"cat", "dog"}, b"ab"])
def test_classes_without_a_clear_order_are_refused(classes):
    with pytest.raises(zoo.ZooError):
        zoo.get_model("mlp", num_classes=2).classes = classes


@pytest.mark.parametrize("flag", ["--scale", "--std"])
def test_torchvisions_numbers_are_refused_with_those_that_work(flag):
    small().save("saved")
    with pytest.raises(zoo.ZooError, match="0 to 255") as refusal:
        zoo_command("info", "saved", "--mean", "0.485,0.456,0.406", flag, "0.229,0.224,0.225")
    mean, std = re.search(r"mean=(\S+) and std=(\S+)\.", str(refusal.value)).groups()
    zoo_command("convert", "saved", "--mean", mean, "--std", std, "-o", "mended")
    images = pixels_of(2, 8, 8, 3)
    expected = (images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(
        zoo.import_model("mended").preprocess.normalize(images), expected.transpose(0, 3, 1, 2), atol=1e-5
    )


@pytest.mark.parametrize(
    ("options", "doubt"),
    [
        ({"mean": 0.5, "scale": 1 / 255}, "mean=127.5"),
        ({"mean": 120, "scale": 58}, "as large as"),
        ({"mean": 120, "std": 0.2}, "as large as"),
        ({"mean": 104, "scale": 1}, None),
        ({"mean": 127.5, "std": 127.5}, None),
    ],
)
def test_a_mean_or_scale_on_the_other_scale_is_questioned(options, doubt, caplog):
    small().save("saved")
    zoo.import_model("saved", **options)
    assert doubt in caplog.text if doubt else not caplog.text


def test_an_assigned_preprocessing_is_questioned_too(caplog):
    model = small()
    model.preprocess = replace(model.preprocess, mean=(0.5,), std=(0.5,))
    assert "mean=127.5 and std=127.5" in caplog.text


def test_classes_in_a_file_as_python_prints_them():
    model = zoo.get_model("mlp", num_classes=2)
    model.classes = put("names.txt", b"{1: 'dog, hound',\n 0: \"cat's\"}\n")
    assert model.classes == ["cat's", "dog, hound"]


def test_flat_rows_are_a_batch_and_a_tilde_is_part_of_a_name(models):
    images = pixels_of(5, 8, 8)
    assert models[1].predict(images.reshape(5, 64)) == models[1].predict(images)
    assert models[1].predict(put("~a.png", encoded(images[0]))) == models[1].predict(images[0])
    with Image.open("~a.png") as closed:
        pass
    for bad in (closed, "", np.frombuffer(encoded(images[0]), "u1")[:, None]):
        with pytest.raises(zoo.ZooError):
            models[1].predict(bad)


def test_training_on_other_floats_than_the_card_makes_is_questioned(capsys):
    train.fit(small(), (pixels_of(4, 3, 8, 8) / 255, [0, 1, 2, 3]), epochs=1)
    assert "run from 0 to 1" in capsys.readouterr().out


def test_a_bias_of_minus_infinity_rules_a_class_out():
    model = zoo.get_model("mlp", seed=0)
    model.params["fc_bias"][1:] = -np.inf
    assert model.predict(pixels_of(28, 28))[0][0].probability == 1
