import numpy as np
import onnxruntime
import pytest
import timm
import torch

import zoo
from tests import colours
from tests.support import but_the_slowest, noise, randomize, relative_error, sample, zoo_command

# Twelve families, and the size at which each runs
FAMILIES = [
    *("resnet10t", "mobilenetv3_small_050", "convnext_atto", "resnetv2_18", "regnetx_002", "mobilenetv2_035"),
    *(
        "efficientnet_b0",
        "densenet121",
        "darknet17",
        "ghostnet_050",
        "repvgg_a0",
        "swin_tiny_patch4_window7_224",
    ),
]
SAMPLE = but_the_slowest(FAMILIES, "densenet", "swin", "efficientnet", "repvgg")
SHAPE = (3, 64, 64)


def with_statistics(name, **options):
    torch.manual_seed(0)
    module = timm.create_model(name, **options).eval()
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.data.uniform_(0.5, 1.1)
            layer.bias.data.uniform_(-0.1, 0.1)
            layer.running_var.uniform_(0.5, 1.1)
    return module


@pytest.mark.parametrize("name", sample(SAMPLE, *SAMPLE[1:]))
def test_embeddings_and_stages_are_timms(name):
    options = {"img_size": 64} if name.startswith("swin") else {}
    module = with_statistics(name, num_classes=3, **options)
    model = zoo.import_model(module, input_shape=SHAPE)
    batch = noise(model)
    with torch.no_grad():
        headless = timm.create_model(name, num_classes=0, **options).eval()
        headless.load_state_dict(module.state_dict(), strict=False)
        assert relative_error(model.embed(batch), headless(torch.from_numpy(batch)).numpy()) < 1e-4
        backbone = timm.create_model(name, features_only=True, **options).eval()
        for ours, theirs in zip(module.state_dict().values(), backbone.state_dict().values(), strict=False):
            theirs.copy_(ours)  # It renames the layers, but keeps their order.
        expected = backbone(torch.from_numpy(batch))
    for ours, theirs in zip(model.features(batch, model.stages), expected, strict=True):
        assert relative_error(ours, theirs.numpy()) < 1e-4
    if name != "ghostnet_050":  # timm takes its stages from the start of each stride.
        stated = model.stages
        model.card.origin.pop("stages", None)  # As for a model from any other source
        assert model.stages == stated


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224"])
def test_a_transformers_embedding_is_timms_and_its_stage_leaves_as_a_feature_map(name):
    module = with_statistics(name, img_size=(32, 48), depth=2)
    model = zoo.import_model(module, input_shape=(3, 32, 48))
    batch = noise(model)
    with torch.no_grad():
        (last,) = module.forward_intermediates(torch.from_numpy(batch), 1, intermediates_only=True)
        module.reset_classifier(0)
        assert relative_error(model.embed(batch), module(torch.from_numpy(batch)).numpy()) < 1e-4
    model.export("net.onnx", stages=True)
    (exported,) = onnxruntime.InferenceSession("net.onnx").run(None, {"data": batch})
    assert relative_error(exported, last.numpy()) < 1e-4


@pytest.fixture
def model(register):
    return randomize(colours.built(colours.residual, ["red", "green", "blue"]))


def test_a_model_without_a_head_ends_in_the_embedding_from_every_door(model):
    images = colours.images_of(model.classes, 1)[0]
    embeddings = model.embed(images)
    np.testing.assert_allclose(
        embeddings @ model.params["fc_weight"].T + model.params["fc_bias"], model(images), atol=1e-5
    )
    model.save("saved")
    model.export("net.onnx")
    zoo_command("convert", "saved", "--num-classes", "0", "-o", "headless")
    for headless in (
        *(zoo.import_model(one, num_classes=0) for one in ("saved", "net.onnx")),
        zoo.import_model("headless"),
    ):
        assert (headless.task, headless.classes) == ("features", [])
        np.testing.assert_allclose(headless(images), embeddings, atol=1e-5)
        np.testing.assert_allclose(headless.embed(images), embeddings, atol=1e-5)
    assert zoo.get_model("residual", num_classes=0)(images).shape == (3, 8)


def test_a_head_that_is_a_convolution_gets_the_average_of_its_feature_map(register):
    def convolved(data, num_classes):
        scores = zoo.mx.sym.Convolution(
            zoo.conv_act_layer(data, "a", 5), kernel=(1, 1), num_filter=num_classes, name="fc"
        )
        return zoo.mx.sym.mean(scores, axis=(2, 3))

    model = colours.built(convolved, ["red", "green"])
    batch = noise(model)
    np.testing.assert_allclose(
        model.embed(batch) @ model.params["fc_weight"][..., 0, 0].T, model(batch), atol=1e-5
    )


@pytest.mark.parametrize("device", ["cpu", "onnxruntime"])
def test_several_layers_are_those_of_single_calls(model, device):
    batch, layers = noise(model), [row.name for row in model.summary().layers]
    chosen = [*np.random.default_rng(0).choice(layers, 6).tolist(), layers[-1], layers[-1]]
    for together, name in zip(model.to(device).features(batch, chosen), chosen, strict=True):
        np.testing.assert_allclose(together, model.to("cpu").features(batch, name), atol=1e-5)


def test_a_backbone_exports_its_stages(model):
    batch = noise(model, 3)
    expected = model.features(batch, model.stages)
    assert [one.shape[2] for one in expected] == [8, 4]
    model.save("saved")
    zoo_command("convert", "saved", "--stages", "-o", "net.onnx")
    session = onnxruntime.InferenceSession("net.onnx")
    assert [one.name for one in session.get_outputs()] == ["stage_1", "stage_2"]
    zoo.import_model("saved", num_classes=0).export("net.pt", stages=True)
    of_torch = [one.detach().numpy() for one in torch.jit.load("net.pt")(torch.from_numpy(batch))]
    for ours, *theirs in zip(expected, session.run(None, {"data": batch}), of_torch, strict=True):
        assert max(relative_error(ours, one) for one in theirs) < 1e-4
    with pytest.raises(zoo.ZooError, match="Only ONNX and PyTorch"):
        model.export("net.cfg", stages=True)
    with pytest.raises(zoo.ZooError, match="no feature maps"):
        zoo.get_model("mlp").export("mlp.onnx", stages=True)


@pytest.mark.parametrize("name", ["shufflenet_v2", "mobilenetv3_small_050"])
def test_the_stages_do_not_depend_on_the_head(name):
    models = [zoo.get_model(name, num_classes=count, input_shape=SHAPE) for count in (0, 3)]
    assert models[0].stages == models[1].stages
