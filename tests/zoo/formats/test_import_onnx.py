"""Files that PyTorch's exporter wrote, and files that are wrong."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from onnx import parser
from torch import nn

import train
import zoo
from tests.support import first, noise, put, relative_error, zoo_command
from tests.translations import in_onnxruntime
from zoo.formats.onnx import read_layers


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(1, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish(), nn.MaxPool2d(3, 2, ceil_mode=True)
        )
        self.branch = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=2), nn.GroupNorm(2, 4), nn.PReLU(4))
        self.fc = nn.Linear(8 * 7 * 7, 10)

    def forward(self, x):
        kept, changed = self.stem((x - torch.tensor([[[0.1]]])) / 0.3).chunk(2, 1)
        x = torch.cat([kept, self.branch(changed)], 1)
        count, channels, height, width = x.shape
        x = x.view(count, 2, channels // 2, height, width).transpose(1, 2).reshape(count, -1, height, width)
        return self.fc(x.view(x.size(0), -1)).softmax(1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(1, 8, 7, 7), nn.Parameter(torch.randn(1, 1, 8))
        self.norm, self.qkv, self.fc = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 10)

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
        query, key, value = (
            self.qkv(self.norm(x)).reshape(x.shape[0], 17, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
        )
        mixed = ((query @ key.transpose(2, 3) / 2).softmax(-1) @ value).transpose(1, 2).reshape(x.shape)
        return self.fc(nn.functional.gelu(x + mixed)[:, 0]).softmax(1)


def exported(net, shape, dynamic=(0,), **options):
    axes = {"x": {axis: f"axis{axis}" for axis in dynamic}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            net.eval(),
            torch.zeros(1, *shape),
            "net.onnx",
            input_names=["x"],
            dynamic_axes=axes,
            dynamo=False,
            **options,
        )
    return "net.onnx"


def written(text, opset=18):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}, "mine" : 1]> net {text}')
    return put("net.onnx", model.SerializeToString())


@pytest.mark.parametrize("kind", [Classifier, Attention])
@pytest.mark.parametrize(("dynamic", "opset"), [((0,), 11), ((), 17), ((0,), 20)])
def test_a_classifier_from_pytorch_matches_at_any_batch(kind, dynamic, opset):
    torch.manual_seed(0)
    net = kind()
    model = zoo.import_model(
        exported(net, (1, 28, 28), dynamic, opset_version=opset, do_constant_folding=False)
    )
    batch = noise(model, 3)
    assert (
        relative_error(
            torch.tensor(model(batch)).softmax(1).numpy(), net(torch.tensor(batch)).detach().numpy()
        )
        < 1e-5
    )
    assert model(batch).min() < 0
    assert model.num_parameters == sum(one.numel() for one in net.parameters())
    assert "fc.weight" in model.to_torch().state_dict()


def test_it_then_trains_with_a_new_head(digits):
    model = zoo.import_model(exported(Classifier(), (1, 28, 28)), scale=1 / 255, num_classes=12, seed=0)
    assert train.fit(model, digits, first(digits, 200), epochs=3, lr=0.02)["val_top1"] > 0.85


def test_a_super_resolution_net_runs_at_any_size_and_converts():
    net = nn.Sequential(
        nn.Conv2d(1, 8, 5, padding=2), nn.ReLU(), nn.Conv2d(8, 9, 3, padding=1), nn.PixelShuffle(3)
    )
    model = zoo.import_model(exported(net, (1, 16, 16), dynamic=(0, 2, 3)), input_shape=(1, 12, 20))
    for batch in (noise(model), noise(model)[..., :7]):
        assert relative_error(model(batch), net(torch.tensor(batch)).detach().numpy()) < 1e-5
    assert (model.classes, model(noise(model)).shape) == ([], (2, 1, 36, 60))
    for target in ("saved", "again.onnx", "net.pt"):
        report = zoo_command("convert", "net.onnx", "--input-shape=1,12,20", "-o", target, "--json")
        assert max(report["relative_error"], report["source_relative_error"]) < 1e-5
    assert model.task == "features"


def test_a_flatten_written_as_shape_gather_concat_reshape():
    path = written("""(float[N,2,3,4] x) => (float[N,24] y)
        <int64 zero = {0}, int64[1] axes = {0}, int64[1] rest = {-1}> {
        shape = Shape(x)  count = Gather(shape, zero)  list = Unsqueeze(count, axes)
        target = Concat<axis = 0>(list, rest)  y = Reshape(x, target) }""")
    model = zoo.import_model(path.rename("no_suffix"))
    assert [layer.op for layer in model.summary().layers] == ["Flatten"]
    assert np.array_equal(model(noise(model, 5)), noise(model, 5).reshape(5, 24))


def test_all_unsupported_operators_are_listed_at_once():
    path = written("""(float[N,2,4,4] x) => (float[N,2,4,4] y) {
        a = Softmax<axis = 0>(x)  b = Sin(a)  size = Shape(b)  twice = Add(size, size)  odd = Mod(twice, size)
        c = mine.Relu(b)  d = Cos(c)  y = Reshape(d, odd) }""")
    with pytest.raises(zoo.ZooError) as caught:
        zoo.import_model(path)
    assert str(caught.value).splitlines()[1:-1] == [
        "  Softmax along the batch: a",
        "  Sin: b",
        "  mine.Relu: c",
        "  Cos: d",
    ]


def test_an_input_with_its_channels_last_or_flat_becomes_nchw():
    model = zoo.import_model(
        written("(float[1,5,6,3] x) => (float[1,3] y) { y = ReduceMax<axes = [1, 2], keepdims = 0>(x) }", 13)
    )
    assert np.array_equal(model(noise(model)), noise(model).max(axis=(2, 3)))
    assert (
        model.input_shape,
        zoo_command("convert", "net.onnx", "-o", "a", "--json")["source_relative_error"],
    ) == ((3, 5, 6), 0)
    assert zoo.import_model(exported(nn.Linear(784, 10), (784,))).input_shape == (1, 28, 28)


def test_convert_catches_a_wrong_import(monkeypatch):
    monkeypatch.setitem(read_layers.READERS, "Tanh", lambda call: call.x.sigmoid())
    path = written("(float[N,1,4,4] x) => (float[N,1,4,4] y) { a = Relu(x)  b = Tanh(a)  y = Neg(b) }")
    with pytest.raises(zoo.ZooError, match=r"differs from onnxruntime.*first layer that differs is b,"):
        zoo_command("convert", path, "-o", "saved")
    assert not Path("saved").exists()


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        (
            "(float[N,1,4,4] x) => (float a, float b) { a = Relu(x) b = Neg(x) }",
            18,
            r"2 outputs \(a, b\). Choose one",
        ),
        ("(float[N,1,4,4] x, float[N,1,4,4] z) => (float y) { y = Add(x, z) }", 18, r"2 inputs \(x, z\)"),
        ("(int64[N,7] x) => (float y) { y = Relu(x) }", 18, "takes INT64"),
        ("(float[N,1,4,4] x) => (float y) { y = Relu(x) }", 6, "has opset 6"),
        ("(float[N,1,4,4] x) => (float y) { y = Relu<leak = 1>(x) }", 18, "Relu with leak"),
        ("(float[N,1,4,4] x) => (float y) { y = Add(x, nowhere) }", 18, "reads 'nowhere'"),
        (
            "(float[N,1,4,4] x) => (float y) { r = RandomNormal<shape = [4]>()  y = Add(x, r) }",
            18,
            "RandomNormal: r",
        ),
        (
            "(float[N,1,4,4] x) => (float y) { s = Size(x)  n = Cast<to = 1>(s)  y = Div(x, n) }",
            18,
            "depends on the batch size",
        ),
        (
            "(float[N,1,4,4] x) => (float y) <int64[2] s = {999999, 999999}> "
            "{ c = ConstantOfShape(s)  y = Add(x, c) }",
            18,
            "limit",
        ),
    ],
)
def test_what_cannot_be_a_model_is_refused(text, opset, message):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.import_model(written(text, opset))


def test_weights_in_a_file_of_their_own():
    net = onnx.load(exported(nn.Conv2d(1, 2, 3), (1, 5, 5)))
    Path("in").mkdir()
    onnx.save(net, "in/net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    model = zoo.import_model("in/net.onnx")
    assert relative_error(model(noise(model)), in_onnxruntime("net.onnx", noise(model))) < 1e-5
    Path("in/net.data").unlink()
    with pytest.raises(zoo.ZooError, match="Keep its data files beside it"):
        zoo.import_model("in/net.onnx")


def test_a_damaged_file_imports_or_is_refused_but_never_crashes():
    content, generator, refused = (
        Path(exported(Classifier(), (1, 28, 28))).read_bytes(),
        np.random.default_rng(0),
        0,
    )
    of_graph = content.index(b"fc.weight", 3000)
    for trial in range(60):
        damaged = bytearray(content[: None if trial % 10 else generator.integers(len(content))])
        damaged[generator.integers(min(of_graph, len(damaged)))] = generator.integers(256)
        try:
            zoo.import_model(put("damaged.onnx", damaged))
        except zoo.ZooError:
            refused += 1
    assert refused > 20


@given(
    st.sampled_from(["MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1, "]),
    st.lists(
        st.tuples(
            st.integers(4, 8), st.integers(1, 4), st.integers(1, 3), st.integers(0, 3), st.integers(0, 3)
        ),
        min_size=2,
        max_size=2,
    ),
    st.integers(0, 1),
)
@pytest.mark.skipif(onnxruntime.__version__.startswith("1.20."), reason="that onnxruntime lacks opset 22")
def test_any_pool_matches_onnxruntime(op, axes, ceil_mode):
    sizes, kernel, strides, before, after = map(list, zip(*axes, strict=True))
    pads = [pad % size for pad, size in zip(before + after, kernel * 2, strict=True)]
    assume(max(kernel) > 1)
    node = f"{op}kernel_shape = {kernel}, strides = {strides}, pads = {pads}, ceil_mode = {ceil_mode}>(x)"
    model = zoo.import_model(
        written(f"(float[N,2,{sizes[0]},{sizes[1]}] x) => (float[N,2,H,W] y) {{ y = {node} }}", 22),
        output="y",
    )
    assert relative_error(model(noise(model)), in_onnxruntime("net.onnx", noise(model))) < 1e-5


def test_a_final_sigmoid_is_dropped_and_a_layer_used_twice_stays_one():
    twice = nn.Conv2d(1, 1, 3)
    net = nn.Sequential(
        twice, twice, nn.BatchNorm2d(1, affine=False), nn.Flatten(), nn.Linear(4, 3), nn.Sigmoid()
    )
    model = zoo.import_model(exported(net, (1, 6, 6), do_constant_folding=False))
    assert relative_error(model(noise(model)), net[:-1](torch.tensor(noise(model))).detach().numpy()) < 1e-5
    assert (model.task, model.thresholds) == ("multi_label", [0.5] * 3)
    assert model.num_parameters == sum(one.numel() for one in net.parameters())


def test_a_3d_convolution_trains_on_pytorch(digits):
    net = nn.Sequential(
        nn.Unflatten(1, (1, 1)), nn.Conv3d(1, 4, (1, 7, 7), 7), nn.Flatten(), nn.Linear(64, 10)
    )
    model = zoo.import_model(exported(net, (1, 28, 28)), scale=1 / 255)
    assert train.fit(model, digits, first(digits, 200), epochs=3, engine="torch")["val_top1"] > 0.7


@pytest.mark.parametrize(
    ("names", "classes"), [("{1: 'bee', 0: 'ant'}", ["ant", "bee"]), ("ant", ["0", "1"])]
)
def test_class_names_and_the_order_of_the_channels_come_from_the_metadata(names, classes):
    path = exported(nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), (3, 2, 2))
    net = onnx.load(path)
    onnx.helper.set_model_props(net, {"names": names, "Image.BitmapPixelFormat": "Bgr8"})
    onnx.save(net, path)
    model = zoo.import_model(path, scale=1 / 255)
    assert (model.classes, model.preprocess.channel_order) == (classes, "bgr")


@pytest.mark.parametrize("dynamic", [(), (0,)])
def test_a_local_response_norm_with_the_if_that_pytorch_writes_for_it(dynamic):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 6, 3), nn.LocalResponseNorm(4, alpha=2), nn.Flatten(), nn.Linear(54, 3))
    model = zoo.import_model(exported(net, (3, 5, 5), dynamic))
    batch = noise(model, 3)
    assert relative_error(model(batch), net(torch.from_numpy(batch)).detach().numpy()) < 1e-5
    zoo_command("convert", "net.onnx", "-o", "again.onnx")


def test_an_if_on_the_images_is_refused():
    branch = "{0} () => (float[N,2,1,1] {0}_y) {{ {0}_y = {1}(x) }}".format
    body = f"y = If <then_branch = {branch('a', 'Relu')}, else_branch = {branch('b', 'Neg')}> (x)"
    with pytest.raises(zoo.ZooError, match="If whose condition is not a constant"):
        zoo.import_model(written(f"(float[N,2,1,1] x) => (float[N,2,1,1] y) {{ {body} }}"))
