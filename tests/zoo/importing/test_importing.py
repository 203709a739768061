"""What holds for every format: files as people have them, new heads, training and the commands."""

import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import train
import zoo
from tests.support import REPOSITORY, but_the_slowest, noise, python, train_command, zoo_command
from tests.zoo.formats.test_import_darknet import CONV, HEAD, cfg, prepare

PUBLIC = [
    *(f"caffe/{name}.prototxt" for name in ("alexnet_train_val", "cifar10_full_deploy", "googlenet_deploy")),
    *(f"caffe/{name}.prototxt" for name in ("mobilenet_v2_deploy", "squeezenet_v1.1_deploy", "mtcnn_det2")),
    *(f"darknet/{name}.cfg" for name in ("tiny", "resnet18", "efficientnet_b0")),
    "mxnet/det2-0001.params",
]


@pytest.fixture(params=["caffe", "darknet", "mxnet"])
def files(request):
    """A small definition and its weights."""
    if request.param == "darknet":
        layers = (
            f"{CONV} [maxpool] size=2 stride=2 {CONV} [shortcut] from=0 [route] layers=-1,-2 [dropout] {HEAD}"
        )
        prepare(cfg(layers))
        return Path("net.cfg"), Path("net.weights")
    names = {
        "caffe": ("mtcnn_det2.prototxt", "mtcnn_det2.caffemodel"),
        "mxnet": ("det2-symbol.json", "det2-0001.params"),
    }
    folder = request.getfixturevalue("reference_data") / request.param
    return tuple(Path(shutil.copyfile(folder / name, name)) for name in names[request.param])


def test_line_ends_marks_comments_tabs_and_names_change_nothing(files):
    text = files[0].read_text()
    text = text if text.startswith("{") else "# é [net] {\n" + text.replace("\n", "\n\t# layer { é\n")
    Path("模型 é").mkdir()
    definition, weights = (Path("模型 é", path.name.upper()) for path in files)
    definition.write_bytes(text.replace("  ", "\t").replace("\n", "\r\n").encode("utf-8-sig"))
    shutil.copy(files[1], weights)
    plain = zoo.import_model(*files)
    assert np.array_equal(zoo.import_model(definition, weights)(noise(plain)), plain(noise(plain)))


def mutate(definition, weights, count, seed=0):
    """Runs in a child process, where a crash cannot take the tests with it."""
    generator, originals = (
        random.Random(seed),
        {path: Path(path).read_bytes() for path in (definition, weights)},
    )
    words = [
        b"",
        b"0",
        b"1",
        b"2",
        b"-1",
        b"7",
        b"4294967295",
        b"1e9",
        b"nan",
        b"{",
        b"}",
        b'"',
        b"[",
        b"\xff",
        b"\n",
    ]
    for _ in range(count):
        path = generator.choice([definition] * 3 + [weights])
        content = originals[path]
        if path == definition:
            tokens = list(re.finditer(generator.choice([rb"\d+", rb"\w+", rb"\S", rb".+"]), content))
            start, end = generator.choice(tokens).span()
            new = generator.choice([*words, *(token[0] for token in generator.choices(tokens, k=8))])
        else:
            start = generator.randrange(generator.choice([200, len(content)]))
            end, new = generator.choice([start + 4, start + 4, len(content)]), generator.randbytes(4)
        Path(path).write_bytes(content[:start] + new + content[end:])
        try:
            model = zoo.import_model(definition, weights)
            print("model", model(noise(model)).shape[0])
        except zoo.ZooError:
            print("refused")
        Path(path).write_bytes(content)


@pytest.mark.thorough
def test_random_damage_gives_a_model_or_a_zoo_error(files):
    script = f"from tests.zoo.importing.test_importing import mutate; mutate(*{list(map(str, files))}, 150)"
    result = python("-c", script, env={"PYTHONPATH": str(REPOSITORY)}, timeout=300)
    assert result.returncode == 0, result.stderr[-2000:]
    assert set(result.stdout.splitlines()) == {"model 2", "refused"}


