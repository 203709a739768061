"""Whole networks leave as Caffe and Darknet files."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import cv2
import pytest

import train
import zoo
from benchmarks.responsive import responsive
from tests.exports import error_in_libdarknet, error_in_opencv, error_read_back, pixels_for
from tests.support import (
    IS_FULL,
    REPOSITORY,
    builders,
    but_the_slowest,
    noise,
    put,
    randomize,
    relative_error,
    sample,
    unavailable,
    zoo_command,
)
from tests.translations import bare_model
from zoo import mx
from zoo.formats.caffe import write_layers
from zoo.formats.caffe.prototxt import parse_prototxt
from zoo.formats.darknet.cfg import parse_cfg
from zoo.formats.plain import layers as plain
from zoo.system.extras import hidden

QUICK = ("darknet_tiny", "lenet", "mlp")
NAMES = [
    name
    for name in builders("darknet19", "darknet_ref", "resnet50", "resnet18_v1b")
    if not name.startswith(("convnext", "vit", "dinov2"))
]
REFERENCE = REPOSITORY / os.environ.get("ZOO_REFERENCE_DATA", "../shared/data")
DEFINITIONS = [
    str(path.relative_to(REFERENCE))
    for pattern in ("caffe/*.prototxt", "darknet/*.cfg")
    for path in sorted(REFERENCE.glob(pattern))
]


def built(name):
    is_for_digits = name in ("mlp", "lenet", "convnet9")
    small = {} if IS_FULL or is_for_digits else {"input_shape": (3, 64, 72), "num_classes": 10}
    return responsive(zoo.get_model(name, **small))


@pytest.mark.parametrize("name", sample(NAMES, *set(NAMES) - set(QUICK)))
def test_each_builder_agrees_in_opencv_and_libdarknet(name):
    model = built(name)
    pixels = pixels_for(model)
    model.export("net.prototxt")
    model.export("net.cfg")
    errors = [error_in_opencv(model, pixels), error_read_back(model, pixels, "net.cfg")]
    is_for_pjreddie = "for pjreddie's" in Path("net.cfg").read_text()
    assert is_for_pjreddie or name.startswith(("mobilenet", "efficientnet", "shufflenet"))
    if is_for_pjreddie:
        errors.append(error_in_libdarknet(model, pixels))
    print("errors in OpenCV, read back, libdarknet:", *(f"{one:.1e}" for one in errors))
    assert max(errors) < 1e-4


def caffe_layers(path):
    definition = parse_prototxt(Path(path).read_text(), str(path))
    passed_over = ("Input", "Data", "Softmax", "SoftmaxWithLoss", "Accuracy", "Split")
    layers = [(one.message.name, one.message.type.removesuffix("Depthwise")) for one in definition.entries]
    return [layer for layer in layers if layer[1] not in passed_over]


def darknet_layers(path):
    sections = parse_cfg(Path(path).read_text(), str(path))[1]
    keys = ("filters", "output", "batch_normalize")
    kept = (one for one in sections if one.kind not in ("cost", "softmax"))
    return [(one.kind, *(int(one.options.get(key, "0").partition("#")[0]) for key in keys)) for one in kept]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "path", but_the_slowest(DEFINITIONS, "vgg", "alexnet", "densenet", "53", "googlenet", "19") or ["none"]
)
def test_a_public_definition_goes_out_with_the_same_layers(path, reference_data):
    source = reference_data / path
    target, layers = (
        ("net.cfg", darknet_layers) if source.suffix == ".cfg" else ("net.prototxt", caffe_layers)
    )
    model = zoo.import_model(source)
    if source.suffix == ".cfg" and not IS_FULL and "[connected]" not in source.read_text():
        model = zoo.import_model(source, input_shape=(3, 64, 64))
    responsive(model).export(target)
    assert error_read_back(model, pixels_for(model, 1), target) < 1e-5
    assert layers(target) == [one for one in layers(source) if one[0] != "conv5-2"]  # MTCNN's second head


def test_a_shuffle_needs_a_fork_unless_stock_layers_are_asked_for():
    x = zoo.channel_shuffle(zoo.conv_act_layer(mx.sym.var("data"), "a", 6), "shuffle", 2)
    bare_model(zoo.conv_act_layer(x, "b", 2), (3, 6, 6)).save("saved")
    assert "ShuffleChannel" in zoo_command("convert", "saved", "-o", "fork.prototxt")
    result = zoo_command("convert", "saved", "-o", "net.prototxt", "--stock-layers", "--json")
    assert (result["needs"], result["checked_in"]) == ("stock BVLC Caffe", "OpenCV")
    assert "ShuffleChannel" not in Path("net.prototxt").read_text()


@pytest.fixture
def model(normed):
    model = randomize(normed(input_shape=(3, 20, 24)))
    model.classes = ['a,"b"', "猫", "two\nlines", *"defghij"]
    model.preprocess = zoo.Preprocess(
        mean=(1, 50, 99), std=(60, 70, 80), channel_order="bgr", crop_fraction=0.9
    )
    model.save("saved")
    return model


def test_the_files_have_the_layers_names_and_the_classes(model):
    model.export("net.prototxt")
    model.export("net.cfg")
    names = [name for name, _ in caffe_layers("net.prototxt")]
    assert names[:4] == ["a_conv", "a_bn", "a_bn_scale", "a_relu"]
    assert re.findall(r"# (\w+)\n\[", Path("net.cfg").read_text())[-3:] == ["b_conv", "dropout0", "fc"]
    assert Path("net.names").read_text().splitlines() == ['a,"b"', "猫", "two lines", *"defghij"]
    again = zoo.import_model("net.prototxt", "net.caffemodel")
    assert (again.classes, again.preprocess) == (model.classes, model.preprocess)
    assert error_in_libdarknet(model, pixels_for(model)) < 1e-5


@pytest.mark.parametrize("target", ["net.prototxt", "net.cfg"])
def test_all_that_a_format_lacks_is_named_and_nothing_is_written(target):
    x = mx.sym.var("data")
    for number in range(7):
        x = mx.sym.cos(x, name=f"c{number}")
    with pytest.raises(zoo.ZooError, match=r"cos: c0, c1, c2, c3, c4, c5, c6\n  LayerNorm: norm\n"):
        bare_model(mx.sym.LayerNorm(x, name="norm"), (2, 3, 3)).export(target)
    assert not list(Path().iterdir())


def test_a_wrong_export_leaves_all_earlier_files(model, monkeypatch):
    monkeypatch.setitem(write_layers.WRITERS, plain.Function, lambda draft, layer: draft.blobs[layer.source])
    put("net.caffemodel", b"earlier")
    with pytest.raises(zoo.ZooError, match=r"net\.caffemodel would be replaced along with net\.prototxt"):
        zoo_command("convert", "saved", "-o", "net.prototxt")
    with pytest.raises(zoo.ZooError, match="differs from MXNet's"):
        zoo_command("convert", "saved", "-o", "net.prototxt", "--force")
    assert {path.name for path in Path().iterdir()} == {"net.caffemodel", "saved"}
    assert Path("net.caffemodel").read_bytes() == b"earlier"


def test_convert_says_when_it_could_only_read_the_files_back(model):
    assert "OpenCV agrees" in zoo_command("convert", "saved", "-o", "net.prototxt")
    with hidden("cv2"):
        assert "only read back by the zoo itself: `pip install" in zoo_command(
            "convert", "saved", "-o", "net.cfg"
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["net.weights"], "Name net.cfg, and net.weights is written beside it"),
        (["net.cfg", "--stock-layers"], "a choice for Caffe"),
        (["net.cfg", "--int8", "."], "Only ONNX and LiteRT files can be INT8"),
        (["net.onnx", "--int8-budget", "2"], "int8_budget is for INT8"),
    ],
)
def test_options_of_another_format_are_refused(arguments, message):
    with pytest.raises(zoo.ZooError, match=message):
        zoo_command("convert", "mlp", "-o", *arguments)


@pytest.mark.thorough
@pytest.mark.skipif(not IS_FULL, reason="takes a minute; make test-models runs it")
def test_the_manuals_table_of_families_is_true():
    from benchmarks.exports import table

    assert table() in (REPOSITORY / "docs/export-formats.md").read_text()


@pytest.mark.thorough
def test_a_fine_tuned_resnet_names_the_class_in_darknets_own_command(downloaded, reference_data):
    if not shutil.which("darknet"):
        unavailable("needs Debian's package darknet")
    downloaded("resnet18_v1b.a1_in1k")
    rows = [line.split("\t") for line in (reference_data / "imagenet/images.lst").read_text().splitlines()]
    kinds = {"bird": range(7, 25), "dog": range(151, 269), "reptile": range(25, 69)}
    kinds["bird"] = [*kinds["bird"], *range(80, 101), *range(127, 147)]
    unseen = {}
    for kind, labels in kinds.items():
        paths = [reference_data / "imagenet/images" / row[2] for row in rows if int(float(row[1])) in labels]
        unseen[kind] = paths[0]
        for path in paths[1:9]:
            put(Path("pets", kind, path.name), path.read_bytes())
    model = zoo.get_model("resnet18_v1b", pretrained=True, num_classes=3, input_shape=(3, 160, 160), seed=0)
    train.fit(model, "pets/", recipe="finetune", epochs=2, batch_size=8)
    model.export("net.cfg")
    put("net.data", b"classes = 3\nnames = net.names\ntop = 1\n")
    for kind, path in unseen.items():
        command = ["darknet", "classifier", "predict", "net.data", "net.cfg", "net.weights", path]
        assert re.search(rf"%: {kind}\n", subprocess.run(command, capture_output=True, text=True).stdout)


@pytest.mark.parametrize("files", [("net.cfg", "net.weights"), ("net.prototxt", "net.caffemodel")])
def test_thresholds_and_a_mean_image_come_back(model, files):
    model.thresholds = 0.3
    model.preprocess = zoo.Preprocess(mean=pixels_for(model)[0].transpose(2, 0, 1), std=(60,))
    model.export(files[0])
    again = zoo.import_model(*files)
    assert (again.thresholds, again.classes) == (model.thresholds, model.classes)
    assert error_read_back(model, pixels_for(model), files[0]) < 1e-5


def test_an_average_pool_that_drops_its_last_row_goes_back_to_caffe():
    """This pool rounds its width up, but not its height, so its import is a pool and a slice."""
    Path("pool.prototxt").write_text(
        'input: "data" input_shape { dim: 1 dim: 3 dim: 5 dim: 4 }'
        'layer { name: "pool" type: "Pooling" bottom: "data" top: "pool"'
        "  pooling_param { pool: AVE kernel_h: 2 kernel_w: 3 stride: 2 pad: 1 } }"
    )
    model = zoo.import_model("pool.prototxt")
    model.export("net.prototxt")
    assert error_in_opencv(model, pixels_for(model)) < 1e-5


@pytest.mark.parametrize("name", sample(["mobilenetv3_small_050", "efficientnet_b0"], "efficientnet_b0"))
def test_an_onnx_file_with_gates_agrees_in_opencv(name):
    model = randomize(zoo.get_model(name, input_shape=(3, 64, 64), num_classes=5, seed=0))
    model.export("net.onnx")
    net, batch = cv2.dnn.readNetFromONNX("net.onnx"), noise(model, 1)
    net.setInput(batch)
    assert relative_error(net.forward(), model(batch)) < 1e-5
