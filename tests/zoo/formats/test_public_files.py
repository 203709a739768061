"""The quirks of ordinary public files, each as the smallest file that has it."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import parser
from torch import nn

import zoo
from tests.caffe_files import blob, field, opencv, varint, write
from tests.darknet_files import write_weights
from tests.support import noise, put, relative_error, zoo_command
from zoo import mx

X = np.array([[[[1, 2], [3, 4]]]], np.float32)
INPUT = 'input: "data" input_shape { dim: 1 dim: %d dim: 2 dim: 2 }\n'


def layer(name, kind, bottoms, rest=""):
    wires = " ".join(f'bottom: "{one}"' for one in bottoms.split())
    return f'layer {{ name: "{name}" type: "{kind}" {wires} top: "{name}" {rest} }}\n'


def dense(name, width):
    return layer(name, "InnerProduct", "data", f"inner_product_param {{ num_output: {width} }}")


@pytest.mark.parametrize("main", ["loss_weight: 0.4", "loss_weight: 1", ""])
def test_an_auxiliary_head_is_passed_over_and_named(main, caplog):
    text = INPUT % 1 + dense("side", 2) + layer("a", "SoftmaxWithLoss", "side label", "loss_weight: 0.3")
    text += layer("shares", "Softmax", "side") + layer("hits", "Accuracy", "shares label")
    text += dense("main", 3) + layer("b", "SoftmaxWithLoss", "main label", main)
    assert len(zoo.import_model(*write(text)).classes) == 3
    assert "Taking main, and not side" in caplog.text


@pytest.mark.parametrize("stage", ["val", "train"])
def test_layers_are_chosen_by_a_stage_that_has_an_input(stage):
    text = f'layer {{ name: "in" type: "Data" top: "data" top: "label" include {{ stage: "{stage}" }} }}\n'
    text += dense("fc", 2) + layer("loss", "SoftmaxWithLoss", "fc label", 'exclude { stage: "deploy" }')
    text += layer("prob", "Softmax", "fc", 'include { stage: "deploy" }')
    if stage == "train":
        with pytest.raises(zoo.ZooError, match="Declare the input") as refusal:
            zoo.import_model(*write(text), input_shape=(1, 2, 2))
        text = re.search('input: "data"', str(refusal.value))[0] + "\n" + text
    assert len(zoo.import_model(*write(text), input_shape=(1, 2, 2)).classes) == 2


@pytest.mark.parametrize("marker", ["scale_bias: true", "scale_filler { value: 1 } use_global_stats: false"])
def test_nvcaffes_batchnorm_matches_opencv(marker):
    blobs = {"bn": [[1], [4], [1], [3], [0.5]]}
    plain = INPUT % 1 + layer("bn", "BatchNorm", "data", "batch_norm_param { scale_bias: true eps: 0.0001 }")
    text = "default_forward_type: FLOAT16 global_grad_scale: 1000\n" + plain.replace(
        "scale_bias: true", marker
    )
    ours = zoo.import_model(*write(text.replace('top: "bn"', 'top: "bn" forward_math: FLOAT'), blobs))(X)
    np.testing.assert_allclose(ours.ravel(), [0.5, 2, 3.5, 5], atol=1e-3)
    assert relative_error(ours, opencv(plain, X, Path("net.caffemodel").read_bytes())) < 1e-6


@pytest.mark.parametrize("shape", [(2,), (1, 2, 1, 1)])
def test_digits_older_order_of_blobs_is_recognised(shape):
    scale, bias, mean, variance = np.array([[3, 2], [0.5, -1], [1, 2], [4, 9]]).reshape(4, *shape)
    model = zoo.import_model(
        *write(INPUT % 2 + layer("bn", "BatchNorm", "data"), {"bn": [scale, bias, mean, variance, [77]]})
    )
    expected = [(X[0, 0] - 1) / 2 * 3 + 0.5, (X[0, 0] - 2) / 3 * 2 - 1]
    np.testing.assert_allclose(model(X.repeat(2, axis=1))[0], expected, atol=1e-4)


@pytest.mark.parametrize(("code", "dtype"), [(1, "<f4"), (2, "<f2")])
def test_nvcaffes_raw_blobs_match_opencv(code, dtype):
    weight = np.arange(8).reshape(2, 4) / 4
    raw = (
        field(7, field(1, b"\2\4"))
        + varint(10 << 3)
        + varint(code)
        + field(12, weight.astype(dtype).tobytes())
    )
    content = field(100, field(1, b"fc") + field(7, raw) + field(7, blob([1, 2])))
    text = INPUT % 1 + dense("fc", 2)
    ours = zoo.import_model(*write(text), put("net.caffemodel", content))(X)
    assert ours.tolist() == opencv(text, X, content).tolist() == [[6, 17]]


def test_an_edited_class_count_is_answered_with_num_classes():
    cfg = "[net]\nchannels=1\nheight=2\nwidth=2\n[convolutional]\nfilters=%d\nsize=2\n[softmax]\n"
    write_weights(cfg % 5, {0: (5, 1, 2, 2)})
    for edited in (3, 8):
        with pytest.raises(zoo.ZooError, match=r"has 5 outputs.*original definition with num_classes="):
            zoo.import_model(put("net.cfg", (cfg % edited).encode()), "net.weights")
    assert (
        len(zoo.import_model(put("net.cfg", (cfg % 5).encode()), "net.weights", num_classes=3).classes) == 3
    )
    with pytest.raises(zoo.ZooError, match="original definition with num_classes="):
        zoo.import_model(*write(INPUT % 1 + dense("fc", 3), {"fc": [np.ones((5, 4)), np.ones(5)]}))


def test_a_symbol_that_takes_nhwc_becomes_nchw():
    centred = mx.sym.broadcast_sub(mx.sym.var("data"), mx.sym.var("mean", shape=(1, 1, 1, 3)))
    pooled = centred.transpose((0, 3, 1, 2)).mean((2, 3))
    symbol = mx.sym.FullyConnected(pooled, num_hidden=3, no_bias=True, name="fc")
    mx.model.save_checkpoint(
        "net", 0, symbol, {"mean": mx.nd.array([[[[1, 2, 3]]]]), "fc_weight": mx.nd.eye(3)}, {}
    )
    for shape in ((3, 8, 8), (3, 3, 3), None):
        model = zoo.import_model("net-0000.params", input_shape=shape)
        assert model(np.full((1, *model.input_shape), 10.0)).tolist() == [[9, 8, 7]]
    assert [one.index for one in model.predict(np.full((8, 8, 3), 10, np.uint8))[0]] == [0, 1, 2]
    as_before = zoo.import_model("net-0000.params", input_shape=(8, 8, 3))
    assert as_before(np.full((1, 8, 8, 3), 10.0)).tolist() == [[9, 8, 7]]


def test_convolutions_in_nhwc_run_without_cudnn():
    weight = torch.randn(4, 3, 3, 2, generator=torch.Generator().manual_seed(0))
    data = mx.sym.var("data", shape=(1, 6, 8, 3))
    x = mx.sym.Convolution(data, kernel=(3, 2), num_filter=4, no_bias=True, layout="NHWC", name="conv")
    symbol = mx.sym.Pooling(x, kernel=(1, 1), global_pool=True, pool_type="max", layout="NHWC")
    mx.model.save_checkpoint(
        "net", 0, symbol.flatten(), {"conv_weight": mx.nd.array(weight.permute(0, 2, 3, 1).numpy())}, {}
    )
    model = zoo.import_model("net-0000.params")
    assert model.input_shape == (3, 6, 8)
    expected = torch.conv2d(torch.tensor(noise(model)), weight).amax((2, 3)).numpy()
    assert relative_error(model(noise(model)), expected) < 1e-5


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(("sizes", "shape"), [("2,2", None), ("4", (1, 2, 2))])
def test_onnx_with_few_axes_or_unsorted_nodes(sizes, shape, is_reversed):
    nodes = ["f = Flatten(x)", "y = MatMul(f, w)"][:: -1 if is_reversed else 1]
    header = f'<ir_version: 7, opset_import: ["": 13]> net (float[N,{sizes}] x) => (float[N,2] y)'
    onnx.save(
        parser.parse_model(f"{header} <float[4,2] w = {{1,0,0,1,1,0,0,1}}> {{ {' '.join(nodes)} }}"),
        "net.onnx",
    )
    model = zoo.import_model("net.onnx", input_shape=shape)
    assert (model.input_shape, model(X).tolist()) == ((1, 2, 2), [[4, 6]])
    assert "agrees with onnxruntime" in zoo_command(
        "convert", "net.onnx", "--input-shape", "1,2,2", "-o", "out"
    )


class _Modern(nn.Module):
    """The two parts of ConvNeXt and DINOv2 that the exporter writes in a roundabout way."""

    def __init__(self):
        super().__init__()
        self.patches, self.norm, self.fc = nn.Conv2d(3, 8, 4, 4), nn.LayerNorm(8), nn.Linear(8, 5)

    def forward(self, x):
        tokens = self.patches(x).flatten(2).mT[:, None]
        mask = torch.ones(4, 4, dtype=torch.bool).tril()
        tokens = nn.functional.scaled_dot_product_attention(tokens, tokens, tokens, mask)
        channels_last = tokens.reshape(-1, 2, 2, 8).permute(0, 3, 1, 2)
        return self.fc(self.norm(nn.functional.adaptive_avg_pool2d(channels_last, 1).flatten(1)))


@pytest.mark.thorough
@pytest.mark.parametrize(("batch", "dynamic"), [(1, None), (2, None), (2, ({0: "batch"},))])
def test_pytorchs_current_exporter(batch, dynamic):
    module, example = _Modern().eval(), torch.randn(batch, 3, 8, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (example,), "net.onnx", dynamo=True, dynamic_shapes=dynamic)
    assert {"Gather", "IsNaN", "Where"} <= {node.op_type for node in onnx.load("net.onnx").graph.node}
    model, session = zoo.import_model("net.onnx"), onnxruntime.InferenceSession("net.onnx")
    assert relative_error(model(example), session.run(None, {"x": example.numpy()})[0]) < 1e-5
    assert (
        relative_error(model(noise(model, 3)), module(torch.tensor(noise(model, 3))).detach().numpy()) < 1e-5
    )


@pytest.mark.parametrize("axes", [(2, 3), (1, 3)])
def test_a_net_that_fits_nchw_keeps_it_whatever_it_swaps(axes):
    symbol = mx.sym.FullyConnected(
        mx.sym.swapaxes(mx.sym.var("data"), *axes), num_hidden=2, no_bias=True, name="fc"
    )
    weight = np.arange(96, dtype="f4").reshape(2, 48)
    mx.model.save_checkpoint("net", 0, symbol, {"fc_weight": mx.nd.array(weight)}, {})
    model = zoo.import_model("net-0000.params", input_shape=(3, 4, 4))
    assert relative_error(model(noise(model)), noise(model).swapaxes(*axes).reshape(2, -1) @ weight.T) < 1e-6


def test_a_template_without_a_class_count_takes_it_from_the_weights_or_the_caller():
    text = INPUT % 1 + layer("fc", "InnerProduct", "data")
    assert len(zoo.import_model(*write(text), num_classes=5).classes) == 5
    assert len(zoo.import_model(*write(text, {"fc": [np.ones((3, 4)), np.ones(3)]})).classes) == 3


def test_a_class_token_that_was_repeated_for_a_fixed_batch():
    header = '<ir_version: 7, opset_import: ["": 13]> net (float[2,2,2] x) => (float[2,6] y)'
    body = "<float[2,1,2] token = {7,8,7,8}> { c = Concat<axis=1>(token, x) y = Flatten(c) }"
    onnx.save(parser.parse_model(f"{header} {body}"), "net.onnx")
    assert zoo.import_model("net.onnx")(X.repeat(3, axis=0)).tolist() == [[7, 8, 1, 2, 3, 4]] * 3
