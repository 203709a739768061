"""Whole models in MXNet, PyTorch and onnxruntime, and the convert command."""

import copy
import json
import os
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import zoo
from benchmarks.responsive import responsive
from tests.support import (
    IS_FULL,
    builders,
    noise,
    put,
    python,
    randomize,
    relative_error,
    sample,
    zoo_command,
)
from tests.translations import bare_model, in_onnxruntime
from zoo import mx
from zoo.formats.onnx import exporter
from zoo.formats.torch import module as torch_module
from zoo.system import extras

BUILT = [(name, {}) for name in builders("resnet50", "darknet19")]
BUILT += [
    ("lenet", {"spatial_transformer": True}),
    ("convnet9", {"prelu": True}),
    ("darknet_tiny", {"act_type": "mish"}),
]
SAMPLES = {
    "caffe/lenet_deploy.prototxt": {"weights": "caffe/lenet.caffemodel"},
    "caffe/mtcnn_det2.prototxt": {"weights": "caffe/mtcnn_det2.caffemodel"},
    "mxnet/det2-symbol.json": {"weights": "mxnet/det2-0001.params"},
    **{f"caffe/{name}_deploy.prototxt": {} for name in ("cifar10_full", "squeezenet_v1.1", "googlenet")},
    **{f"darknet/{name}.cfg": {} for name in ("tiny", "resnet18", "efficientnet_b0")},
}
if IS_FULL:
    SAMPLES |= {
        f"caffe/{name}_deploy.prototxt": {}
        for name in ("mobilenet_v2", "shufflenet_1x_g3", "shufflenet_v2_1x")
    }
    SAMPLES |= {"caffe/alexnet_train_val.prototxt": {}}
    SAMPLES |= {
        f"darknet/{name}.cfg": {}
        for name in ("csdarknet53-omega", "darknet", "darknet19", "darknet53", "densenet201", "vgg-16")
    }
GLUON = ["mobilenetv3_small", "resnest14"]
GLUON += [
    "resnet18_v1b_0.89",
    "resnet50_v1b_gn",
    "hrnet_w18_small_v1_c",
    "residualattentionnet56",
    "nasnet_4_1056",
] * IS_FULL
GLUON += ["inceptionv3", "se_resnext50_32x4d", "dla34", "xception", "googlenet", "resnet50_v1d"] * IS_FULL


def check_everywhere(model):
    batches = noise(model, 3)[2:], noise(model, 3)
    model.export("net.onnx")
    module, again = model.to_torch(), zoo.import_model("net.onnx")
    errors = []
    for batch, in_onnx in zip(batches, in_onnxruntime("net.onnx", *batches), strict=True):
        expected = model(batch)
        with torch.no_grad():
            errors.append(
                [
                    relative_error(one, expected)
                    for one in (module(torch.tensor(batch)).numpy(), in_onnx, again(batch))
                ]
            )
    print("errors in PyTorch, onnxruntime, round trip:", *(f"{one:.1e}" for one in np.max(errors, axis=0)))
    assert np.max(errors) < 1e-4
    assert relative_error(expected[0], expected[1]) > 2e-4
    assert replace(again.card, heads=()) == replace(model.card, heads=())  # ONNX renames the head's input.
    assert (again.card.class_axes, again.num_parameters) == (model.card.class_axes, model.num_parameters)
    assert module.state_dict().keys() == model.params.keys()


@pytest.mark.parametrize(("name", "options"), BUILT, ids=str)
@pytest.mark.thorough
def test_each_builder_agrees_everywhere(name, options):
    is_for_digits = name in ("mlp", "lenet", "convnet9")
    small = {} if IS_FULL or is_for_digits else {"input_shape": (3, 65, 72), "num_classes": 10}
    is_deep_and_gated = name in [f"efficientnet_b{size}" for size in (1, 2, 3, 4)]
    least_variance = 0.02 if is_deep_and_gated else 0.1
    check_everywhere(responsive(zoo.get_model(name, **options, **small), least_variance))


@pytest.mark.parametrize(
    "path",
    sample(SAMPLES, "caffe/googlenet_deploy.prototxt", "darknet/efficientnet_b0.cfg", "darknet/resnet18.cfg"),
)
def test_each_sample_agrees_everywhere(path, reference_data):
    files = {key: reference_data / name for key, name in SAMPLES[path].items()}
    small = {"input_shape": (3, 96, 96)} if path.startswith("darknet") and not IS_FULL else {}
    model = zoo.import_model(reference_data / path, **files, **small)
    check_everywhere(model if files else responsive(model))


@pytest.mark.parametrize("name", GLUON)
@pytest.mark.thorough
def test_gluoncv_agrees_everywhere(name):
    check_everywhere(
        responsive(zoo.get_model(f"gluoncv:{name}", input_shape=None if IS_FULL else (3, 64, 64)))
    )


@pytest.fixture
def model(normed):
    model = randomize(normed(input_shape=(3, 20, 24)))
    model.classes = ["é", *"bcdefghij"]
    model.preprocess = zoo.Preprocess(mean=(1, 50, 99), std=(60, 70, 80), channel_order="bgr")
    return model


def test_the_graph_can_hold_the_preprocessing(model):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 20, 24, 3), np.uint8)
    model.export("a/net.onnx", preprocess=True)
    expected = model(model.preprocess.normalize(pixels))
    assert relative_error(in_onnxruntime("a/net.onnx", pixels), expected) < 1e-5
    stated = {one.key: one.value for one in onnx.load("a/net.onnx").metadata_props}
    assert json.loads(stated["symbol_zoo.card"])["classes"][0] == "é"
    again = zoo.import_model("a/net.onnx")
    assert relative_error(again(again.preprocess.normalize(pixels)), expected) < 1e-5
    assert (again.params.keys(), zoo_command("convert", "a/net.onnx", "-o", "b", "--json")["parameters"]) == (
        model.params.keys(),
        model.num_parameters,
    )


