"""The trainer's step against finite differences, since some of MXNet's own gradients are wrong."""

from pathlib import Path

import numpy as np
import pytest

import train
import zoo
from tests.caffe_files import write
from tests.support import cross_entropy, noise
from tests.zoo.formats.test_import_caffe import net
from tests.zoo.formats.test_import_darknet import cfg


def assert_steps_along_the_gradient(model):
    images, labels = noise(model, 6), np.arange(6) % len(model.classes)
    start = {name: array.copy() for name, array in model.params.items()}
    train.fit(model, (images, labels), epochs=1, lr=1, weight_decay=0)
    steps = {name: start[name] - array for name, array in model.params.items()}
    assert all(step.any() for step in steps.values())
    for name, step in steps.items():
        size, losses = np.linalg.norm(step), []
        for distance in (2e-3, -2e-3):
            model.params = {**start, name: start[name] + distance * step / size}
            losses.append(cross_entropy(model(images), labels))
        assert (losses[0] - losses[1]) / 4e-3 == pytest.approx(size, rel=0.03, abs=1e-3), name


@pytest.mark.parametrize(
    "layer",
    [
        "PReLU",
        "PReLU prelu_param { channel_shared: true }",
        "ELU",
        "ReLU6 relu6_param { negative_slope: 0.1 }",
        "Swish",
        "BNLL",
        "AbsVal",
        "Softmax",
        "Power power_param { power: 2 }",
        "Scale scale_param { bias_term: true }",
        "LRN lrn_param { alpha: 1 }",
        "LRN lrn_param { alpha: 1 norm_region: WITHIN_CHANNEL }",
        "ShuffleChannel shuffle_channel_param { group: 2 }",
        "Pooling pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }",
        "Deconvolution convolution_param { num_output: 4 kernel_size: 4 stride: 2 pad: 1 group: 2 }",
        "Convolution convolution_param { num_output: 8 kernel_size: 3 dilation: 2 group: 8 }",
    ],
)
def test_caffe_layers(layer):
    convolution = "Convolution convolution_param { num_output: 8 kernel_size: 3 }"
    text = net(convolution, layer, "InnerProduct inner_product_param { num_output: 3 }", shape=(1, 3, 8, 8))
    assert_steps_along_the_gradient(zoo.import_model(*write(text), seed=0))


@pytest.mark.parametrize(
    "layers",
    [
        *(f"[activation] activation={name}" for name in ("mish", "hard_mish", "selu", "gelu", "plse")),
        "[maxpool] size=2 stride=1",
        "[local_avgpool] size=2 stride=1",
        "[local_avgpool] size=3 stride=2",
        "[normalization] alpha=0.1 kappa=9",
        "[conv] filters=9 size=3 stride=2 pad=1 [shortcut] from=0 alpha=2",
        "[conv] filters=4 size=3 stride=2 pad=1 [route] layers=0 [shortcut] from=1",
        "[avgpool] [conv] filters=8 [scale_channels] from=0 [route] layers=-1,0 groups=2",
    ],
)
def test_darknet_sections(layers):
    text = f"[conv] filters=8 size=3 pad=1 activation=linear {layers} [conn] output=3 activation=linear"
    Path("net.cfg").write_text(cfg(text, 6, 6))
    assert_steps_along_the_gradient(zoo.import_model("net.cfg", seed=0))


def test_convnet9_with_prelu():
    options = {"prelu": True, "batchnorm": False, "input_shape": (1, 8, 8), "seed": 0}
    model = zoo.get_model("convnet9", **options)
    model.params["fc_weight"] *= 10
    assert_steps_along_the_gradient(model)
