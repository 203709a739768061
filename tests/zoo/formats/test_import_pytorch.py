"""Imports of modules and .pt2 files, against PyTorch itself."""

import copy
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import train
import zoo
from tests.support import python, relative_error, sample, zoo_command
from tests.translations import in_onnxruntime
from zoo.graph import Graph

SHAPE = (4, 6, 6)
MASK = torch.arange(36).reshape(6, 6) % 3 == 0


class Around(nn.Module):
    """A function of a convolution's result and of a parameter of the same shape."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.extra = nn.Conv2d(4, 4, 3, padding=1), nn.Parameter(torch.randn(1, *SHAPE))
        self.function = function

    def forward(self, x):
        return self.function(self.conv(x), self.extra).flatten(1)


def written_into_a_view(x, extra):
    x = x * 2
    x[:, 1:3] += extra[:, :2]
    x[:, 0] = x[:, 3].exp()
    x[:, :, 4:].zero_()
    return x


def windows(x, _extra):
    """The batch merges with another axis, as in Swin."""
    cut = x.roll((1, 2), (2, 3)).view(-1, 4, 2, 3, 2, 3).permute(0, 2, 4, 3, 5, 1).reshape(-1, 9, 4)
    return (cut.softmax(1) * cut).reshape(x.shape[0], -1)


# Each sums or joins several operators, since one trace takes longer than many operators.
FUNCTIONS = {
    "activations": lambda x, _: (
        F.gelu(x, approximate="tanh")
        + F.hardswish(x)
        + F.hardsigmoid(x)
        + F.silu(x)
        + F.mish(x)
        + F.elu(x)
        + F.selu(x)
        + F.softplus(x, 2)
        + F.leaky_relu(x, 1.5)
        + F.relu6(9 * x)
    ),
    "arithmetic": lambda x, p: (
        torch.addcmul(x, x, p, value=2)
        + (1 - x).abs().sqrt() / (p**2 + 1)
        - x.maximum(p).clamp(min=0)
        + torch.where(MASK, x, p)
        + x.masked_fill(MASK, 2)
    ),
    "reductions": lambda x, _: (
        x.var(1, keepdim=True)
        + x.std((2, 3), correction=0, keepdim=True)
        + x.amax(2, keepdim=True)
        + F.normalize(x)
        + x.max(1, keepdim=True)[0]
        + x.log_softmax(2)
    ),
    "norms": lambda x, p: (
        F.group_norm(x, 2, p[0, :, 0, 0], p[0, :, 0, 1])
        + F.layer_norm(x, (6, 6), p[0, 0])
        + F.instance_norm(x)
        + F.rms_norm(x, (6,), p[0, 0, 0], 1e-5)
    ),
    "local response norms": lambda x, _: (
        nn.LocalResponseNorm(3, alpha=2)(x)
        + nn.LocalResponseNorm(2, alpha=1, beta=0.5, k=2)(x)
        + nn.LocalResponseNorm(5, alpha=3)(x.flatten(2)).view_as(x)
    ),
    "pools": lambda x, _: (
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True)
        + F.avg_pool2d(x, 3, 2, 1, True, False)
        + F.adaptive_avg_pool2d(x, 4)
        + F.adaptive_max_pool2d(x, 1)
    ),
    "resizing": lambda x, _: (
        sum(F.interpolate(x, (12, 12), mode=mode) for mode in ("nearest", "bilinear", "bicubic"))
        + F.pixel_shuffle(x, 2)
    ),
    "pads": lambda x, _: (
        F.pad(x, (1, 0, 2, -1), value=3)
        + F.pad(x, (0, 1, 1, 0), "reflect")
        + F.pad(x.flip(1), (1, 0, 0, 1, 1, -1))
    ),
    "patches": lambda x, _: (
        F.fold(F.unfold(x, 3, padding=1, stride=2).sigmoid(), 6, 3, padding=1, stride=2)
        + x.unfold(2, 2, 2).flatten(2).view_as(x)
    ),
    "joins": lambda x, p: torch.cat(
        [
            p.expand(x.shape[0], -1, -1, -1),
            *x.split([1, 3], 1)[::-1],
            torch.stack(x.unbind(1)[:2], 1),
            x[:, [3, 0]],
            x[:, ::2].repeat(1, 2, 1, 1),
        ],
        1,
    ),
    "products": lambda x, p: (
        x @ p
        + torch.einsum("bchw,bcvw->bchv", x, x)
        + F.linear(x, p[0, 0])
        + F.conv_transpose2d(x, p.view(4, 4, 3, 3), padding=1)
    ),
    "attention": lambda x, p: (
        F.scaled_dot_product_attention(x, x * 2, x + 1, p)
        + F.scaled_dot_product_attention(x, x, x, is_causal=True)
    ),
    "seven axes": lambda x, _: x.view(-1, 2, 2, 2, 3, 2, 3).permute(0, 6, 2, 4, 1, 5, 3),
    "batch second": lambda x, _: x.flatten(2).permute(2, 0, 1).softmax(0).transpose(0, 1),
    "lines": lambda x, _: torch.cat([x[:, :, 0, :0], F.interpolate(x[:, :, 0], 9, mode="linear")], 2),
    "a view": written_into_a_view,
    "windows": windows,
}


class Net(nn.Module):
    """It has all that matters in training."""

    def __init__(self):
        from torchvision.ops import StochasticDepth

        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8, momentum=0.2)
        self.first, self.second, self.fc = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.second.weight = self.first.weight
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.register_buffer("offset", torch.randn(8))
        self.drop, self.depth = nn.Dropout(0.25), StochasticDepth(0.125, "row")
        self.unused = nn.Linear(2, 2)
        self.conv.bias.requires_grad_(False)

    def no_weight_decay(self):
        return {"token"}

    def forward(self, x):
        x = self.norm(self.conv(x)).flatten(2).transpose(1, 2) + self.offset
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)
        x = x + self.depth(self.second(self.first(x).relu()))
        return self.fc(self.drop(x.mean(1)))


def images(count):
    return torch.randn(count, *SHAPE, generator=torch.Generator().manual_seed(count))


def assert_alike(model, module):
    for count in (1, 3):
        assert relative_error(model(images(count)), module.eval()(images(count)).detach().numpy()) < 1e-5


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operators_give_pytorchs_results_and_gradients_and_export(name):
    module = Around(FUNCTIONS[name])
    model = zoo.import_model(module, input_shape=SHAPE)
    assert_alike(model, module)
    again = model.to_torch()
    for one in (module, again):
        one(images(3)).square().sum().backward()
    for key, weight in module.named_parameters():
        if weight.grad is not None:
            assert relative_error(again.get_parameter(key).grad.numpy(), weight.grad.numpy()) < 1e-4
    model.export("net.onnx")
    assert relative_error(in_onnxruntime("net.onnx", images(3).numpy()), model(images(3))) < 1e-5


def test_a_norm_over_a_large_map_keeps_its_digits():
    module, batch = nn.GroupNorm(1, 64), torch.randn(1, 64, 128, 128) + 3
    model = zoo.import_model(module, input_shape=(64, 128, 128))
    assert relative_error(model(batch), module(batch).detach().numpy()) < 1e-5


def test_what_matters_in_training_survives_and_the_module_is_left_as_it_was():
    module = Net().train()
    before = copy.deepcopy(module.state_dict())
    graph = Graph(zoo.import_model(module, input_shape=SHAPE).symbol)
    decays = {node.name: node.multiplier("wd_mult") for node in graph.trainable()}
    layers = ["conv.weight", "norm.weight", "norm.bias", "first.weight", "first.bias", "second.bias"]
    assert decays == dict.fromkeys([*layers, "fc.weight", "fc.bias"], 1) | {"token": 0}
    drops = {node["p"]: node["axes"] for node in graph.operators if node.op == "Dropout"}
    assert drops == {0.25: (), 0.125: (1, 2)}
    assert graph.layer("norm")["momentum"] == 0.8
    assert all(layer.training and not layer._forward_hooks for layer in module.modules())
    assert all(torch.equal(before[name], one) for name, one in module.state_dict().items())


@pytest.mark.parametrize("engine", ["mxnet", "torch"])
def test_a_trained_and_saved_model_loads_back_into_the_module(engine):
    module, data = Net(), (images(12).numpy(), np.arange(12) % 3)
    train.fit(zoo.import_model(module, input_shape=SHAPE), data, epochs=2, engine=engine, run_dir="run")
    model, token = zoo.import_model("run/checkpoints/last"), module.token.clone()
    module.load_state_dict(
        {name: torch.from_numpy(one) for name, one in model.state_dict().items()}, strict=True
    )
    assert not torch.equal(module.token, token)
    assert_alike(model, module)
    model.load_state_dict(Net().state_dict())
    assert_alike(model, Net())


def test_a_state_dict_that_does_not_fit_changes_nothing():
    model = zoo.import_model(Net(), input_shape=SHAPE)
    state = model.state_dict() | {
        "fc.bias": np.zeros(4),
        "offset": np.zeros(8),
        "fc.weight": np.zeros((3, 8)),
    }
    del state["token"]
    with pytest.raises(zoo.ZooError, match=r"(?s)lacks token.*shapes for fc.bias.*constants.*offset"):
        model.load_state_dict(state)
    assert_alike(model, Net())


@pytest.mark.thorough
def test_a_saved_model_runs_in_plain_mxnet_and_without_pytorch():
    model = zoo.import_model(Net(), input_shape=SHAPE)
    model.save("saved")
    script = """
