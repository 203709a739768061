"""The arrays alone, as .safetensors and .npz."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import zoo
from tests.support import noise, put, randomize, relative_error, sample, zoo_command

READERS = {"net.safetensors": safetensors.numpy.load_file, "net.npz": lambda path: dict(np.load(path))}
each_format = pytest.mark.parametrize("name", READERS)


def assert_same(again, model):
    assert (again.classes, again.preprocess, again.input_shape) == (
        model.classes,
        model.preprocess,
        model.input_shape,
    )
    np.testing.assert_array_equal(again(noise(model)), model(noise(model)))


@each_format
def test_they_import_beside_a_name_with_the_card(name):
    model = randomize(zoo.get_model("mlp", num_classes=3, input_shape=(1, 9, 8), widths=[7]))
    model.classes, model.preprocess = ["猫", "b", "c"], zoo.Preprocess(mean=(9,), std=(30,))
    model.export(name)
    np.testing.assert_equal(READERS[name](name), model.state_dict())
    assert_same(zoo.import_model("mlp", name), model)
    assert_same(zoo.import_model(name), model)
    assert len(zoo.import_model("mlp", name, num_classes=5).classes) == 5
    with pytest.raises(zoo.ZooError, match=name):
        zoo.import_model("lenet", name, input_shape=(1, 28, 28))


@each_format
def test_a_file_that_the_user_saved_imports_too(name):
    model = randomize(zoo.get_model("lenet"))
    if name.endswith("npz"):
        np.savez_compressed(name, **model.state_dict())
    else:
        safetensors.numpy.save_file(model.state_dict(), name)
    assert_same(zoo.import_model("lenet", name), model)


@each_format
def test_a_file_that_is_cut_short_is_named(name):
    zoo.get_model("mlp").export(name)
    put(name, Path(name).read_bytes()[:-500])
    with pytest.raises(zoo.ZooError, match=f"{name} is not a whole"):
        zoo.import_model("mlp", name)


def test_an_npz_is_never_unpickled():
    np.savez("net.npz", fc_weight=np.array([print], object))
    with pytest.raises(zoo.ZooError, match=r"net\.npz is not a whole .npz file.*allow_pickle"):
        zoo.import_model("mlp", "net.npz")


@pytest.mark.thorough
@each_format
def test_pretrained_arrays_go_back_into_timm_and_the_zoo(name, downloaded):
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    downloaded("resnet18_v1b.a1_in1k")
    model = zoo.get_model("resnet18_v1b", pretrained=True, num_classes=3, input_shape=(3, 64, 64))
    model.save("saved")
    assert zoo_command("convert", "saved", "-o", name, "--json")["relative_error"] == 0
    module = timm.create_model("resnet18", num_classes=3).eval()
    module.load_state_dict({key: torch.tensor(one) for key, one in READERS[name](name).items()})
    expected = model(noise(model))
    assert relative_error(module(torch.tensor(noise(model))).detach().numpy(), expected) < 1e-5
    assert_same(zoo.import_model("resnet18_v1b", name), model)
    through_timm = zoo.import_model("timm:resnet18", name)
    assert relative_error(through_timm(noise(model)), expected) < 1e-5
    through_timm.export(name)
    for again in (zoo.import_model(name), zoo.import_model("resnet18_v1b", name)):
        assert relative_error(again(noise(model)), expected) < 1e-5


@pytest.mark.parametrize(
    "name",
    sample(
        [
            "shufflenet_v1",
            "shufflenet_v2",
            "darknet_ref",
            "resnet18_v2",
            "convnext_atto",
            "mobilenetv3_small_050",
        ],
        "shufflenet_v1",
        "darknet_ref",
        "resnet18_v2",
        "convnext_atto",
        "mobilenetv3_small_050",
    ),
)
def test_each_family_takes_its_own_arrays_back(name):
    model = randomize(zoo.get_model(name, num_classes=3, input_shape=(3, 32, 32)))
    model.export("net.safetensors")
    assert_same(zoo.import_model(name, "net.safetensors"), model)


def test_a_network_that_computes_something_else_is_noticed(caplog):
    model = randomize(zoo.get_model("darknet_tiny", num_classes=3, input_shape=(3, 32, 32), act_type="tanh"))
    model.export("net.npz")
    assert_same(zoo.import_model("net.npz"), model)
    assert not caplog.records
    model.card = replace(model.card, origin={})
    model.export("net.npz")
    zoo.import_model("net.npz")
    assert "gives other outputs" in caplog.text


@pytest.mark.thorough
def test_a_librarys_options_come_back():
    pytest.importorskip("timm")
    model = zoo.get_model("timm:resnet10t", input_shape=(3, 32, 32), global_pool="max")
    model.export("net.safetensors")
    assert_same(zoo.import_model("net.safetensors"), model)


def test_a_model_card_that_an_npz_cannot_hold_is_refused():
    model = zoo.get_model("mlp", input_shape=(1, 200, 200))
    model.preprocess = zoo.Preprocess(mean=np.random.default_rng(0).uniform(2, 250, (1, 200, 200)))
    with pytest.raises(zoo.ZooError, match=r"do not fit an \.npz.*\.safetensors"):
        model.export("net.npz")
