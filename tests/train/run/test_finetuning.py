from pathlib import Path

import numpy as np
import pytest

import train
import zoo
from tests.support import class_folders, first, randomize, train_command, zoo_command
from train.command.models import build_model
from train.config import Config
from train.plan.classes import with_classes
from train.plan.job import ModelNeeds
from zoo import mx
from zoo.data import pack


@pytest.fixture
def net(register):
    @register(input_shape=(1, 28, 28), num_classes=10)
    def three(data, num_classes):
        for name in "abc":
            data = zoo.conv_act_layer(data, name, 4, stride=2, act_type="tanh")
        return mx.sym.FullyConnected(data, name="fc", num_hidden=num_classes)

    return lambda: randomize(zoo.get_model("three", seed=0))


def moves(model, data, **settings):
    before = {name: array.copy() for name, array in model.params.items()}
    train.fit(model, data, **{"epochs": 1, "batch_size": len(data[1]), "lr": 0.01, **settings})
    return {name: array - before[name] for name, array in model.params.items()}


@pytest.mark.parametrize(
    ("freeze", "still"),
    [("backbone", "abc"), (["a_*", "c_*"], "ac"), ("b_*", "b")],
)
@pytest.mark.parametrize("replicas", [1, 3])
def test_frozen_layers_keep_weights_and_statistics_to_the_bit(freeze, still, replicas, net, digits):
    moved = moves(net(), first(digits, 30), freeze=freeze, epochs=2, cpu_replicas=replicas, run_dir="run")
    assert {name for name, step in moved.items() if not step.any()} == {
        name for name in moved if name[0] in still
    }
    assert Path("run/checkpoints/last/model-symbol.json").read_text() == net().symbol.tojson()


def test_the_gradient_through_frozen_batchnorm_is_that_of_inference(net, digits):
    (images, labels), model = first(digits, 16), net()
    step = moves(net(), (images, labels), freeze="*_bn", weight_decay=0)["a_conv_weight"] / -0.01

    def loss(shift):
        model.params["a_conv_weight"] = net().params["a_conv_weight"] + shift * step / np.linalg.norm(step)
        logits = model(model.preprocess.normalize(images)).astype(np.float64)
        return np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(16), labels])

    assert (loss(0.01) - loss(-0.01)) / 0.02 == pytest.approx(np.linalg.norm(step), rel=0.01)


def test_the_head_has_its_own_rate(net, digits):
    plain, own = (moves(net(), first(digits, 16), head_lr=rate) for rate in (None, 0.05))
    for name, step in plain.items():
        assert own[name] == pytest.approx(step * (5 if name.startswith("fc") else 1), abs=1e-6)


@pytest.mark.parametrize(
    ("freeze", "message"), [("stem*", "matches no layer.*a_conv, a_bn"), ("*", "nothing to train")]
)
def test_patterns_that_freeze_nothing_or_everything_are_refused(freeze, message, net, digits):
    with pytest.raises(zoo.ZooError, match=message):
        train.fit(net(), digits, freeze=freeze)


def test_a_head_for_the_same_classes_in_another_order_is_rearranged():
    class_folders("images", a=1, b=1, c=1)
    pack("images", "set")
    model = zoo.get_model("mlp", num_classes=3)
    model.classes, model.params["fc_bias"][:] = ["c", "a", "b"], [3, 1, 2]
    train.fit(model, "set.rec", epochs=1, lr=0)
    assert (model.classes, model.params["fc_bias"].tolist()) == (["a", "b", "c"], [1, 2, 3])


@pytest.mark.parametrize(("names", "bias"), [("abz", [1, 2, 0]), ("bcz", [2, 3, 0]), ("cz", [3, 0])])
def test_an_imported_head_keeps_the_rows_of_the_classes_that_stay(names, bias):
    class_folders("images", **dict.fromkeys(names, 2))
    model = zoo.get_model("mlp", num_classes=3, input_shape=(3, 24, 32))
    model.classes = ["a", "b", "c"]
    model.load_state_dict(model.state_dict() | {"fc_bias": np.array([1, 2, 3], np.float32)})
    model.save("old")
    settings = ("epochs=1", "lr=0", "calibrate=false", "probe=false")
    train_command("model=import", "model.path=old", "data=folder", "data.root=images", *settings)
    train.fit(model, "images", epochs=1, lr=0)
    for result in (model, zoo.import_model("run")):
        assert (result.classes, result.params["fc_bias"].tolist()) == (list(names), bias)


def test_the_head_stays_only_for_its_own_classes(downloaded):
    downloaded("resnet18_v1b")
    own = zoo.get_model("resnet18_v1b", pretrained=True)
    for names, stays in ((None, True), (own.classes, True), ([f"x{n}" for n in range(1000)], False)):
        config = Config(model={"name": "resnet18_v1b"}, pretrained=True)
        built = build_model(config, ModelNeeds((3, 224, 224), True, 1000, names))
        model = with_classes(built, names and tuple(names), 1000, keeps_others=False, seed=0)
        assert np.array_equal(model.params["fc_weight"], own.params["fc_weight"]) == stays


@pytest.mark.thorough
def test_one_line_fine_tunes_and_its_checkpoint_predicts_by_name(downloaded, reference_data):
    downloaded("resnet18_v1b")
    paths = sorted((reference_data / "imagenet/images").iterdir())
    for name, group in (("dog", paths[31:54]), ("bird", paths[2:5] + paths[16:21] + paths[26:30])):
        Path("pets", name).mkdir(parents=True)
        for path in group:
            Path("pets", name, path.name).symlink_to(path)
    arguments = [
        "data=folder",
        "data.root=pets/",
        "data.size=128",
        "epochs=4",
        "batch_size=8",
        "freeze=backbone",
    ]
    output, _ = train_command("model=resnet18_v1b", "pretrained=true", *arguments)
    assert "lr 0.002, head at 0.002 (cosine)" in output
    model, start = zoo.import_model("run/checkpoints/last"), zoo.get_model("resnet18_v1b.a1_in1k")
    assert (model.preprocess.mean, model.classes) == (start.preprocess.mean, ["bird", "dog"])
    assert np.array_equal(model.params["stem_bn_moving_mean"], start.params["stem_bn_moving_mean"])
    found = zoo_command("predict", "run/checkpoints/last", "pets", "--json")
    assert np.mean([Path(one["path"]).parent.name == one["predictions"][0]["label"] for one in found]) > 0.85
