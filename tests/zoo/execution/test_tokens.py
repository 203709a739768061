"""Choosing tokens early, against the graph as it was written."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from tests.support import relative_error
from zoo import mx
from zoo.execution.tuning.tokens import with_tokens_chosen_early
from zoo.formats.torch.module import SymbolModule
from zoo.graph import Graph, array_shapes

# As many tokens as channels, so that taking one axis for the other still fits
SIDE = 5
SHAPE = (3, SIDE, SIDE)


def learned(name, *shape):
    return mx.sym.var(f"{name}_array", shape=shape)


LAYERS = {
    "dense": lambda x, name: mx.sym.FullyConnected(x, num_hidden=SIDE, flatten=False, name=name),
    "norm": lambda x, name: mx.sym.LayerNorm(x, name=name),
    "norm of tokens": lambda x, name: mx.sym.LayerNorm(x, axis=1, name=name),
    "gelu": lambda x, name: mx.sym.LeakyReLU(x, act_type="gelu", name=name),
    "prelu": lambda x, name: mx.sym.LeakyReLU(x, act_type="prelu", name=name),
    "erf": lambda x, name: mx.sym.erf(x * 0.5),
    "scale": lambda x, name: mx.sym.broadcast_mul(x, learned(name, SIDE)),
    "positions": lambda x, name: mx.sym.broadcast_add(learned(name, 1, SIDE, SIDE), x),
    "flat positions": lambda x, name: mx.sym.broadcast_add(x, learned(name, SIDE, SIDE)),
    "residual": lambda x, name: x + mx.sym.tanh(x),
    "pooled": lambda x, name: mx.sym.broadcast_add(x, mx.sym.mean(x, axis=1, keepdims=True)),
    "swap": lambda x, name: mx.sym.transpose(x, (0, 2, 1)),
}


def output_and_gradients(graph, values):
    module = SymbolModule(graph, values).double()
    x = torch.tensor(values["data"], requires_grad=True)
    output = module(x)
    output.sin().sum().backward()
    gradients = {name: weight.grad for name, weight in module.named_parameters()}
    return {"output": output.detach(), "data": x.grad, **gradients}


@settings(max_examples=80)
@given(
    kinds=st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=5),
    span=st.sampled_from([(0, 1), (1, 3), (-1, None)]),
    second=st.sampled_from([None, "another token", "all tokens"]),
)
def test_the_output_and_the_gradients_stay(kinds, span, second):
    x = mx.sym.var("data")
    for number, kind in enumerate(kinds):
        x = LAYERS[kind](x, f"layer{number}")
    symbol = mx.sym.slice_axis(x, 1, *span)
    if second:
        other = mx.sym.slice_axis(x, 1, 3, 4) if second == "another token" else x
        symbol = mx.sym.concat(symbol, other, dim=1)
    generator = np.random.default_rng(0)
    shapes = array_shapes(symbol, SHAPE)[0] | {"data": SHAPE}
    values = {name: generator.normal(size=shape) for name, shape in shapes.items()}
    graph = Graph(symbol, SHAPE)
    found = output_and_gradients(with_tokens_chosen_early(graph), values)
    for name, expected in output_and_gradients(graph, values).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-9, err_msg=name)


@pytest.mark.parametrize(("axes", "tokens"), [((1, 2), 1), ((), SIDE)])
def test_dropout_draws_what_it_drew(axes, tokens):
    dropped = mx.sym.Dropout(mx.sym.var("data"), axes=axes, name="dropped")
    graph = with_tokens_chosen_early(Graph(mx.sym.slice_axis(dropped, 1, 0, 1), SHAPE))
    assert graph.layer("dropped").shape[1] == tokens


def test_a_vits_last_block_works_on_the_class_token_alone():
    model = zoo.get_model("vit_tiny_patch16_224", input_shape=(3, 32, 32), drop_path_rate=0.1)
    graph = with_tokens_chosen_early(Graph(model.symbol, (1, 3, 32, 32)))
    tokens = [graph.layer(f"blocks.11.{name}").shape[1] for name in ("attn.qkv", "attn.proj", "mlp.fc2")]
    assert tokens == [5, 1, 1]
    images = np.random.default_rng(0).standard_normal((2, 3, 32, 32), np.float32)
    assert relative_error(model(images), model.to_torch()(torch.tensor(images)).detach().numpy()) < 1e-4
