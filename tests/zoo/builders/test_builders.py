import numpy as np
import pytest

import zoo
from tests.support import (
    builders,
    but_the_slowest,
    copy_into_gluon,
    gluoncv_zoo,
    noise,
    randomize,
    relative_error,
)
from zoo import mx

PUBLISHED_PARAMETERS = {
    "resnet18_v2": 11_687_848,
    "resnet50_v2": 25_549_480,
    "resnet18_v1b": 11_689_512,
    "resnet50_v1b": 25_557_032,
    "darknet_tiny": 1_042_104,
    "darknet_ref": 7_319_416,
    "darknet19": 20_842_376,
    "darknet53": 41_609_928,
    "shufflenet_v1": 1_814_734,
    "shufflenet_v2": 2_278_604,
}
# Published counts also include BatchNorm and activations, which adds up to 1 %.
PUBLISHED_MACS = {"resnet50_v2": 4.11e9, "darknet53": 7.13e9, "shufflenet_v2": 146e6}


@pytest.mark.parametrize(("name", "count"), PUBLISHED_PARAMETERS.items())
@pytest.mark.thorough
def test_size_is_the_published_one(name, count):
    model = zoo.get_model(name)
    summary = model.summary()
    assert model.num_parameters == summary.parameters == count
    if name in PUBLISHED_MACS:
        assert summary.macs == pytest.approx(PUBLISHED_MACS[name], rel=0.01)


@pytest.mark.parametrize(
    "name", but_the_slowest([*zoo.list_models("resnet*"), "darknet53"], "34", "101", "152")
)
@pytest.mark.thorough
def test_logits_match_gluoncv(name):
    get_model = gluoncv_zoo().get_model

    model, reference = randomize(zoo.get_model(name, input_shape=(3, 64, 64), seed=0)), get_model(name)
    copy_into_gluon(model, reference)
    batch = noise(model)
    assert relative_error(model(batch), reference(mx.nd.array(batch)).asnumpy()) < 1e-4


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "cfg"), [("darknet_tiny", "tiny"), ("darknet_ref", "darknet"), ("darknet19",) * 2]
)
def test_logits_match_darknets_own_cfg_in_opencv(name, cfg, reference_data, tmp_path):
    import cv2

    model = randomize(zoo.get_model(name, input_shape=(3, 200, 200), seed=0))  # Some maps are odd.
    layers = [one.name.removesuffix("_conv") for one in model.summary().layers if one.name.endswith("_conv")]
    parts = ("bn_beta", "bn_gamma", "bn_moving_mean", "bn_moving_var", "conv_weight")
    names = [*(f"{layer}_{part}" for layer in layers for part in parts), "fc_bias", "fc_weight"]
    # OpenCV's epsilon is 1e-6, where Darknet trains with 1e-5.
    weights = b"".join((model.params[n] + np.float32(9e-6 * n.endswith("_var"))).tobytes() for n in names)
    (tmp_path / "net.weights").write_bytes(np.array([0, 2, 0, 0, 0], "<i4").tobytes() + weights)
    text = (reference_data / f"darknet/{cfg}.cfg").read_text()
    (tmp_path / "net.cfg").write_text(text[: text.index("[softmax]")])
    reference = cv2.dnn.readNetFromDarknet("net.cfg", "net.weights")
    batch = noise(model)
    reference.setInput(batch)
    assert relative_error(model(batch), reference.forward().reshape(2, -1)) < 1e-4


