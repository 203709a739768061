"""``engine=auto`` on the CPU."""

import json
from pathlib import Path

import pytest

import train
import zoo
from tests.support import first, largest_difference
from zoo import mx
from zoo.system import extras


def prelu_net():
    return zoo.get_model("convnet9", prelu=True, filters=2, seed=0)


def engine_of(model, digits, run_dir="run", **settings):
    train.fit(model, first(digits, 32), run_dir=run_dir, **{"epochs": 1} | settings)
    return json.loads(Path(run_dir, "run.json").read_text())["engine"]


def test_it_takes_pytorch_for_slow_layers_and_says_so(digits):
    assert engine_of(prelu_net(), digits) == "torch"
    assert "takes PyTorch, since it trains PReLU faster" in Path("run/train.log").read_text()
    assert engine_of(zoo.get_model("convnet9", filters=2), digits, "plain") == "mxnet"


@pytest.mark.parametrize("settings", [{"hybridize": False}, {"cpu_replicas": 2}, {"freeze": "backbone"}])
def test_what_is_meant_for_mxnet_stays_there(digits, settings):
    assert engine_of(prelu_net(), digits, **settings) == "mxnet"


def test_it_stays_on_mxnet_without_pytorch(digits, monkeypatch):
    monkeypatch.setattr(extras, "is_installed", lambda extra: False)
    assert engine_of(prelu_net(), digits) == "mxnet"


def test_it_stays_on_mxnet_for_an_operator_that_pytorch_lacks(digits, register):
    def odd_net(data, classes):
        x = mx.sym.LayerNorm(mx.sym.FullyConnected(data, num_hidden=8))
        return mx.sym.FullyConnected(mx.sym.cbrt(x + 9), num_hidden=classes)

    register(odd_net, input_shape=(1, 28, 28), num_classes=10)
    assert engine_of(zoo.get_model("odd_net"), digits) == "mxnet"


@pytest.mark.parametrize("engine", ["mxnet", "torch"])
def test_a_resumed_run_keeps_its_engine(digits, engine):
    unbroken, resumed = prelu_net(), prelu_net()
    engine_of(unbroken, digits, "unbroken", engine=engine, epochs=2)
    engine_of(prelu_net(), digits, engine=engine, epochs=2, max_steps=1)
    assert engine_of(resumed, digits, epochs=2, resume=True) == engine
    assert largest_difference(unbroken, resumed) == 0


def test_a_run_that_names_no_engine_began_on_mxnet(digits):
    engine_of(prelu_net(), digits, engine="mxnet", epochs=2, max_steps=1)
    facts = json.loads(Path("run/run.json").read_text())
    del facts["engine"]
    Path("run/run.json").write_text(json.dumps(facts))
    assert engine_of(prelu_net(), digits, epochs=2, resume=True) == "mxnet"
