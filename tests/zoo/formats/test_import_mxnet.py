import json
import struct
from pathlib import Path

import numpy as np
import pytest

import zoo
from tests.support import but_the_slowest, gluoncv_zoo, noise, python, randomized, relative_error
from zoo import mx
from zoo.formats.params import read_params


def small_block():
    nn = mx.gluon.nn
    block = nn.HybridSequential()
    with block.name_scope():
        block.add(nn.Conv2D(4, 3), nn.BatchNorm(center=False), nn.PReLU(), nn.Flatten(), nn.Dense(3))
    return randomized(block, (1, 28, 28))


def save_checkpoint(symbol, prefix="net", **arrays):
    mx.model.save_checkpoint(prefix, 3, symbol, {name: mx.nd.array(one) for name, one in arrays.items()}, {})
    return f"{prefix}-symbol.json", f"{prefix}-0003.params"


@pytest.mark.parametrize(("output", "index"), [("prob1", 1), ("conv5_2", 0)])
def test_a_checkpoint_of_mxnet_0_8(output, index, reference_data):
    symbol, arguments, _ = mx.model.load_checkpoint(str(reference_data / "mxnet/det2"), 1)
    model = zoo.import_model(reference_data / "mxnet/det2-0001.params", output=output)
    batch = noise(model)
    expected = symbol.eval(data=mx.nd.array(batch), prob1_label=mx.nd.zeros(2), **arguments)[index].asnumpy()
    assert model.input_shape == (3, 24, 24)
    assert relative_error(model(batch), expected) < 1e-5


@pytest.mark.thorough
def test_export_save_parameters_a_checkpoint_and_the_block_give_equal_logits():
    block = randomized(mx.gluon.model_zoo.vision.resnet18_v2(classes=7), (3, 64, 64))
    batch = np.random.default_rng(0).standard_normal((2, 3, 64, 64), np.float32)
    block.hybridize()
    expected = block(mx.nd.array(batch)).asnumpy()
    block.export("export")
    block.save_parameters("paths.params")
    block.collect_params().save("prefixed.params")
    block.collect_params().save("stripped.params", strip_prefix=block.prefix)
    symbol, arguments, states = mx.model.load_checkpoint("export", 0)
    mx.model.save_checkpoint("module", 9, mx.sym.SoftmaxOutput(symbol, name="softmax"), arguments, states)
    sources = [
        (block,),
        ("export-symbol.json", "export-0000.params"),
        ("module-symbol.json", "module-0009.params"),
    ]
    sources += [("resnet18_v2", f"{name}.params") for name in ("paths", "prefixed", "stripped")]
    for source in [*sources, ("gluoncv:resnet18_v2", "paths.params")]:
        assert relative_error(zoo.import_model(*source)(batch), expected) < 1e-5, source


def test_a_block_keeps_what_is_frozen_and_an_uninitialised_one_starts_afresh():
    block = small_block()
    model = zoo.import_model(block)
    assert model.input_shape == (1, 28, 28)
    assert model.num_parameters == sum(
        one.data().size for one in block.collect_params().values() if one.grad_req != "null"
    )
    assert relative_error(model(noise(model)), block(mx.nd.array(noise(model))).asnumpy()) < 1e-5
    assert zoo.import_model(mx.gluon.nn.Dense(4), input_shape=(1, 2, 3)).num_parameters == 28
    with pytest.raises(zoo.ZooError, match="HybridBlock"):
        zoo.import_model(mx.gluon.nn.Sequential())


