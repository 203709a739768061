"""Flips, turns, blur, shapes that are not square, and the user's own function."""

import numpy as np
import pytest
from PIL import Image, ImageOps

import train
import zoo
from tests.support import class_folders, first, largest_difference, train_command
from zoo.data import Augment, Loader

STILL = {"random_crop": False, "mirror": False}


def changed(image, **changes):
    """200 draws of one grey image."""
    (batch,) = Loader((np.stack([image] * 200), [0] * 200), 200, augment=Augment(**STILL | changes))
    return batch.images[..., 0]


def test_flips_turns_and_blur_stay_within_their_ranges():
    spot = np.zeros((41, 41), np.uint8)
    spot[4:7, 19:22] = 255
    flipped = changed(spot, vertical_flip=True)
    assert {one.tobytes() for one in flipped} == {spot.tobytes(), spot[::-1].tobytes()}

    rows, columns = np.mgrid[-20:21, -20:21]
    angles = [
        np.degrees(np.arctan2((one * columns).sum(), -(one * rows).sum())) for one in changed(spot, rotate=30)
    ]
    assert -31 < min(angles) < -27
    assert 27 < max(angles) < 31

    peaks = changed(spot, blur=2).max(axis=(1, 2))
    assert 80 < np.count_nonzero(peaks == 255) < 150
    assert 60 < peaks.min() < 90


@pytest.mark.parametrize(("resize", "peer"), [("letterbox", ImageOps.pad), ("stretch", Image.Image.resize)])
@pytest.mark.parametrize("size", [(120, 40), (30, 90)])
def test_the_whole_image_is_fitted_as_pillow_does(resize, peer, size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))
    (batch,) = Loader(([image], [0]), shape=(3, 24, 48), preprocess=zoo.Preprocess(resize=resize))
    np.testing.assert_array_equal(batch.images[0], peer(image, (48, 24), Image.Resampling.BILINEAR))


def test_the_command_keeps_shape_and_letterbox_in_the_card():
    class_folders("set", a=6, b=6)
    settings = "data.size=[16,40] data.resize=letterbox data.vertical_flip=true data.rotate=180 data.blur=1"
    _, summary = train_command("data=folder", "data.root=set", "epochs=1", *settings.split())
    model = zoo.import_model("run")
    assert (model.input_shape, model.preprocess.resize) == ((3, 16, 40), "letterbox")
    assert summary["val_samples"] == 2


def test_a_random_crop_varies_around_its_aspect():
    ramps = np.dstack([*np.mgrid[:256, :256], np.zeros((256, 256))]).astype(np.uint8)
    augment = Augment(mirror=False, crop_aspect=4)
    (batch,) = Loader(([ramps] * 100, [0] * 100), 100, shape=(3, 32, 128), augment=augment)
    heights, widths, _ = np.ptp(batch.images, axis=(1, 2)).T
    assert 2.9 < (widths / heights).min() < 3.5 < 4.8 < (widths / heights).max() < 5.7


def speckle(image, generator):
    image[generator.random(image.shape) < 0.1] = 255
    return image


def test_a_run_with_an_own_function_resumes_exactly_and_only_with_it(digits, capsys):
    def fit(function, **settings):
        model = zoo.get_model("mlp", seed=0)
        train.fit(
            model, first(digits, 150), epochs=2, augment=Augment(**STILL, function=function), **settings
        )
        return model

    fit(speckle, run_dir="run", max_steps=2, workers=1)
    with pytest.raises(zoo.ZooError, match="function: was"):
        fit(lambda image, _: 255 - image, run_dir="run", resume=True)
    resumed = fit(lambda *both: speckle(*both), run_dir="run", resume=True, workers=2)
    assert largest_difference(fit(speckle), resumed) == 0 < largest_difference(fit(None), resumed)
    assert "two results" not in capsys.readouterr().out
    fit(lambda image, _: speckle(image, np.random.default_rng()))
    assert "two results for one image" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda *_: None, "not None"),
        (lambda image, _: image / 2, "not float64"),
        (lambda image: image, "TypeError"),
    ],
)
def test_a_wrong_function_is_explained(function, message):
    with pytest.raises(zoo.ZooError, match=message):
        changed(np.zeros((8, 8), np.uint8), function=function)
