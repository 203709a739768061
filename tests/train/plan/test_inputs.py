"""The plan fits the image size, the augmentation and the pixels' range to the model."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
import yaml

import train
import zoo
from tests.colours import QUICK, built, folder_of, images_of, residual
from tests.support import encoded, largest_difference, noisy, put, train_command, train_refusal, zoo_command

pytestmark = pytest.mark.usefixtures("register")
RGB = ["red", "green", "blue"]


def photographs():
    for number in range(8):
        put(f"photos/{'ab'[number % 2]}/{number}.jpg", noisy(number, (40 + number, 50, 3)))
    return "photos"


def test_fit_with_a_recipe_augments_a_folder_as_the_command_does():
    built(residual, "ab").save("start")
    models = {name: zoo.import_model("start") for name in ("recipe", "plain")}
    common = {"epochs": 2, "batch_size": 4, "threads": 1}
    train.fit(models["recipe"], photographs(), recipe="finetune", run_dir="script", **common)
    unchanged = zoo.data.Augment(random_crop=False, mirror=False)
    train.fit(models["plain"], "photos", recipe="finetune", augment=unchanged, **common)
    data = ["data=folder", "data.root=photos", "data.size=16", "data.val_fraction=0"]
    keys = [f"{key}={value}" for key, value in common.items()]
    train_command("model=import", "model.path=start", "recipe=finetune", *data, *keys)
    assert largest_difference(models["recipe"], zoo.import_model("run")) == 0
    assert largest_difference(models["recipe"], models["plain"]) > 1e-4
    assert yaml.safe_load(Path("script/config.yaml").read_text())["augment"]["mirror"]


def test_an_imported_run_keeps_its_image_size():
    data = ["data=folder", f"data.root={photographs()}", "epochs=1"]
    train_command("model=lenet", *data, "data.size=32", run_dir="first")
    train_command("model=import", "model.path=first", *data, run_dir="second")
    assert zoo.import_model("second").input_shape == (3, 32, 32)


class AveragesByDividing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = torch.nn.Conv2d(3, 4, 3), torch.nn.Linear(4, 3)

    def forward(self, images):
        x = self.conv(images)
        return self.fc(x.flatten(2).sum(-1) / (x.shape[2] * x.shape[3]))


MODULES = {
    "dividing": AveragesByDividing,
    "shufflenet": lambda: torchvision.models.ShuffleNetV2([2, 1, 1], [8, 8, 8, 8, 8], num_classes=3),
}


@pytest.mark.parametrize("name", MODULES)
def test_sizes_are_refused_before_training_where_the_graph_has_its_size_built_in(name, tmp_path):
    model = zoo.import_model(MODULES[name]().eval(), input_shape=(3, 32, 32))
    with pytest.raises(zoo.ZooError, match="cannot take 40 px"):
        train.fit(model, images_of(RGB), sizes=[40], run_dir="run")
    assert not list(tmp_path.iterdir())


def test_floats_that_are_raw_pixels_are_refused_with_the_remedy():
    images, labels = images_of(RGB)
    with pytest.raises(zoo.ZooError, match=r"run up to 239 like raw pixels\. Pass them as uint8"):
        train.fit(built(residual, RGB), (images.transpose(0, 3, 1, 2).astype(np.float32), labels))


def test_floats_from_0_to_1_give_a_model_that_is_right_on_image_files():
    model, (images, labels) = built(residual, RGB), images_of(RGB)
    train.fit(model, (images.transpose(0, 3, 1, 2) / np.float32(255), labels), **QUICK | {"epochs": 12})
    assert model.preprocess.normalize(images) == pytest.approx(images.transpose(0, 3, 1, 2) / 255)
    assert model.evaluate(folder_of("images", RGB, seed=1)).top1 == 1


def test_images_of_12_bits_get_their_window_unless_they_are_packed():
    generator = np.random.default_rng(0)
    for number in range(24):
        pixels = generator.integers(0, 2000, (16, 16), np.uint16) + 2000 * (number % 2)
        put(f"scans/{('dark', 'light')[number % 2]}/{number}.png", encoded(pixels))
    model = built(residual, ["dark", "light"])
    zoo_command("pack", "scans", "-o", "packed", "--original")
    assert "reach only 3,999" in train_refusal("model=lenet", "data=records", "data.train=packed.rec")
    train.fit(model, "scans", **QUICK | {"epochs": 12})
    assert model.preprocess.window == (0, 4095)
    assert model.evaluate("scans").top1 == 1


@pytest.mark.parametrize(("scale", "message"), [(1, "like raw pixels"), (255, "takes BGR")])
def test_unprocessed_floats_are_refused_for_a_caffe_models_preprocessing(scale, message):
    model, (images, labels) = built(residual, RGB), images_of(RGB)
    model.preprocess = zoo.Preprocess(mean=(104, 117, 123), std=(1,), channel_order="bgr")
    with pytest.raises(zoo.ZooError, match=message):
        train.fit(model, (images.transpose(0, 3, 1, 2) / np.float32(scale), labels))
