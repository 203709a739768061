import csv
import json
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import train
import zoo
from tests.support import encoded, first, put, python, write_with_mxnet, zoo_command
from zoo import mx
from zoo.data import pack

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "=blue": (0, 0, 255)}


@pytest.fixture
def model():
    """Saved as `model`. It names the strongest channel, and its classes are not in sorted order."""
    model = zoo.get_model("mlp", num_classes=3, input_shape=(3, 1, 1), widths=[])
    model.params["fc_weight"][:], model.classes = np.eye(3), list(COLOURS)
    model.save("model")
    return model


@pytest.fixture
def images():
    """Six, of which one red is filed as green."""
    for number, (folder, colour) in enumerate(
        [*zip(COLOURS, COLOURS, strict=True), *[("red", "red")] * 2, ("green", "red")]
    ):
        put(f"images/{folder}/{number}.png", encoded(Image.new("RGB", (4, 4), COLOURS[colour])))


def test_each_image_counts_once_at_any_batch_size_and_as_mxnets_metrics_say(digits):
    pixels, labels = first(digits, 103)
    model = zoo.get_model("mlp", seed=0)
    train.fit(model, digits, epochs=1, lr=0.01)
    path = write_with_mxnet(
        "a.rec", [(int(label), encoded(one[..., 0])) for one, label in zip(pixels, labels, strict=True)]
    )
    logits, metrics = (
        model(model.preprocess.normalize(pixels)),
        [mx.metric.Accuracy(), mx.metric.TopKAccuracy(5)],
    )
    for metric in metrics:
        metric.update([mx.nd.array(labels)], [mx.nd.array(logits)])
    confusion = np.histogram2d(labels, logits.argmax(axis=1), np.arange(11))[0]
    for batch_size in (1, 10, 64, 200):
        result = model.evaluate(path, batch_size)
        assert [result.samples, result.top1, result.top5] == [103, *(metric.get()[1] for metric in metrics)]
        assert np.array_equal(result.confusion, confusion)
    assert 0.2 < result.top1 < result.top5 < 1


def test_33_images_on_4_devices_score_as_on_one(digits):
    model, val = zoo.get_model("mlp", seed=0), first(digits, 33)
    summary = train.fit(model, digits, val, max_steps=9, batch_size=16, cpu_replicas=4)
    assert (summary["val_samples"], summary["val_top1"]) == (33, model.evaluate(val).top1)


def test_three_classes_in_another_order_are_matched_by_name(model, images):
    pack("images", "packed")
    put(
        "list.csv",
        "".join(f"{path},{path.parent.name.upper()}\n" for path in Path("images").glob("*/*")).encode(),
    )
    for data in ("images", "packed.rec", "list.csv"):
        result = zoo_command("evaluate", "model", data, "--json")
        assert [result[key] for key in ("top1", "top5", "samples")] == [5 / 6, 1, 6]
        assert result["confusion"] == [[3, 0, 0], [1, 1, 0], [0, 0, 1]]
    assert model.evaluate("images").per_class == {"red": 1, "green": 0.5, "=blue": 1}


@pytest.mark.parametrize(
    ("classes", "folders"), [(["2", "1", "other"], ["2", "1"]), (["a", "b", "c"], ["000", "001"])]
)
def test_folders_named_by_numbers(classes, folders, model):
    model.classes = classes
    for folder, colour in zip(folders, COLOURS.values(), strict=False):
        put(f"set/{folder}/a.png", encoded(Image.new("RGB", (4, 4), colour)))
    assert model.evaluate("set").top1 == 1


def test_the_training_set_is_not_scored_by_mistake(model, images):
    shutil.copytree("images", "set/train")
    shutil.copytree("images", "set/test")
    with pytest.raises(zoo.ZooError, match="Pass set/test"):
        model.evaluate("set")


def test_reports_replace_only_earlier_reports(model, images):
    for command, option, name in (
        ("predict", "--sheet", "a.jpg"),
        ("predict", "--sheet", "a.png"),
        ("evaluate", "--confusion", "a.csv"),
    ):
        for _ in range(2):
            zoo_command(command, "model", "images", option, name)
        mine = put(name, encoded(Image.new("RGB", (4, 4))))
        with pytest.raises(zoo.ZooError, match=name):
            zoo_command(command, "model", "images", option, mine)


def test_one_array_in_any_layout_is_one_image(model):
    green = Image.new("RGBA", (6, 5), (0, 255, 0, 255))
    for array in (np.array(green), np.array(green)[..., :3].transpose(2, 0, 1)):
        assert [best[0].label for best in model.predict(array)] == ["green"]


def test_a_saved_folder_comes_before_a_model_of_its_name(model, images):
    Path("model").rename("mlp")
    assert zoo.import_model("mlp").classes == zoo.get_model("mlp", pretrained="mlp").classes == list(COLOURS)
    assert zoo_command("evaluate", "mlp", "images", "--json")["samples"] == 6


def test_classes_that_cannot_be_matched_are_refused(model, images):
    Path("images/red").rename("images/pink")
    with pytest.raises(zoo.ZooError, match="classes that the model lacks: pink"):
        model.evaluate("images")
    with pytest.raises(zoo.ZooError, match="3 named classes, and the model 10 without names"):
        zoo.get_model("mlp").evaluate("images")
    with pytest.raises(zoo.ZooError, match="has label 3"):
        model.evaluate((np.zeros((1, 1, 1, 3), np.uint8), [3]))


def test_the_report_names_bad_files_and_its_csv_holds_no_formula(model, images):
    put("images/red/bad.jpg", b"text")
    output = zoo_command("evaluate", "model", "images", "--confusion", "out.csv")
    assert output.startswith("top-1 83.33%  top-5 100.00%  on 6 images, WITHOUT 1")
    rows = list(csv.reader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    assert (rows[0][1:], rows[2:]) == (
        ["red", "green", "'=blue"],
        [["green", "1", "1", "0"], ["'=blue", "0", "0", "1"]],
    )


def test_predict_takes_files_and_folders_and_goes_on_after_a_bad_one(model, images):
    put("images/green/0 bad.jpg", b"text")
    result = python(
        "-m", "zoo", "predict", "model", "images/green", "images/=blue/2.png", "--json", "--sheet", "a.png"
    )
    found = [(Path(one["path"]).name, one["predictions"][0]["label"]) for one in json.loads(result.stdout)]
    assert (result.returncode, found) == (1, [("1.png", "green"), ("5.png", "red"), ("2.png", "=blue")])
    assert "Cannot decode images/green/0 bad.jpg" in result.stderr
    assert Image.open("a.png").getpixel((430, 80)) == COLOURS["=blue"]
    assert zoo_command("predict", "model", "images/red/0.png", "-k", 1).split()[-1] == "red"


def test_commands_refuse_random_weights(images):
    zoo_command("prototxt", "v2", "-o", "net.prototxt")
    for name, message in (("mlp", "No weights are published"), ("net.prototxt", "--weights")):
        with pytest.raises(zoo.ZooError, match=message):
            zoo_command("predict", name, "images")


def test_predict_holds_few_images_at_once_and_copes_with_a_reused_buffer(model):
    alive, most, frame = weakref.WeakValueDictionary(), 0, np.zeros((1, 1, 3), np.uint8)

    def stream():
        nonlocal most
        for number in range(600):
            frame[:] = 255 * np.eye(3)[number % 3]
            alive[number] = image = Image.fromarray(frame)
            most = max(most, len(alive))
            yield image if number % 2 else frame

    assert [best[0].index for best in model.predict(stream())] == [0, 1, 2] * 200
    assert most < 5
