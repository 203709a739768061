"""Images of more than 8 bits, as OpenCV writes them."""

import json
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import zoo
from tests.support import train_command, zoo_command
from zoo.data import Loader, pack
from zoo.data.datasets import open_dataset, open_training_sets
from zoo.data.records.cache import Packing

KINDS = [("png", ()), ("tif", ()), ("png", (3,)), ("tif", (3,))]


def scans(ending="png", depth=(), dtype=np.uint16, low=0, high=4095):
    """Write two classes, and give each file's values in RGB."""
    files = {}
    for number in range(8):
        values = np.random.default_rng(number).uniform(low, high, (8, 8, *depth)).astype(dtype)
        path = Path("scans", "ab"[number // 4], f"{number}.{ending}")
        path.parent.mkdir(parents=True, exist_ok=True)
        assert cv2.imwrite(str(path), values[..., ::-1] if depth else values)
        files[path] = values
    return files


def loaded(prefix):
    return next(iter(Loader(prefix, 8))).images.squeeze()


def through(files, low, high):
    return ((np.stack([*files.values()]).astype("f8") - low) * (255 / (high - low))).clip(0, 255).round()


@pytest.mark.parametrize(("ending", "depth"), KINDS)
def test_twelve_bits_are_noticed_and_the_advised_window_mends_them(ending, depth, caplog):
    files = scans(ending, depth)
    if ending == "tif":  # It would be stored with 8 bits.
        with pytest.raises(zoo.ZooError, match=r"nearly black, so nothing was written.*--window 0,4095"):
            pack("scans", "dark")
        assert not Path("dark.rec").exists()
    pack("scans", "dark", original=True)
    window = re.search(r"8 of 8 images are nearly black.*--window (\d+,\d+)", caplog.text)[1]
    report = zoo_command("inspect", "dark.rec")
    assert "nearly black" in report
    assert "is good" not in report
    caplog.clear()
    for options in ([], ["--original"]):
        zoo_command("pack", "scans", "-o", "bright", "--window", window, "--no-shuffle", "--force", *options)
        assert np.array_equal(loaded("bright"), through(files, 0, 4095))
        assert "Every record is good" in zoo_command("inspect", "bright.rec")
    assert "black" not in caplog.text


@pytest.mark.parametrize(("dtype", "low", "high"), [(np.float32, 0, 1), (np.int16, -1000, 400)])
def test_floats_and_signed_pixels_need_a_window(dtype, low, high, caplog):
    files = scans("tif", (), dtype, low, high)
    with pytest.raises(zoo.ZooError, match="No image"):
        pack("scans", "none")
    assert "--window" in caplog.text
    zoo_command("pack", "scans", "-o", "out", "--window", f"{low},{high}", "--no-shuffle")
    assert np.array_equal(loaded("out"), through(files, low, high))


def test_a_float_image_is_not_taken_for_black():
    with pytest.raises(zoo.ZooError, match="--window"):
        zoo.get_model("mlp").predict(Image.fromarray(np.full((8, 8), 0.5, "f4")))


def test_the_whole_of_sixteen_bits_needs_no_window(caplog):
    files = scans(high=65535)
    pack("scans", "out", shuffle=False)
    assert np.array_equal(loaded("out"), np.stack([*files.values()]) >> 8)
    assert not caplog.text


def test_the_card_keeps_the_window_from_training_to_prediction(caplog):
    files = scans()
    train_command("data=folder", "data.root=scans", "data.window=[0,4095]", "epochs=1")
    zoo.import_model("run").export("net.onnx")
    assert json.loads(Path("run/checkpoints/last/model.json").read_text())["format_version"] == 4
    for model in map(zoo.import_model, ("run", "net.onnx")):
        expected = model(through(files, 0, 4095).astype(np.uint8))
        for form in ("scans", [*files.values()], [*map(Image.open, files)]):
            np.testing.assert_allclose(model(form), expected, atol=1e-6)
        guesses = expected.argmax(axis=1)
        assert model.evaluate("scans").top1 == np.mean(guesses == np.arange(8) // 4)
        assert model.evaluate((np.stack([*files.values()]), guesses)).top1 == 1
    assert "black" not in caplog.text
    pack("scans", "other", window=(0, 1000))
    with pytest.raises(zoo.ZooError, match="packed with the window"):
        model.evaluate("other.rec")


def test_a_model_without_a_window_questions_dark_images(caplog):
    scans()
    model = zoo.get_model("mlp", num_classes=2)
    for use in (model.predict, model.evaluate):
        caplog.clear()
        use("scans")
        assert re.search("nearly black.*--window 0,4095", caplog.text)


def test_a_hot_pixel_does_not_hide_the_darkness(caplog):
    values = np.full((16, 16), 800, np.uint16)
    values[3, 3] = 65535
    zoo.get_model("mlp").predict(Image.fromarray(values))
    assert "--window 0,1023" in caplog.text


def test_a_window_counts_in_the_files_own_values_or_the_image_is_refused():
    model, values = zoo.get_model("mlp"), np.random.default_rng(0).integers(0, 4096, (28, 28))
    model.preprocess = zoo.Preprocess(window=(0, 4095))
    np.testing.assert_allclose(
        model(b"P5 28 28 4095\n" + values.astype(">u2").tobytes()), model(values), atol=0.02
    )
    assert model.evaluate((values[None].astype("f4"), model(values).argmax(axis=1))).top1 == 1
    with pytest.raises(zoo.ZooError, match="only 8 bits"):
        model.predict(Image.open(next(iter(scans(depth=(3,))))))


@pytest.mark.parametrize("ending", ["png", "tif"])
def test_a_set_knows_its_low_bit_depth_wherever_it_lies(ending):
    peak = int(np.max([*scans(ending).values()]))
    pack("scans", "whole", original=True)
    with pytest.raises(zoo.ZooError, match="nearly black"):
        pack("scans", "small", resize=4)
    (small,) = open_training_sets("scans", None, Packing(short_side=4))[0].paths
    for data in ("scans", "whole.rec", small):
        assert open_dataset(data).low_bit_depth() == peak
    assert open_training_sets("scans", None, Packing())[0].low_bit_depth() == peak
    assert open_training_sets("scans", None, Packing(window=(0, 4095)))[0].low_bit_depth() is None
    assert open_dataset(small, (0, 4095)).low_bit_depth() == peak  # The bits were lost in packing.
    scans(ending, high=65535)
    cv2.imwrite(f"scans/a/dark.{ending}", np.full((8, 8), 100, np.uint16))
    assert open_training_sets("scans", None, Packing())[0].low_bit_depth() is None
