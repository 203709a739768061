"""Gives a model weights with which a wrong operator shows in its output."""

import numpy as np
import torch

import zoo
from zoo.graph import Graph


def responsive(model: zoo.Model, least_variance: float = 0.1) -> zoo.Model:
    """With fresh weights, the images fade in a deep net until any translation would pass.

    A lower ``least_variance`` makes each BatchNorm amplify more: the images, but also the rounding.
    """
    _draw_weights(model)
    _measure_statistics(model, least_variance)
    return model


def _draw_weights(model: zoo.Model) -> None:
    for_vectors, for_others = np.random.default_rng(0), np.random.default_rng(0)
    for name, array in model.params.items():
        if array.ndim > 1:
            array[:] = for_others.normal(0, np.sqrt(1.5 / array[0].size), array.shape)
        elif name not in ("data_bn_gamma", "data_bn_beta"):
            low, high = (0.5, 1.1) if name.endswith(("_gamma", "_var", ".weight")) else (-0.1, 0.1)
            array[:] = for_vectors.uniform(low, high, array.shape)


def _measure_statistics(model: zoo.Model, least_variance: float) -> None:
    """Give each BatchNorm the mean and the variance that it sees on noise."""
    torch.manual_seed(0)
    module = model.to_torch().train()
    for buffer in module.buffers():
        buffer.zero_()
    with torch.no_grad():
        module(torch.tensor(np.random.default_rng(1).standard_normal((4, *model.input_shape), np.float32)))
    for node in Graph(model.symbol).operators:
        if node.op == "BatchNorm":
            for slot, least in ((3, 0), (4, least_variance)):
                name = node.input(slot).name
                model.params[name] = module.get_buffer(name).numpy() / (1 - node["momentum"]) + least
