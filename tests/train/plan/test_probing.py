"""``recipe=finetune``: what the probe chooses, how the head starts, and what follows from the set's size."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import train
import zoo
from tests.colours import QUICK, built, folder_of, images_of, moved, residual
from tests.support import (
    but_the_slowest,
    encoded,
    largest_difference,
    put,
    randomize,
    train_command,
    train_refusal,
)
from zoo import mx
from zoo.data import Augment
from zoo.data.datasets import open_dataset
from zoo.data.samples.turns import IMAGES_TO_TUNE, for_tuning_first
from zoo.graph.linear_head import LinearHead

COLOURS = ["blue", "green", "red"]


def as_trained(model):
    model.card = replace(model.card, trained=True)
    return model


def patches(data, num_classes):
    """Its features are the colours of 4 x 4 patches, so it sees where a thing is."""
    pooled = mx.sym.Pooling(data, name="pool", pool_type="avg", kernel=(4, 4), stride=(4, 4))
    return mx.sym.FullyConnected(mx.sym.flatten(pooled, name="flat"), name="fc", num_hidden=num_classes)


def painted(regions, each=12):
    """Write oblong noise, with one region of each class painted in one channel."""
    generator = np.random.default_rng(0)
    for name, (rows, columns, channel) in regions.items():
        for number in range(each):
            image = generator.integers(0, 100, (32, 96 + number % 2, 3), np.uint8)
            image[rows, columns, channel] = 250
            put(f"images/{name}/{number}.png", encoded(image))


ALL, TOP, BOTTOM, LEFT, RIGHT = slice(None), slice(16), slice(16, None), slice(48), slice(48, None)
BY_COLOUR = {"red": (ALL, ALL, 0), "green": (ALL, ALL, 1)}
BY_SIDE = {"left": (ALL, LEFT, 0), "right": (ALL, RIGHT, 0)}


def chosen(regions, *settings, run_dir="run"):
    painted(regions)
    as_trained(built(patches, ["a", "b"])).save(f"start_of_{run_dir}")
    model = ["model=import", f"model.path=start_of_{run_dir}"]
    data = ["data=folder", "data.root=images"]
    output, _ = train_command(*model, *data, "epochs=1", "threads=1", *settings, run_dir=run_dir)
    return yaml.safe_load(Path(run_dir, "config.yaml").read_text())["data"], output


@pytest.mark.parametrize(
    ("regions", "expected"),
    [
        (BY_COLOUR, {"mirror": True, "vertical_flip": True, "random_crop": True, "min_area": 0.4}),
        (BY_SIDE, {"mirror": False, "vertical_flip": False}),
        ({"up": (TOP, ALL, 0), "down": (BOTTOM, ALL, 0)}, {"mirror": True, "vertical_flip": False}),
        (
            {"marked": (ALL, slice(3), 0), "sound": (ALL, slice(0), 0)},
            {"resize": "stretch", "crop_fraction": 1, "random_crop": False},
        ),
    ],
    ids=["colours", "handedness", "upright", "edge marks"],
)
def test_the_augmentation_keeps_the_label(regions, expected, register):
    data, _ = chosen(regions)
    assert {key: data[key] for key in expected} == expected
    assert zoo.import_model("run").evaluate("images").top1 == 1


@pytest.mark.thorough
def test_one_pair_of_mirror_images_among_many_classes_rules_the_flip_out(register):
    bands = {f"{top}{one}": (slice(top, top + 8), ALL, one) for top in (0, 8, 16, 24) for one in (0, 1, 2)}
    data, output = chosen(BY_SIDE | bands)
    assert not data["mirror"]
    assert "confuse left, right" in output


@pytest.mark.thorough
def test_the_users_settings_win_and_the_run_repeats_from_its_config(register):
    given = {"mirror": True, "resize": "letterbox", "min_area": 0.9}
    data, output = chosen(BY_SIDE, *(f"data.{key}={value}" for key, value in given.items()))
    assert {key: data[key] for key in given} == given
    assert data["random_crop"]
    assert "mirror:" not in output

    chosen(BY_COLOUR, run_dir="free")
    output, _ = train_command("--config-dir", "free", run_dir="again")
    assert "mirror:" not in output
    first, second = zoo.import_model("free"), zoo.import_model("again")
    assert (first.preprocess, largest_difference(first, second)) == (second.preprocess, 0)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "settings",
    but_the_slowest(
        [
            {},
            {"freeze": "backbone", "multi_label": True, "epochs": 3},
            {"engine": "torch", "ema_decay": 0.9, "sizes": [12, 16]},
            {"engine": "torch", "cpu_replicas": 2, "drop_path": 0.2},
        ],
        "cpu_replicas",
    ),
    ids=str,
)
def test_a_probed_run_resumes_without_probing_again(settings, register, capsys):
    folder_of("images", COLOURS)

    def fitted(**further):
        model = as_trained(randomize(built(residual, ["a", "b"])))
        options = {"recipe": "finetune", "epochs": 2, "batch_size": 8, "threads": 1} | settings | further
        train.fit(model, "images", val_fraction=0.25, **options)
        return model

    whole = fitted(run_dir="whole")
    fitted(run_dir="stopped", max_steps=2)
    assert "probe   mirror" in capsys.readouterr().out
    resumed = fitted(run_dir="stopped", resume=True)
    assert "probe  " not in capsys.readouterr().out
    assert (resumed.card, largest_difference(whole, resumed)) == (whole.card, 0)
    assert not any("moving" in name for name in moved(randomize(built(residual, ["a", "b"])), whole))


def test_the_head_knows_the_classes_before_the_first_step(register):
    data = images_of(COLOURS)
    accuracies = {}
    for probe in (False, True):
        model = as_trained(randomize(built(residual, COLOURS)))
        train.fit(model, data, recipe="finetune", probe=probe, lr=0, epochs=1, augment=Augment())
        accuracies[probe] = model.evaluate(images_of(COLOURS, seed=1)).top1
    assert accuracies[False] < 0.7
    assert accuracies[True] == 1


def test_an_untrained_model_is_not_probed_and_its_batch_norm_learns(register):
    model = built(residual, COLOURS)
    train.fit(model, images_of(COLOURS), recipe="finetune", epochs=2, run_dir="run", max_steps=1)
    train.fit(model, images_of(COLOURS), recipe="finetune", epochs=2, run_dir="run", resume=True)
    assert "probe" not in Path("run/train.log").read_text()
    assert any("moving" in name for name in moved(built(residual, COLOURS), model))


def by_convolution(x, classes):
    scores = mx.sym.Convolution(x, name="last", kernel=(1, 1), num_filter=classes)
    return mx.sym.flatten(mx.sym.Pooling(scores, pool_type="avg", global_pool=True, kernel=(1, 1)))


def convolutional(data, num_classes):
    return by_convolution(zoo.conv_act_layer(data, "stem", 8), num_classes)


def rectified(data, num_classes):
    return mx.sym.relu(convolutional(data, num_classes))


def test_a_convolution_is_a_linear_head_unless_an_activation_follows(register):
    model = as_trained(randomize(built(convolutional, COLOURS)))
    train.fit(model, images_of(COLOURS), recipe="finetune", lr=0, epochs=1)
    assert model.evaluate(images_of(COLOURS, seed=1)).top1 == 1
    model = built(rectified, COLOURS)
    assert LinearHead.of(model.symbol, model.card) is None


@pytest.mark.parametrize(("sizes", "epochs", "balanced"), [((8, 8), 30, False), ((400, 20), 10, True)])
def test_the_length_and_the_balance_follow_the_set(sizes, epochs, balanced, register):
    labels = np.repeat([0, 1], sizes)
    data = np.zeros((len(labels), 16, 16, 3), np.uint8), labels
    train.fit(built(patches, ["a", "b"]), data, recipe="finetune", max_steps=1, run_dir="run")
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (config["epochs"], config["balanced"]) == (epochs, balanced)


@pytest.mark.parametrize("setting", ["epochs=many", "epochs=0", "epochs=1.5", "balanced=maybe"])
def test_other_words_than_auto_are_refused(setting):
    assert "or auto" in train_refusal(setting)


@given(sizes=st.lists(st.integers(1, 300), min_size=2, max_size=80), seed=st.integers(0, 9))
def test_the_probes_sample_has_the_rare_classes_and_no_image_twice(sizes, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    images = for_tuning_first(open_dataset((np.zeros((len(labels), 1, 1, 1), np.uint8), labels)), seed)
    assert len(set(images)) == len(images)
    assert set(labels[images]) == set(labels)
    if len(sizes) <= 60:
        taken = np.bincount(labels[images[:IMAGES_TO_TUNE]])
        assert (taken >= np.minimum(sizes, taken.max() - 1)).all()


@pytest.mark.thorough
def test_a_pretrained_model_gets_small_images_enlarged(downloaded):
    downloaded("mobilenetv3_small_100")
    folder_of("images", COLOURS, each=5)
    model = ["model=mobilenetv3_small_100", "pretrained=true", "freeze=backbone"]
    train_command(*model, "data=folder", "data.root=images")
    trained = zoo.import_model("run")
    assert trained.input_shape == (3, 112, 112)
    assert trained.evaluate(folder_of("test", COLOURS, seed=1)).top1 == 1
    assert json.loads(Path("run/run.json").read_text())["epochs"] == 30


def test_a_few_more_images_leave_a_trained_head_its_confidence(register):
    model = built(residual, COLOURS)
    train.fit(model, images_of(COLOURS), **QUICK | {"epochs": 12})
    train.fit(model, images_of(COLOURS, each=1, seed=3), recipe="finetune", epochs=1)
    images, labels = images_of(COLOURS, seed=1)
    best = [predictions[0] for predictions in model.predict(images)]
    assert [one.index for one in best] == labels.tolist()
    assert np.mean([one.probability for one in best]) > 0.9


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_probe_learns_nothing_from_recognising_a_patient(is_packed, register):
    generator = np.random.default_rng(0)
    patients = np.repeat(np.arange(40), 3)
    looks = generator.integers(60, 190, (40, 4, 4, 3)).repeat(4, axis=1).repeat(4, axis=2)
    images = (looks[patients] + generator.integers(-60, 60, (120, 16, 16, 3))).astype(np.uint8)
    data, split = (images, patients % 2), {"group": patients, "val_fraction": 0.1}
    if is_packed:
        for number, (image, patient) in enumerate(zip(images, patients, strict=True)):
            put(f"images/{patient % 2}/patient{patient}_{number}.png", encoded(image))
        zoo.data.pack("images", "set", group=r"patient\d+", val_fraction=0.1, shards=2)
        data, split = "set_train", {}
    train.fit(
        as_trained(built(patches, ["0", "1"])), data, recipe="finetune", epochs=1, run_dir="run", **split
    )
    accuracy = re.search(r"accuracy ([\d.]+)% in cross-validation", Path("run/train.log").read_text())
    assert float(accuracy[1]) < 70


def learning_rates(*arguments, run_dir):
    train_command(*arguments, run_dir=run_dir)
    config = yaml.safe_load(Path(run_dir, "config.yaml").read_text())
    return config["lr"], config["head_lr"]


@pytest.mark.thorough
def test_teachable_machines_network_gets_a_lower_learning_rate_once(reference_data):
    folder_of("images", COLOURS, each=4)
    model = ["model=import", f"model.path={reference_data / 'keras/teachable_waste.h5'}"]
    common = [*model, "data=folder", "data.root=images", "data.size=64", "max_steps=1", "novelty=false"]
    assert learning_rates(*common, run_dir="run") == (0.0005, 0.0025)
    assert learning_rates(*common, "max_steps=2", "resume=true", run_dir="run") == (0.0005, 0.0025)
    assert learning_rates("--config-dir", "run", run_dir="again") == (0.0005, 0.0025)
    assert learning_rates(*common, "lr=0.002", run_dir="own") == (0.002, 0.01)


@pytest.mark.thorough
def test_labels_that_the_probe_cannot_learn_halve_the_recipes_learning_rate_once(register):
    as_trained(randomize(built(residual, ["a", "b"]))).save("start")
    folder_of("colours", COLOURS)
    for number, image in enumerate(images_of(["red"], 40)[0]):
        put(f"noise/{'ab'[number % 2]}/{number}.png", encoded(image))
    common = ["model=import", "model.path=start", "data=folder", "epochs=2", "threads=1", "novelty=false"]
    noisy = [*common, "data.root=noise"]
    assert learning_rates(*common, "data.root=colours", run_dir="clear") == (0.002, 0.01)
    assert learning_rates(*noisy, "lr=0.002", run_dir="own") == (0.002, 0.01)
    assert learning_rates(*noisy, run_dir="whole") == (0.001, 0.005)
    learning_rates(*noisy, "max_steps=2", run_dir="broken")
    assert learning_rates(*noisy, "resume=true", run_dir="broken") == (0.001, 0.005)
    learning_rates("--config-dir", "whole", run_dir="again")
    learning_rates(*noisy, "lr=0.001", run_dir="stated")
    for run in ("broken", "again", "stated"):
        last = (zoo.import_model(f"{one}/checkpoints/last") for one in ("whole", run))
        assert largest_difference(*last) == 0
    assert learning_rates(*noisy, "dist=local", run_dir="two") == (0.001, 0.005)
