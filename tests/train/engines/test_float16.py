"""Without a GPU: the graph's types, the scaler's logic, and training with float16 values between layers."""

from dataclasses import replace

import numpy as np
import pytest

import train
import zoo
from tests.support import first, largest_difference, metrics, sample
from train.engines.loss_scale import LossScale
from zoo.execution import precision
from zoo.execution.passes import Target, for_training
from zoo.graph import Graph
from zoo.graph.node import Node


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet18_v2", {}),
        ("shufflenet_v1", {}),
        ("shufflenet_v2", {}),
        ("darknet_tiny", {"act_type": "mish"}),
        ("convnet9", {"prelu": True}),
        ("lenet", {"spatial_transformer": True}),
        ("gluoncv:mobilenetv3_small", {}),
    ],
)
def test_the_arithmetic_is_float16_and_the_arrays_float32(name, options):
    model = zoo.get_model(name, **options)
    symbol = for_training(
        model.symbol, model.params, (1, *model.input_shape), Target(on_cpu=False, float16=True), None
    ).symbol
    assert set(symbol.list_inputs()) == {"data", *model.params}
    graph = Graph(symbol)
    firsts = zoo.mx.sym.Group([outputs[0] for outputs in graph.outputs().values()])
    stated = dict.fromkeys(symbol.list_inputs(), "float32")
    types = dict(zip(graph.nodes, firsts.infer_type(**stated)[1], strict=True))
    assert {types[node] for node in graph.nodes if node.op in ("Convolution", "FullyConnected")} == {
        np.float16
    }
    assert (
        {types[node] for node in graph.nodes if node.is_variable}
        == {types[graph.heads[0][0]]}
        == {np.float32}
    )
    for node in (node for node in graph.nodes if node.op == "BatchNorm"):
        assert all(source.is_variable for source, _ in node.inputs[1:])
        assert types[node] == (np.float32 if node.name == "data_bn" else np.float16)


def test_the_scale_halves_on_overflow_and_doubles_after_2000_clean_steps():
    scale, values = LossScale(), []
    for overflowed in [False] * 1999 + [True] + [False] * 30_000 + [True] * 30:
        scale.note(overflowed)
        values.append(scale.value)
    assert [values[index] for index in (1998, 1999, 3998, 3999)] == [65536, 32768, 32768, 65536]
    assert (max(values), min(values), scale.can_shrink, scale.skipped_steps) == (1 << 24, 1, False, 31)


@pytest.fixture
def fit(normed, digits, monkeypatch):
    """Lifts the refusal, and computes only the layers that the CPU lacks in float32."""

    def widened(_original, node):
        if node.op not in ("Convolution", "FullyConnected"):
            return node
        inputs = tuple(
            (Node(f"{one[0].name}_wide", "Cast", {"dtype": "float32"}, (one,)), 0) for one in node.inputs
        )
        return Node(f"{node.name}_narrow", "Cast", {"dtype": "float16"}, ((replace(node, inputs=inputs), 0),))

    monkeypatch.setattr(
        "zoo.execution.passes.in_float16", lambda graph: precision.in_float16(graph).rewritten(widened)
    )
    monkeypatch.setattr("train.api.setting_problems", lambda _: [])

    def run(model=None, **settings):
        model = model or normed()
        recipe = {"epochs": 3, "lr": 0.02, "precision": "float16", "log_interval": 1}
        return model, train.fit(model, digits, first(digits, 200), **recipe | settings)

    return run


@pytest.mark.parametrize("optimizer", sample(["sgd", "adam"], "adam"))
@pytest.mark.thorough
def test_it_learns_like_float32_and_resumes_exactly(optimizer, fit, monkeypatch):
    monkeypatch.setattr("train.engines.base.LossScale", lambda: LossScale(1 << 19))
    half, summary = fit(run_dir="whole", optimizer=optimizer, cpu_replicas=2)
    assert summary["val_top1"] > fit(precision="float32", optimizer=optimizer)[1]["val_top1"] - 0.04 > 0.8
    assert 1 < metrics("whole", "train")[-1]["loss_scale"] < 1 << 19
    for max_steps in (1, 20, None):
        resumed, _ = fit(run_dir="run", resume=True, max_steps=max_steps, optimizer=optimizer, cpu_replicas=2)
    assert largest_difference(half, resumed) == 0


def test_one_step_matches_float32(fit, normed, monkeypatch):
    monkeypatch.setattr("train.engines.base.LossScale", lambda: LossScale(1024))
    half, full = (fit(normed(dropout=0), precision=one, max_steps=1)[0] for one in ("float16", "float32"))
    for name, start in normed().params.items():
        assert np.linalg.norm(half.params[name] - full.params[name]) < 0.05 * np.linalg.norm(
            full.params[name] - start
        )


def test_an_overflow_leaves_no_trace_and_a_lasting_one_stops_the_run(fit, normed):
    def too_large():
        model = normed()
        model.params["a_conv_weight"] *= 5e4
        return model

    assert largest_difference(fit(too_large(), max_steps=3, ema_decay=0.9)[0], too_large()) == 0
    with pytest.raises(zoo.ZooError, match=r"at step 17.*diverged"):
        fit(too_large())
