"""The PyTorch engine's own kernels for the CPU, against PyTorch's."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import relative_error
from train.engines.torch import cpu_kernels
from zoo import mx
from zoo.formats.torch.module import Kernels, SymbolModule
from zoo.graph import Graph, array_shapes
from zoo.runtime.precisions import cpu_has_bfloat16


def results(symbol, shape, kernels, autocast=False):
    """Give the output and every gradient by name, and the names of PyTorch's steps."""
    generator = np.random.default_rng(0)
    shapes = array_shapes(symbol, shape)[0]
    module = SymbolModule(
        Graph(symbol, shape), {name: generator.normal(size=shapes[name]) for name in shapes}
    )
    module.use(kernels)
    x = torch.tensor(generator.standard_normal(shape, np.float32), requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        output = module(x)
    output.float().square().sum().backward()
    gradients = {name: weight.grad for name, weight in module.named_parameters()}
    return {"output": output.detach().float(), "input": x.grad, **gradients}, steps_before(output.grad_fn)


def steps_before(step):
    earlier = [steps_before(one) for one, _ in step.next_functions if one]
    return " ".join([step.name(), *earlier])


def assert_agrees(symbol, shape, precision, step, autocast=False, bound=1e-4):
    expected, usual_steps = results(symbol, shape, Kernels())
    found, steps = results(symbol, shape, cpu_kernels.cpu_kernels(precision), autocast)
    assert step in steps
    assert step not in usual_steps
    for name, value in expected.items():
        assert relative_error(found[name].numpy(), value.numpy()) < bound, name


def depthwise(channels, **window):
    return mx.sym.Convolution(mx.sym.var("data"), num_filter=channels, num_group=channels, **window)


@settings(max_examples=25)
@given(
    kernel=st.tuples(st.integers(1, 7), st.integers(4, 9)),
    pad=st.tuples(st.integers(0, 3), st.integers(0, 4)),
    stride=st.tuples(st.integers(1, 2), st.integers(1, 4)),
    channels=st.sampled_from([2, 16, 24]),
    no_bias=st.booleans(),
    count=st.integers(1, 3),
)
def test_depthwise_strips_give_the_same_gradients(channels, count, **window):
    assert_agrees(depthwise(channels, **window), (count, channels, 9, 12), "bfloat16", "WideDepthwise")


@pytest.mark.skipif(not cpu_has_bfloat16(), reason="needs a processor with bfloat16")
def test_depthwise_strips_run_under_autocast():
    symbol = depthwise(16, kernel=(5, 5), pad=(2, 2), stride=(2, 2))
    assert_agrees(symbol, (2, 16, 9, 12), "bfloat16", "WideDepthwise", autocast=True, bound=0.02)


@pytest.mark.parametrize("has_bias", [False, True])
def test_attention_by_products_is_the_same_as_the_fused_one(has_bias):
    x = mx.sym.var("data")
    scores = mx.sym.batch_dot(x * 0.3, x.sigmoid(), transpose_b=True)
    if has_bias:
        scores = mx.sym.broadcast_add(scores, mx.sym.BlockGrad(mx.sym.batch_dot(x, x, transpose_b=True)))
    assert_agrees(mx.sym.batch_dot(scores.softmax(axis=-1), x.tanh()), (2, 3, 5, 8), "bfloat16", "Softmax")


@pytest.mark.parametrize("channels", [3, 7, 8, 15, 16])
@pytest.mark.parametrize("stride", [(2, 2), (1, 3)])
def test_a_strided_pointwise_convolution_of_few_channels_gets_the_right_gradient(channels, stride):
    """Left to oneDNN, as in mini-Xception's first shortcut, it corrupts the heap."""
    shape = (8, channels, 60, 60)
    symbol = mx.sym.Convolution(mx.sym.var("data"), kernel=(1, 1), stride=stride, num_filter=16, no_bias=True)
    x = torch.tensor(np.random.default_rng(0).standard_normal(shape, np.float32))
    module = SymbolModule(Graph(symbol, shape), {symbol.list_arguments()[1]: np.ones((16, channels, 1, 1))})
    module(x.contiguous(memory_format=torch.channels_last)).square().sum().backward()
    pixels = x.numpy()[:, :, :: stride[0], :: stride[1]].astype(np.float64)
    expected = 2 * np.einsum("nhw,nchw->c", pixels.sum(axis=1), pixels)
    [weight] = module.parameters()
    assert relative_error(weight.grad.numpy()[:, :, 0, 0], np.tile(expected, (16, 1))) < 1e-4