@pytest.mark.parametrize("name", builders())
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 33, 50)])
@pytest.mark.thorough
def test_any_class_count_and_input_shape(name, shape):
    if name.startswith("convnext") or "patch32" in name:  # They do not pad, and have a stride of 32.
        shape = (shape[0], max(32, shape[1]), max(32, shape[2]))
    if name.startswith("dinov2"):  # It takes only whole patches.
        shape = (shape[0], shape[1] // 14 * 14, shape[2] // 14 * 14)
    model = zoo.get_model(name, num_classes=7, input_shape=shape)
    logits = model(noise(model, 3))
    assert logits.shape == (3, 7)
    assert np.isfinite(logits).all()


@pytest.mark.parametrize(
    ("act_type", "formula"),
    [
        ("relu", lambda x: np.maximum(x, 0)),
        ("leaky", lambda x: np.where(x > 0, x, 0.1 * x)),
        ("prelu", lambda x: np.where(x > 0, x, 0.25 * x)),
        ("mish", lambda x: x * np.tanh(np.logaddexp(0, x))),
        ("linear", lambda x: x),
    ],
)
def test_conv_act_layer_activations_and_their_gradients(act_type, formula):
    symbol = zoo.conv_act_layer(mx.sym.var("data"), "a", 1, (1, 1), (0, 0), (1, 1), act_type, False)
    x = np.array([-200, -30, -2, -0.5, 0.5, 2, 30, 200], np.float64).reshape(1, 1, 2, 4)
    executor = symbol.simple_bind(mx.cpu(), data=x.shape)
    for name, value in {"a_conv_weight": 1, "a_conv_bias": 0, "a_prelu_gamma": 0.25}.items():
        if name in executor.arg_dict:
            executor.arg_dict[name][:] = value
    output = executor.forward(is_train=True, data=x.astype(np.float32))[0].asnumpy()
    executor.backward(mx.nd.ones(x.shape))
    np.testing.assert_allclose(output, formula(x), atol=1e-5)
    slope = (formula(x + 1e-4) - formula(x - 1e-4)) / 2e-4
    np.testing.assert_allclose(executor.grad_dict["data"].asnumpy(), slope, atol=1e-4)


def test_small_models_follow_their_options():
    wide = zoo.get_model("mlp", widths=[800, 800], dropout=0.5, input_dropout=0.2)
    assert wide.num_parameters == 785 * 800 + 801 * 800 + 801 * 10
    assert [one.op for one in wide.summary().layers].count("Dropout") == 3

    layers = zoo.get_model("convnet9", batchnorm=False, prelu=True).summary().layers
    assert [one.shape[:2] for one in layers if one.op == "Convolution"] == [
        *[(64, 28), (64, 28), (64, 14), (128, 14), (128, 14), (128, 7), (256, 7), (256, 7), (256, 4)]
    ]
    assert {one.op for one in layers} == {"Convolution", "LeakyReLU", "Pooling", "FullyConnected"}
    assert [one.op for one in zoo.get_model("convnet9").summary().layers].count("BatchNorm") == 9


def test_spatial_transformer_starts_as_the_identity():
    model = zoo.get_model("lenet", spatial_transformer=True)
    batch = noise(model)
    np.testing.assert_allclose(model.features(batch, "warp"), batch, atol=1e-4)


def test_a_seed_decides_the_weights():
    one, same, other = (zoo.get_model("lenet", seed=seed).params["fc1_weight"] for seed in (1, 1, 2))
    assert np.array_equal(one, same)
    assert not np.array_equal(one, other)
    assert one.std() == pytest.approx(np.sqrt(2 / 800), rel=0.02)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet50v2", {}, "Did you mean resnet50_v2"),
        ("mlp", {"width": [3]}, "Did you mean widths"),
        ("mlp", {"widths": [0]}, "widths must be"),
        ("mlp", {"dropout": 1}, "dropout must be"),
        ("mlp", {"num_classes": -1}, "num_classes"),
        ("mlp", {"input_shape": (28, 28)}, "channels, height, width"),
        ("convnet9", {"prelu": "no"}, "true or false"),
        ("convnext_atto", {"drop_rate": "10%"}, "drop_rate is a number"),
        ("resnet18_v2", {"drop_path_rate": None}, "drop_path_rate is a number"),
        ("darknet19", {"act_type": "leaki"}, "Did you mean leaky"),
        ("lenet", {"input_shape": (1, 8, 8)}, "larger input"),
        ("shufflenet_v2", {"width": 3}, "widths 0.5, 1"),
    ],
)
def test_bad_requests_name_the_remedy(name, options, message):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.get_model(name, **options)


def _two_layers_of_one_name(data, classes):
    hidden = mx.sym.FullyConnected(data, name="fc", num_hidden=4)
    return mx.sym.FullyConnected(hidden, name="fc", num_hidden=classes)


@pytest.mark.parametrize(
    ("builder", "message"),
    [
        (lambda data, classes: None, "must return a symbol"),
        (lambda data, classes: mx.sym.FullyConnected(data, num_hidden=3), r"logits, \(2, 10\)"),
        (lambda data, classes: mx.sym.SoftmaxOutput(mx.sym.FullyConnected(data, num_hidden=10)), "logits"),
        (_two_layers_of_one_name, "several variables named fc_weight"),
    ],
)
def test_a_faulty_builder_is_explained(builder, message, register):
    register(builder, name="faulty", input_shape=(1, 4, 4), num_classes=10)
    with pytest.raises(zoo.ZooError, match=message):
        zoo.get_model("faulty")


def test_a_zoo_name_cannot_be_taken(register):
    with pytest.raises(zoo.ZooError, match="already registered"):
        register(lambda data, classes: data, name="mlp")