import sys; sys.modules["torch"] = sys.modules["timm"] = None
import numpy, zoo
from zoo import mx
block = mx.gluon.SymbolBlock.imports("saved/model-symbol.json", "data", "saved/model-0000.params")
ones = numpy.ones((2, 4, 6, 6), "f4")
numpy.save("logits", [block(mx.nd.array(ones)).asnumpy(), zoo.import_model("saved")(ones)])
"""
    assert python("-W", "ignore", "-c", script).stderr == ""
    for logits in np.load("logits.npy"):
        assert relative_error(logits, model(np.ones((2, *SHAPE), "f4"))) < 1e-5


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, _: x.cumsum(1).sin(), r"(?s)cannot be imported exactly.*cumsum.*sin"),
        (lambda x, _: x - x.mean(0), "mean along the batch"),
        (lambda x, _: x + torch.randn_like(x), "randn_like"),
        (lambda x, _: x if x.sum() > 0 else -x, "never branch on a tensor's values"),
        (lambda x, _: x / 0, "itself gives NaN or infinity"),
    ],
)
def test_what_cannot_be_exact_is_refused(function, message):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.import_model(Around(function), input_shape=SHAPE)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("make", "culprit"),
    [
        (lambda conv: nn.Sequential(nn.ReLU(), torch.jit.script(conv)), "The submodule '1' of Sequential"),
        (lambda conv: nn.Sequential(torch.jit.trace(conv, images(1))), "The submodule '0' of Sequential"),
        (torch.jit.script, "The module"),
        (
            lambda _: Around(torch.jit.trace(lambda x, p: x + p, (images(1),) * 2)),
            "A function that the Around",
        ),
    ],
    ids=["scripted submodule", "traced submodule", "whole", "function"],
)
def test_torchscript_is_named_as_the_cause(make, culprit):
    with pytest.raises(zoo.ZooError, match=f"{culprit}.* is TorchScript.*without torch.jit.script") as caught:
        zoo.import_model(make(nn.Conv2d(4, 2, 3)), input_shape=SHAPE)
    assert "input_shape" not in str(caught.value)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_submodule_without_weights_imports_and_is_not_blamed_for_a_wrong_shape():
    module = nn.Sequential(nn.Conv2d(4, 2, 3), torch.jit.script(nn.ReLU()))
    assert_alike(zoo.import_model(module, input_shape=SHAPE), module)
    with pytest.raises(zoo.ZooError, match="Check input_shape"):
        zoo.import_model(module, input_shape=(3, 6, 6))


def test_an_import_that_differs_from_the_module_is_refused(monkeypatch):
    from zoo.formats.aten.read_layers import CONVERTERS

    monkeypatch.setitem(CONVERTERS, "tanh", lambda _, x: zoo.mx.sym.sigmoid(x.symbol))
    with pytest.raises(zoo.ZooError, match="differs from PyTorch's result"):
        zoo.import_model(Around(lambda x, _: x.tanh()), input_shape=SHAPE)


@pytest.mark.parametrize("batch", sample([1, 2, None], 2))
@pytest.mark.parametrize("make", [Net, lambda: Around(windows)], ids=["net", "windows"])
def test_a_pt2_file_imports_for_any_batch_size(make, batch):
    module, dynamic = make().eval(), None if batch else ({0: torch.export.Dim.AUTO},)
    torch.export.save(torch.export.export(module, (images(batch or 2),), dynamic_shapes=dynamic), "net.pt2")
    assert_alike(zoo.import_model("net.pt2"), module)


def test_our_own_pt2_file_comes_back_with_its_card():
    model = zoo.get_model("lenet", seed=0)
    model.classes = list("abcdefghij")
    model.save("saved")
    zoo_command("convert", "saved", "-o", "net.pt2")
    again, batch = zoo.import_model("net.pt2"), np.random.default_rng(0).random((3, 1, 28, 28), np.float32)
    assert (again.classes, again.preprocess) == (model.classes, model.preprocess)
    assert relative_error(again(batch), model(batch)) < 1e-5


class Toucher:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def test_no_pickle_is_run():
    torch.save({"conv.weight": Toucher()}, "weights.pth")
    with pytest.raises(zoo.ZooError, match="not a file of tensors alone"):
        zoo.import_model(Net(), "weights.pth", input_shape=SHAPE)
    torch.export.save(torch.export.export(Net().eval(), (images(2),)), "good.pt2")
    with zipfile.ZipFile("good.pt2") as good, zipfile.ZipFile("bad.pt2", "w") as bad:
        for name in good.namelist():
            bad.writestr(name, pickle.dumps(Toucher()) if name.endswith(".pt") else good.read(name))
    with pytest.raises(zoo.ZooError, match="weights_only"):
        zoo.import_model("bad.pt2")
    assert not Path("touched").exists()


def test_attention_is_counted_and_runs_on_pytorchs_own_kernel():
    model = zoo.import_model(Around(FUNCTIONS["attention"]), input_shape=SHAPE)
    assert model.summary().macs == 4 * 36 * 36 + 2 * 2 * 4 * 6**3
    module, calls = model.to_torch(), []

    class Recording(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, arguments=(), named=None):
            calls.append(function)
            return function(*arguments, **(named or {}))

    with Recording():
        module(images(2))
    assert calls.count(F.scaled_dot_product_attention) == 2