def test_a_fixed_gamma_counts_as_1_in_every_export():
    model = bare_model(mx.sym.BatchNorm(mx.sym.var("data"), name="bn"), (2, 3, 3))
    batch, arrays = (
        noise(model),
        {name[3:]: one.reshape(-1, 1, 1).copy() for name, one in model.params.items()},
    )
    expected = (batch - arrays["moving_mean"]) / np.sqrt(arrays["moving_var"] + 1e-3) + arrays["beta"]
    model.params["bn_gamma"][:] = 0.3
    model.export("net.onnx")
    model.export("net.pt")
    assert relative_error(in_onnxruntime("net.onnx", batch), expected) < 1e-5
    assert relative_error(torch.jit.load("net.pt")(torch.tensor(batch)).detach().numpy(), expected) < 1e-5


_ALONE = """
import sys
sys.modules.update(dict.fromkeys(["zoo", "train", "mxnet"]))
import numpy as np, torch
batch = torch.tensor(np.load("batch.npy"))
nets = torch.jit.load("net.pt"), torch.export.load("net.pt2").module()
np.save("logits.npy", [net(batch).detach() for net in nets])
"""


@pytest.mark.thorough
def test_pytorch_files_load_without_this_package_or_mxnet(model):
    model.save("saved")
    for name in ("net.pt", "net.pt2"):
        assert zoo_command("convert", "saved", "-o", name, "--json")["relative_error"] < 1e-5
    np.save("batch.npy", batch := noise(model, 5))
    result = python("-c", _ALONE)
    assert result.returncode == 0, result.stderr
    assert all(relative_error(logits, model(batch)) < 1e-5 for logits in np.load("logits.npy"))


@pytest.mark.thorough
def test_the_module_is_an_ordinary_one(model):
    module, batch = model.to_torch(), torch.tensor(noise(model, 8))
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert other(batch).equal(module(batch))
    optimizer, labels, losses = torch.optim.SGD(module.train().parameters(), 0.05), torch.arange(8), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(module(batch), labels))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 3
    model.params.update({name: one.numpy() for name, one in module.state_dict().items()})
    assert relative_error(module.eval()(batch).detach().numpy(), model(batch.numpy())) < 1e-5


@pytest.mark.thorough
def test_torch_compile_takes_it_as_one_graph(normed):
    model = randomize(normed(dropout=0))
    eager, traced, batch = model.to_torch().train(), model.to_torch().train(), torch.tensor(noise(model, 4))
    for net in (eager, torch.compile(traced, fullgraph=True, backend="aot_eager")):
        net(batch).square().sum().backward()
    for name, one in eager.state_dict(keep_vars=True).items():
        other = traced.state_dict(keep_vars=True)[name]
        torch.testing.assert_close((one, one.grad), (other, other.grad))


def test_names_with_dots_and_slashes_are_kept():
    x = mx.sym.FullyConnected(
        mx.sym.var("data"), mx.sym.var("a.0.weight"), mx.sym.var("b/1 'x\""), num_hidden=2
    )
    module = bare_model(x, (1, 2, 2)).to_torch()
    module.load_state_dict(state := module.state_dict())
    assert set(state) == {"a.0.weight", "b/1 'x\""}


@pytest.mark.parametrize("export", [lambda model: model.to_torch(), lambda model: model.export("net.onnx")])
def test_all_that_is_lacking_is_listed_at_once(export):
    x = mx.sym.LeakyReLU(
        mx.sym.cos(mx.sym.cos(mx.sym.var("data"), name="a"), name="b"), act_type="rrelu", name="c"
    )
    with pytest.raises(zoo.ZooError, match=r"cos: a, b\n  LeakyReLU with act_type=rrelu: c\n"):
        export(bare_model(x, (1, 2, 2)))
    assert not list(Path().iterdir())


@pytest.mark.parametrize("target", ["net.onnx", "net.pt"])
def test_a_mismatch_names_the_first_layer_and_writes_nothing(model, monkeypatch, target):
    monkeypatch.setitem(exporter.WRITERS, "Activation", lambda graph, _, x: graph.add("Tanh", x))
    monkeypatch.setitem(torch_module.TRANSLATORS, "Activation", lambda _: torch.tanh)
    model.save("saved")
    put(target, b"earlier")
    with pytest.raises(zoo.ZooError, match="holds a model"):
        zoo_command("convert", "saved", "-o", target)
    with pytest.raises(zoo.ZooError, match=r"first layer that differs is a_relu \(Activation\)"):
        zoo_command("convert", "saved", "-o", target, "--force")
    assert (sorted(os.listdir()), Path(target).read_bytes()) == ([target, "saved"], b"earlier")  # noqa: PTH208


def test_without_an_extra_the_error_says_what_to_install(model, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(zoo.ZooError, match=r"needs PyTorch.*pip install 'symbol-zoo\[torch\]'"):
        model.to_torch()
    with pytest.raises(zoo.ZooError, match=r"pip install 'symbol-zoo\[onnx\]'"):
        zoo.import_model(put("net.onnx", b"\x08\x07"))


def test_a_pytorch_without_torchscript_is_told_to_write_pt2(model, monkeypatch):
    monkeypatch.delattr(torch.jit, "save", raising=False)
    with pytest.raises(zoo.ZooError, match=r"no longer writes TorchScript\. End the name in \.pt2"):
        model.export("net.pt")
    assert not Path("net.pt").exists()


def test_a_target_of_another_format_is_refused():
    with pytest.raises(zoo.ZooError, match=r"writes no \.mlmodel file"):
        zoo_command("convert", "mlp", "-o", "net.mlmodel")
