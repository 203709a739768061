"""An import gives its source's probabilities, and finds its weights wherever a checkpoint has them."""

import argparse
import copy
import fractions
import logging

import numpy as np
import pytest
import torch
from torch import nn

import zoo
from tests.support import put

SHAPE = (3, 4, 4)
IMAGES = np.random.default_rng(0).integers(0, 256, (2, 4, 4, 3), np.uint8)


def net(seed=0, *ending):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3), *ending
    ).eval()


def probabilities(model):
    rows = model.predict(IMAGES, top_k=3)
    return np.array([[one.probability for one in sorted(row, key=lambda one: one.index)] for row in rows])


@pytest.mark.parametrize(
    ("ending", "task"),
    [(nn.Softmax(1), "classification"), (nn.LogSoftmax(-1), "classification"), (nn.Sigmoid(), "multi_label")],
)
def test_a_modules_own_softmax_or_sigmoid_gets_no_second_one(ending, task):
    module = net(0, ending)
    model = zoo.import_model(module, input_shape=SHAPE)
    expected = module(torch.from_numpy(model.preprocess.normalize(IMAGES))).detach().numpy()
    assert model.task == task
    assert probabilities(model) == pytest.approx(
        np.exp(expected) if expected.max() < 0 else expected, abs=1e-6
    )


@pytest.mark.parametrize(
    "ending", ['"Sigmoid" bottom: "fc"', '"SigmoidCrossEntropyLoss" bottom: "fc" bottom: "y"']
)
def test_a_caffe_net_that_ends_in_a_sigmoid_is_multi_label(ending):
    layers = [
        'name: "data" type: "Input" top: "data" top: "y" input_param { shape { dim: [1, 3, 4, 4] } }',
        'name: "fc" type: "InnerProduct" bottom: "data" top: "fc" inner_product_param { num_output: 3 }',
        f'name: "end" type: {ending} top: "end"',
    ]
    model = zoo.import_model(put("net.prototxt", "\n".join(f"layer {{ {one} }}" for one in layers).encode()))
    model.params["fc_weight"][:], model.params["fc_bias"][:] = 0, [3, 3, -3]
    assert model.task == "multi_label"
    assert probabilities(model)[0] == pytest.approx([0.953, 0.953, 0.047], abs=1e-3)


@pytest.mark.thorough
def test_a_multi_label_model_of_transformers_gives_its_pipelines_probabilities():
    transformers = pytest.importorskip("transformers")
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "num_labels": 3}
    config = transformers.ResNetConfig(problem_type="multi_label_classification", **sizes)
    module = transformers.ResNetForImageClassification(config).eval()
    module.classifier[1].weight.data[:], module.classifier[1].bias.data[:] = 0, torch.tensor([3, 3, -3])
    model = zoo.import_model(module, input_shape=(3, 16, 16))
    assert probabilities(model)[0] == pytest.approx([0.953, 0.953, 0.047], abs=1e-3)


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def swa(state):
    module = net()
    module.load_state_dict(state)
    return torch.optim.swa_utils.AveragedModel(module).state_dict()


# From the weights that must be taken, and others, to what is saved
CHECKPOINTS = {
    "Lightning": lambda right, other: {
        "state_dict": prefixed("model.", right) | {"loss.weight": torch.ones(3)}
    },
    "timm": lambda right, other: {
        "state_dict": other,
        "state_dict_ema": prefixed("module.", right),
        "args": argparse.Namespace(lr=0.1),
        "metric": np.float64(71.5),
    },
    "tutorial": lambda right, other: {"model_state_dict": right, "epoch": np.int64(3), "optimizer": {}},
    "net": lambda right, other: {"net": prefixed("module._orig_mod.", right), "acc": np.float32(0.9)},
    "SWA": lambda right, other: {"model": other, "swa_model": swa(right)},
    "two prefixes": lambda right, other: prefixed("model.", other) | prefixed("model_ema.", right),
}


@pytest.mark.parametrize("layout", CHECKPOINTS)
def test_a_checkpoint_is_matched_and_its_averaged_weights_are_preferred(layout, caplog):
    right = net(1).state_dict()
    torch.save(CHECKPOINTS[layout](copy.deepcopy(right), net(2).state_dict()), "model_best.pth.tar")
    with caplog.at_level(logging.INFO, "zoo"):
        model = zoo.import_model(
            net(), "model_best.pth.tar", input_shape=SHAPE, backbone_only=layout == "net"
        )
    assert all(np.array_equal(array, right[name]) for name, array in model.state_dict().items())
    assert "Taking the weights" in caplog.text


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (
            {"state_dict": {"encoder.weight": torch.ones(3)}},
            "has encoder.weight, and the module needs 0.weight",
        ),
        ({"0.weight": torch.ones(5, 3, 3, 3)}, "No layer in"),
        ({"share": fractions.Fraction(1, 2)}, "it holds a fractions.Fraction, which could run code"),
    ],
)
def test_loading_nothing_is_never_a_success(saved, message):
    torch.save(saved, "weights.pth")
    with pytest.raises(zoo.ZooError, match=message):
        zoo.import_model(net(), "weights.pth", input_shape=SHAPE, backbone_only=True)


def test_a_layer_is_asked_for_by_its_name():
    with pytest.raises(zoo.ZooError, match="has no layer -2"):
        zoo.get_model("mlp").features(np.zeros((28, 28), np.uint8), -2)