def test_a_block_with_a_new_head_never_loses_its_backbone():
    block = small_block()
    weight = block[0].weight.data().asnumpy()
    block.add(mx.gluon.nn.Dense(2, prefix="head_"))
    block[-1].initialize()
    with pytest.raises(zoo.ZooError, match="no values yet for head_weight"):
        zoo.import_model(block)
    assert np.array_equal(zoo.import_model(block, backbone_only=True).params[block[0].weight.name], weight)


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        (lambda x: mx.sym.flatten(mx.sym.softmax(x, axis=1)), lambda x: x),
        (lambda x: mx.sym.identity(mx.sym.softmax(x, axis=1, temperature=4)), lambda x: x / 4),
        (lambda x: mx.sym.UpSampling(x, scale=1, sample_type="nearest", num_filter=0), lambda x: x),
    ],
)
def test_a_final_softmax_is_found_behind_reshapes_and_keeps_its_temperature(head, expected):
    files = save_checkpoint(head(mx.sym.tanh(mx.sym.var("data"))))
    model = zoo.import_model(*files, input_shape=(5, 1, 1))
    assert relative_error(model(noise(model)), expected(np.tanh(noise(model)).reshape(2, 5))) < 1e-6


def test_the_old_batchnorm_operator():
    symbol = mx.sym.BatchNorm_v1(mx.sym.var("data"), name="b", fix_gamma=False)
    arguments, states = (
        {f"b_{part}": mx.nd.array([value]) for part, value in values.items()}
        for values in ({"gamma": 2, "beta": 1}, {"moving_mean": 3, "moving_var": 0.01})
    )
    mx.model.save_checkpoint("net", 0, symbol, arguments, states)
    model = zoo.import_model("net-0000.params", input_shape=(1, 2, 2))
    theirs = symbol.bind(
        mx.cpu(), {"data": mx.nd.array(noise(model)), **arguments}, aux_states=states
    ).forward()
    assert relative_error(model(noise(model)), theirs[0].asnumpy()) < 1e-5


@pytest.mark.parametrize("name", ["squeezenet1.1", "mobilenetv2_0.25"])
def test_gluons_own_models_by_name(name):
    block = randomized(mx.gluon.model_zoo.vision.get_model(name, classes=3), (3, 224, 224))
    block.save_parameters("net.params")
    model = zoo.import_model(name, "net.params")
    assert relative_error(model(noise(model)), block(mx.nd.array(noise(model))).asnumpy()) < 1e-5


def test_a_fixed_gamma_counts_as_one_and_other_input_names_and_float16_work():
    x = mx.sym.BatchNorm(mx.sym.cast(mx.sym.var("image"), "float16"), name="bn", eps=0.001)
    stored = {"bn_gamma": [0.3], "bn_beta": [1], "bn_moving_mean": [2], "bn_moving_var": [3.999]}
    model = zoo.import_model(*save_checkpoint(x, **stored), input_shape=(1, 2, 2))
    assert model.params["bn_gamma"] == [1]
    assert relative_error(model(noise(model)), (noise(model) - 2) / 2 + 1) < 1e-5


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"fc_weight": np.ones((3, 4))}, r"fc_bias should be \(3,\), but .* lacks it"),
        (
            {"fc_weight": np.ones((3, 5)), "fc_bias": np.ones(3)},
            r"fc_weight should be \(3, 4\), but is \(3, 5\)",
        ),
        ({"fc_weight": np.ones((3, 4)), "fc_bias": np.ones(3), "more": np.ones(2)}, r"has more of \(2,\)"),
    ],
)
def test_weights_that_do_not_fit_are_refused(arrays, message):
    files = save_checkpoint(mx.sym.FullyConnected(mx.sym.var("data"), name="fc", num_hidden=3), **arrays)
    with pytest.raises(zoo.ZooError, match=message):
        zoo.import_model(*files, input_shape=(1, 2, 2))


def test_unknown_operators_are_listed_together_by_line():
    content = json.loads(mx.sym.tanh(mx.sym.relu(mx.sym.var("data"), name="a"), name="b").tojson())
    content["nodes"][1]["op"], content["nodes"][2]["op"] = "Custom", "ChannelOperator"
    Path("net.json").write_text(json.dumps(content, indent=1))
    with pytest.raises(zoo.ZooError, match=r"(?s)line 9: layer 'a' \(Custom\).*line \d+: layer 'b'"):
        zoo.import_model("net.json")