@pytest.mark.parametrize("file", but_the_slowest(PUBLIC, "alexnet", "googlenet"))
@pytest.mark.thorough
def test_public_models_get_a_new_head_and_train(file, reference_data):
    original = zoo.import_model(reference_data / file, seed=0)
    model = zoo.import_model(reference_data / file, seed=0, num_classes=7)
    head = {
        name for name, array in model.params.items() if not np.array_equal(array, original.params.get(name))
    }
    assert [len(model.params[name]) for name in head] == [7, 7]
    before = {name: model.params[name].copy() for name in head}
    images = np.random.default_rng(0).integers(0, 256, (2, 40, 50, 3), np.uint8)
    assert np.isfinite(train.fit(model, (images, [0, 6]), epochs=1, lr=1e-3)["train_loss"])
    assert not any(np.array_equal(model.params[name], before[name]) for name in head)


def test_a_backbone_or_a_gluoncv_model_gets_a_head():
    prepare(cfg(f"{CONV} {HEAD}"))
    backbone = zoo.import_model("net.cfg", "net.weights", output=0)
    with pytest.raises(zoo.ZooError, match="does not end in logits"):
        backbone.predict([np.zeros((12, 12, 3), np.uint8)])
    model = zoo.import_model("net.cfg", "net.weights", output=0, num_classes=3)
    assert model(noise(model)).shape == (2, 3)
    assert np.array_equal(model.features(noise(model), "convolutional_0_bn_leaky"), backbone(noise(model)))
    zoo.get_model("gluoncv:mobilenetv3_small", input_shape=(3, 32, 32)).save("saved")
    assert zoo.import_model("saved", num_classes=3)(np.ones((2, 3, 32, 32))).shape == (2, 3)


def test_preprocessing_and_names_can_be_replaced_and_predict_takes_any_image():
    prepare(cfg(f"{CONV} {HEAD}"))
    Path("a.names").write_text("猫\r\nsea lion \r\nc\r\nd\r\ne\r\n\r\n", "utf-8-sig")
    options = {"mean": (1, 2, 3), "scale": 0.5, "channel_order": "BGR", "classes": "a.names"}
    model = zoo.import_model("net.cfg", "net.weights", **options)
    assert model.classes[:2] == ["猫", "sea lion"]
    pixels = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)
    Image.fromarray(pixels).save("a.png")
    logits = model(((pixels[..., ::-1] - np.array([1, 2, 3])) * 0.5).transpose(2, 0, 1)[None])[0]
    results = model.predict([pixels, "a.png", Image.open("a.png").convert("RGBA")], top_k=2)
    assert [[one.label for one in result] for result in results] == [
        [model.classes[n] for n in np.argsort(-logits)[:2]]
    ] * 3
    Path("a.names").write_text("one\ntwo\n")
    with pytest.raises(zoo.ZooError, match="2 names and the model 5"):
        zoo.import_model("net.cfg", classes="a.names")


@pytest.mark.thorough
def test_the_command_trains_an_imported_lenet_from_its_weights(reference_data):
    caffe = reference_data / "caffe"
    source = [
        "model=import",
        f"model.path={caffe}/lenet_deploy.prototxt",
        f"model.weights={caffe}/lenet.caffemodel",
    ]
    _, summary = train_command(*source, "data=mnist_sample", "max_steps=3")
    assert summary["val_top1"] > 0.98
    output, _ = train_command(
        *source, "data=synthetic", "data.samples=4", "data.num_classes=3", "epochs=1", run_dir="b"
    )
    assert "1x28x28 -> 3 classes" in output
    assert "new head for 3 classes: ip2_weight, ip2_bias" in output


@pytest.mark.thorough
def test_the_command_trains_a_gluoncv_model():
    arguments = [
        "model=gluoncv",
        "model.name=mobilenet0.25",
        "data=mnist_sample",
        "max_steps=2",
        "batch_size=32",
    ]
    assert "1x28x28 -> 10 classes" in train_command(*arguments)[0]


@pytest.mark.thorough
def test_info_and_convert(files):
    arguments = [files[0], "--weights", files[1], "--mean", "1,2,3"]
    expected = zoo.import_model(*files, mean=[1, 2, 3])
    assert zoo_command("info", *arguments, "--json")["parameters"] == expected.num_parameters
    zoo_command("convert", *arguments, "-o", "out")
    saved = zoo.import_model("out")
    assert saved.card == expected.card
    assert np.array_equal(saved(noise(saved)), expected(noise(saved)))
    again = python("-m", "zoo", "convert", *arguments, "-o", "out")
    assert (again.returncode, "--force" in again.stderr) == (1, True)


def test_swapped_arguments_are_explained(files):
    with pytest.raises(zoo.ZooError, match="holds weights"):
        zoo.import_model(files[1], files[0])
