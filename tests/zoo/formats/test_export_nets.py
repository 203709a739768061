"""Whole networks leave as Caffe and Darknet files."""

import os
import re
from pathlib import Path

import pytest

import zoo
from tests.exports import error_in_libdarknet, error_in_opencv, error_read_back, pixels_for
from tests.support import REPOSITORY, is_a_sibling, sample
from tests.translations import responsive
from zoo.formats.caffe.prototxt import parse_prototxt
from zoo.formats.darknet.cfg import parse_cfg

# `make test-models` takes every model at its full size.
IS_FULL = bool(os.environ.get("ZOO_ALL_MODELS"))
QUICK = ("darknet_tiny", "shufflenet_v2", "resnet18_v2", "mobilenetv3_small_050", "lenet", "mlp")
NAMES = [
    name
    for name in zoo.list_models()
    if not name.startswith(("convnext", "vit"))
    and (IS_FULL or not (is_a_sibling(name) or re.search("34|101|152", name)))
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
    assert is_for_pjreddie or name.startswith(("csp", "mobilenet", "efficientnet", "shufflenet"))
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
@pytest.mark.parametrize("path", DEFINITIONS or ["none"])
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