@pytest.mark.parametrize("start", [struct.pack("<III", 2, 1, 2), struct.pack("<IIqq", 0xF993FAC8, 2, 1, 2)])
def test_older_array_layouts_read_as_in_mxnet(start):
    entry = start + struct.pack("<iiiff", 1, 0, 0, 1.5, 2.5)
    Path("a.params").write_bytes(struct.pack("<QQQ", 0x112, 0, 1) + entry + struct.pack("<QQ", 1, 1) + b"w")
    assert (
        read_params(Path("a.params"))["w"].tolist()
        == mx.nd.load("a.params")["w"].asnumpy().tolist()
        == [[1.5, 2.5]]
    )


# One of each of GluonCV's modules of classifiers, at a smaller input where the model allows.
FAMILIES = {
    **dict.fromkeys(
        ["se_resnet18_v1", "resnet18_v1b_0.89", "resnet50_v1d", "resnext50_32x4d", "darknet53"], 64
    ),
    **dict.fromkeys(
        ["mobilenetv2_0.25", "mobilenetv3_large", "resnest14", "senet_154", "hrnet_w18_small_v1_c"], 64
    ),
    **dict.fromkeys(["alexnet", "vgg11_bn", "resnet50_v1b_gn"], 64),
    **dict.fromkeys(
        ["densenet121", "squeezenet1.1", "googlenet", "shufflenet_v1", "shufflenet_v2", "dla34"], 224
    ),
    **dict.fromkeys(["nasnet_4_1056", "residualattentionnet56"], 224),
    **dict.fromkeys(["inceptionv3", "xception"], 299),
    **dict.fromkeys(["cifar_resnet20_v2", "cifar_wideresnet16_10", "cifar_resnext29_32x4d"], 32),
}


@pytest.mark.parametrize(
    ("name", "size"),
    but_the_slowest(
        FAMILIES.items(),
        *("senet_154", "vgg", "attention", "darknet53", "resnext", "xception", "wideresnet"),
        *("alexnet", "densenet", "nasnet", "inception"),
    ),
)
@pytest.mark.thorough
def test_each_gluoncv_family_matches_gluoncv(name, size):
    get_model = gluoncv_zoo().get_model

    block = randomized(get_model(name), (3, size, size))
    block.save_parameters("net.params")
    model = zoo.import_model(f"gluoncv:{name}", "net.params", input_shape=(3, size, size))
    Path("net.params").unlink()
    batch = noise(model)
    outputs = block(mx.nd.array(batch))  # NASNet also returns its auxiliary head's.
    error = relative_error(model(batch), (outputs[0] if isinstance(outputs, tuple) else outputs).asnumpy())
    print(f"error {error:.1e}")
    assert error < 1e-4


@pytest.mark.thorough
def test_gluoncv_by_name_beside_pytorch_2_and_without_its_side_effects():
    Path("fake/torch").mkdir(parents=True)
    Path("fake/torch/__init__.py").write_text("__version__ = '2.13.0'")
    script = """if True:
        import sys, torch, zoo
        from PIL import ImageFile
        model = zoo.get_model("gluoncv:cifar_resnet20_v1", num_classes=7)
        print(model.input_shape, len(model.classes), end=" ")
        print(sys.modules["torch"] is torch, ImageFile.LOAD_TRUNCATED_IMAGES)"""
    env = {"PYTHONPATH": str(Path("fake").resolve())}
    assert python("-c", "import zoo, gluoncv", env=env).returncode == 1
    assert python("-c", script, env=env).stdout.strip() == "(3, 32, 32) 7 True False"


def test_a_gluoncv_detector_is_refused():
    with pytest.raises(zoo.ZooError, match="no image classifier named 'yolo3_darknet53_voc'"):
        zoo.get_model("gluoncv:yolo3_darknet53_voc")
