from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import zoo
from tests.support import noise, noisy, put, python, randomize, relative_error, zoo_command
from zoo import mx
from zoo.formats.params import read_params, write_params
from zoo.system import atomic


@pytest.fixture(scope="module")
def model():
    model = randomize(zoo.get_model("shufflenet_v1", num_classes=3, input_shape=(3, 32, 32), seed=0))
    model.classes = ["猫", "sea lion", "=1+1"]
    return model


def test_a_saved_model_reloads_whole(model):
    model.save("é (1)")
    again = zoo.import_model("é (1)")
    assert again.card == model.card
    assert np.array_equal(again(noise(model)), model(noise(model)))


def test_plain_mxnet_loads_a_saved_model_at_any_batch_size(model):
    model.save("saved")
    batch = noise(model, 5)
    symbol, arguments, states = mx.model.load_checkpoint("saved/model", 0)
    module = mx.mod.Module(symbol, label_names=None)
    module.bind([("data", batch.shape)], for_training=False)
    module.set_params(arguments, states)
    block = mx.gluon.SymbolBlock.imports("saved/model-symbol.json", "data", "saved/model-0000.params")
    for run in (module.predict, block, model.to_gluon()):
        assert relative_error(run(mx.nd.array(batch)).asnumpy(), model(batch)) < 1e-5


def test_prepare_gives_the_module_what_the_model_sees(model):
    paths = [put(f"{seed}.jpg", noisy(seed, (40 + seed, 70, 3))) for seed in range(35)]
    batch = model.prepare(paths)
    assert (batch.shape, batch.dtype) == ((35, 3, 32, 32), np.float32)
    with torch.no_grad():
        assert relative_error(model.to_torch()(torch.from_numpy(batch)).numpy(), model(paths)) < 1e-5
    with pytest.raises(zoo.ZooError, match="got no images"):
        model.prepare([])
    with pytest.raises(zoo.ZooError, match=r"call model\.prepare"):
        model.preprocess.normalize(paths)


def test_edited_weights_take_effect():
    model = zoo.get_model("mlp", seed=0)
    before = model(noise(model))
    model.params["fc_bias"] += 1
    np.testing.assert_allclose(model(noise(model)), before + 1, atol=1e-5)


def test_a_batch_of_the_wrong_shape_is_explained():
    model = zoo.get_model("mlp")
    with pytest.raises(zoo.ZooError, match=r"\(N, 1, 28, 28\)"):
        model(np.zeros((2, 28, 28, 1)))
    with pytest.raises(zoo.ZooError, match=r"\(1, 28, 28\)"):
        model(np.zeros((2, 1, 30, 30)))
    assert model(noise(model)).shape == (2, 10)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model-0000.params", lambda content: content[:-100], "model-0000.params is not a whole"),
        ("model-0000.params", lambda content: content.replace(b"fc_bias", b"fc_bats"), "fc_bias is missing"),
        ("model-symbol.json", lambda content: content[:100], "not a valid symbol"),
        ("model.json", lambda content: b"", "model.json is damaged"),
        ("model.json", lambda content: content.replace(b'version": 4', b'version": 99'), "Upgrade"),
        ("model.json", lambda content: content.replace(b'"3",', b""), "names 9 classes"),
    ],
)
def test_a_damaged_folder_is_refused(file, damage, message):
    zoo.get_model("mlp").save("saved")
    path = Path("saved", file)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(zoo.ZooError, match=message):
        zoo.import_model("saved")


@given(
    st.dictionaries(st.text("abé:_", min_size=1), arrays(np.float32, array_shapes(max_dims=4)), min_size=1)
)
def test_params_files_round_trip_through_mxnet(named):
    with Path("ours.params").open("wb") as file:
        write_params(file, named)
    mx.nd.save("theirs.params", mx.nd.load("ours.params"))
    assert Path("ours.params").read_bytes() == Path("theirs.params").read_bytes()
    np.testing.assert_equal(read_params(Path("theirs.params")), named)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_is_replaced_whole_or_not_at_all(can_exchange, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda *_: False)

    def write(text, fail=False):
        with atomic.atomic_folder(Path("last"), own=("first", "second", "third")) as folder:
            (folder / text).touch()
            if fail:
                raise OSError

    write("first")
    write("second")
    with pytest.raises(OSError):  # noqa: PT011
        write("third", fail=True)
    assert sorted(map(str, Path().rglob("*"))) == ["last", "last/second"]


def test_a_replacement_killed_between_its_renames_is_undone():
    Path(".last.previous").mkdir()
    atomic.recover_folder(Path("last"), own=())
    assert Path("last").is_dir()


def test_the_zoo_command_lists_describes_and_refuses(model):
    table = zoo_command("list", "darknet_*").partition("\n\n")[0]
    assert [row.split()[0] for row in table.splitlines()] == ["model", "darknet_tiny", "darknet_ref"]
    model.save("saved")
    info = zoo_command("info", "saved", "--json")
    assert (info["classes"], info["parameters"]) == (model.classes, model.num_parameters)
    Path("mine.prototxt").write_text("edits")
    refused = python("-m", "zoo", "prototxt", "v1", "-o", "mine.prototxt")
    assert (refused.returncode, Path("mine.prototxt").read_text()) == (1, "edits")
    assert refused.stderr.startswith("Error: mine.prototxt exists")
