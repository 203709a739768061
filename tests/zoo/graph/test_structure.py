import numpy as np
import pytest
import timm
import torch

import zoo
from tests.support import sample

MODELS = ["resnet10t", "mobilenetv3_small_050", "convnext_atto", "resnetv2_18", "regnetx_002"]


@pytest.mark.parametrize("name", sample(MODELS, *MODELS[2:]))
def test_the_stages_are_timms_feature_maps(name):
    module = timm.create_model(name, num_classes=2).eval()
    model = zoo.import_model(module, input_shape=(3, 64, 64))
    batch = np.random.default_rng(0).standard_normal((1, 3, 64, 64), np.float32)
    with torch.no_grad():
        expected = module.forward_intermediates(torch.from_numpy(batch), intermediates_only=True)
    for stage, theirs in zip(model.stages, expected, strict=True):
        np.testing.assert_allclose(model.features(batch, stage), theirs.numpy(), rtol=1e-3, atol=1e-4)
