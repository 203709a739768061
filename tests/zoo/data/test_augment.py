import io
from random import Random

import numpy as np
import pytest
from PIL import Image, ImageEnhance

import zoo
from tests.support import noisy, write_with_mxnet
from zoo import mx
from zoo.data import Augment, Loader
from zoo.data.augment import effects, rand_augment
from zoo.data.loader import batcher

EFFECTS = {"pad": 3, "rand_augment": 2, "color_jitter": 0.4, "pca_noise": 0.1, "erase": 0.5}
AS_TIMM = {"rand_variant": "timm", "train_interpolation": "random", "erase_noise": "normal"}


def augmented(image, count, **fields):
    data = np.repeat(image[None], count, axis=0), np.zeros(count)
    return next(iter(Loader(data, count, augment=Augment(random_crop=False, mirror=False, **fields)))).images


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "fields", [EFFECTS, EFFECTS | AS_TIMM, {**EFFECTS, "random_crop": False}, {"mixup": 0.4, "cutmix": 1}]
)
def test_every_change_depends_only_on_seed_epoch_and_position(channels, fields, monkeypatch):
    path = write_with_mxnet("a.rec", [(n % 4, noisy(n)) for n in range(24)])

    def run(epoch, batch_size=6, skip=0, **options):
        options |= {"shape": (channels, 16, 20), "balanced": True, "augment": Augment(**fields)}
        batches = list(Loader(path, batch_size, **options).epoch(epoch, skip))
        return np.hstack(
            [np.concatenate(part).reshape(24 - 6 * skip, -1) for part in zip(*batches, strict=True)]
        )

    expected = run(1, workers=1)
    monkeypatch.setattr(batcher, "_BYTES_PER_TASK", 1)
    assert np.array_equal(run(1, 6 if "mixup" in fields else 5, workers=4), expected)
    assert np.array_equal(run(1, skip=3), expected[18:])
    assert not np.array_equal(run(0), expected)
    assert not np.array_equal(run(1, seed=1), expected)


def test_pad_and_crop_gives_every_window_of_the_padded_image():
    image = np.arange(1, 31, dtype=np.uint8).reshape(5, 6, 1)
    padded = np.pad(image, ((2, 2), (2, 2), (0, 0)))
    windows = {padded[top : top + 5, left : left + 6].tobytes() for top in range(5) for left in range(5)}
    assert {one.tobytes() for one in augmented(image, 300, pad=2)} == windows


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_colour_jitter_equals_pillows_three_enhancers(mode):
    pixels = np.random.default_rng(0).integers(90, 150, (20, 20, 3), np.uint8)
    theirs, random = Image.fromarray(pixels).convert(mode), Random(4)
    ours = effects._recoloured(theirs, Augment(color_jitter=0.4), Random(4))
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        theirs = enhancer(theirs).enhance(random.uniform(0.6, 1.4))
    assert np.abs(np.asarray(ours, float) - theirs).max() <= 3


def test_pca_noise_is_distributed_as_mxnets():
    ours = augmented(np.full((1, 2, 3), 128, np.uint8), 2000, pca_noise=0.5)[:, 0, 0] - 128.0
    lighting = mx.image.CreateAugmenter((3, 1, 1), pca_noise=0.5)[-1]
    theirs = lighting.eigvec @ np.diag((0.5 * lighting.eigval) ** 2) @ lighting.eigvec.T
    assert np.linalg.eigvalsh(np.cov(ours.T)) == pytest.approx(np.linalg.eigvalsh(theirs), rel=0.3)
    assert np.cov(ours.T) == pytest.approx(theirs, rel=0.1)


@pytest.mark.parametrize("name", sorted(set(rand_augment.OF_TORCHVISION) - {"identity"}))
def test_each_randaugment_operation_grows_with_the_magnitude(name):
    image = (
        Image.open(io.BytesIO(noisy(shape=(6, 6, 3))))
        .resize((64, 64), Image.BICUBIC)
        .point(lambda x: x * 0.8)
    )
    operation, warp = rand_augment.OF_TORCHVISION[name], rand_augment.Warp(Image.NEAREST, "gray")
    weak, strong = (np.abs(np.asarray(operation(image, x, warp), float) - image).mean() for x in (0.3, 1))
    assert strong > weak if name not in ("autocontrast", "equalize") else strong == weak > 0


def test_erasing_fills_one_box_in_the_given_share_of_images():
    changed = augmented(np.zeros((40, 40, 3), np.uint8), 600, erase=0.25).any(axis=3)
    boxes = changed.any(axis=1)[:, None] & changed.any(axis=2)[:, :, None]
    areas = changed.mean(axis=(1, 2))[changed.any(axis=(1, 2))]
    assert np.array_equal(changed, boxes)
    assert (len(areas) / 600, areas.min(), areas.max()) == pytest.approx((0.25, 0.02, 1 / 3), abs=0.04)


@pytest.mark.parametrize(
    "fields", [{"mixup": 0.8}, {"cutmix": 1}, {"mixup": 1, "cutmix": 1, "mix_probability": 0.5}]
)
def test_mixed_labels_are_the_shares_of_the_pixels(fields):
    labels = np.arange(400) % 3
    images = np.broadcast_to((255 * np.eye(3, dtype=np.uint8))[labels][:, None, None], (400, 12, 12, 3))
    augment = Augment(random_crop=False, **fields)
    mixed, shares = next(iter(Loader((images, labels), 400, augment=augment, num_classes=4)))
    assert shares.shape == (400, 4)
    assert np.abs(mixed.mean(axis=(1, 2)) / 255 - shares[:, :3]).max() < 0.003
    assert (shares.max(axis=1) < 1).mean() == pytest.approx(2 / 3 * augment.mix_probability, abs=0.08)


def test_balanced_sampling_evens_out_the_classes_and_spreads_over_their_images():
    labels = np.repeat([0, 2, 5], [230, 20, 5])
    loader = Loader((np.arange(255, dtype=np.uint8).reshape(-1, 1, 1), labels), 255, balanced=True)
    epochs = [next(iter(loader)) for _ in range(20)]
    images, drawn = epochs[0].images.ravel(), epochs[0].labels
    assert np.array_equal(labels[images], drawn)
    assert np.bincount(drawn).tolist() == [85, 0, 85, 0, 0, 85]
    assert [len(set(images[drawn == label])) for label in (0, 2, 5)] == [85, 20, 5]
    assert len(np.unique([epoch.images for epoch in epochs])) == 255


@pytest.mark.parametrize(
    "fields", [{"pad": 1.5}, {"erase": 2}, {"mixup": -1}, {"min_area": 0}, {"cutmix": "1"}]
)
def test_bad_values_are_named(fields):
    with pytest.raises(zoo.ZooError, match=f"{next(iter(fields))} must be"):
        Augment(**fields)
