"""The augmentation and the sampler of the recipes a1, a3 and deit, against timm's own code."""

import io
from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from PIL import Image
from timm.data import auto_augment

import zoo
from benchmarks.recipes import AUTHORS, TOLERANCE, augmentation_of, changes
from tests.support import noisy
from zoo.data import Augment, Loader
from zoo.data.augment import rand_augment, transforms
from zoo.data.decode.pictures import open_picture

FILL = 124, 116, 104


def our_name(operation):
    """Turn a name such as TranslateXRel into translate_x."""
    name = operation.name.removesuffix("Increasing").removesuffix("Rel").lower()
    return next(one for one in rand_augment.OF_TIMM if one.replace("_", "") == name)


def picture(size=(40, 28)):
    return Image.open(io.BytesIO(noisy(shape=(6, 6, 3)))).resize(size, Image.BICUBIC).point(lambda x: x * 0.9)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("magnitude", [0, 2.6, 7, 9.3, 10])
def test_each_operation_gives_timms_pixels(magnitude, sign, mode, monkeypatch):
    monkeypatch.setattr(auto_augment, "_randomly_negate", lambda value: sign * value)
    image, warp = picture().convert(mode), rand_augment.Warp(Image.BICUBIC, FILL[: len(mode)])
    options = {"img_mean": warp.fill, "interpolation": warp.resample}
    operations = auto_augment.rand_augment_transform("rand-p1-inc1", options).ops
    assert sorted(map(our_name, operations)) == sorted(rand_augment.OF_TIMM)
    for theirs in operations:
        theirs.magnitude = magnitude
        ours = rand_augment.OF_TIMM[our_name(theirs)](image, sign * magnitude / 10, warp)
        assert np.abs(np.asarray(ours, int) - theirs(image)).max() <= 1, theirs.name


@pytest.mark.parametrize("recipe", AUTHORS)
def test_the_operations_are_drawn_as_timms_are(recipe, monkeypatch):
    from timm.data import create_transform

    ours, theirs, draws = [], [], 6000
    for name in rand_augment.OF_TIMM:
        monkeypatch.setitem(
            rand_augment.OF_TIMM, name, lambda _, x, warp, name=name: ours.append((name, abs(x), *warp))
        )
    augment, random = augmentation_of(recipe), Random(0)
    transform = create_transform(**AUTHORS[recipe], is_training=True, separate=True)[1].transforms[0]
    for operation in transform.ops:
        operation.level_fn = lambda magnitude, _: (magnitude / 10,)
        operation.aug_fn = lambda _, x, name=our_name(operation), **options: theirs.append(  # noqa: B008
            (name, x, auto_augment._interpolation(options), options["fillcolor"])
        )
    monkeypatch.setattr(auto_augment, "random", Random(0))
    monkeypatch.setattr(np.random, "choice", np.random.RandomState(0).choice)
    for _ in range(draws):
        rand_augment.rand_augmented(None, augment, FILL, random)
        transform(None)

    assert len(ours) == pytest.approx(len(theirs), rel=0.03)
    for column in (0, 2, 3):
        counts = [Counter(call[column] for call in calls) for calls in (ours, theirs)]
        assert counts[0] == pytest.approx(counts[1], abs=0.02 * draws, rel=0.05)
    strengths = [np.percentile([call[1] for call in calls], [5, 50, 95, 99]) for calls in (ours, theirs)]
    assert strengths[0] == pytest.approx(strengths[1], abs=0.01)


@pytest.mark.parametrize("order", ["rgb", "bgr"])
def test_uncovered_and_erased_pixels_are_normal_for_the_model(order):
    preprocess = zoo.Preprocess(mean=(60, 120, 180), std=(10, 20, 30), channel_order=order)
    data = np.zeros((60, 24, 24, 3), np.uint8), np.zeros(60)

    def inputs(**fields):
        augment = Augment(random_crop=False, **fields)
        (batch,) = Loader(data, 60, augment=augment, preprocess=preprocess, workers=1)
        in_colour = batch.images.std(axis=3) > 0
        return preprocess.normalize(batch.images).transpose(0, 2, 3, 1)[in_colour]

    assert (
        np.median(inputs(rand_augment=1, rand_magnitude=30, rand_variant="timm"), axis=0).tolist() == [0] * 3
    )
    erased = inputs(erase=1, erase_noise="normal")
    assert [*erased.mean(axis=0), *erased.std(axis=0)] == pytest.approx([0, 0, 0, 1, 1, 1], abs=0.05)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("side", [32, 100, 300])
def test_a_bicubic_crop_is_pillows_and_needs_only_the_rows_that_it_asks_for(side, channels):
    picture((256, 256)).convert("L" if channels == 1 else "RGB").save(
        file := io.BytesIO(), "JPEG", quality=95
    )
    box, shape = (10, 20, 130, 150), (channels, side, side)
    whole = transforms.resized_crop(open_picture(file.getvalue()), box, shape, interpolation="bicubic")
    top = open_picture(file.getvalue()).top(transforms.rows_needed(box, shape, "bicubic"))
    assert np.array_equal(transforms.resized_crop(top, box, shape, interpolation="bicubic"), whole)
    bicubic, bilinear = (
        np.abs(whole.squeeze() - np.asarray(Image.open(file).resize((side, side), method, box), int)).mean()
        for method in (Image.BICUBIC, Image.BILINEAR)
    )
    assert bicubic < min(1, bilinear)


def test_random_interpolation_takes_either_filter_for_half_of_the_crops():
    data = np.random.default_rng(0).integers(0, 256, (200, 8, 8, 3), np.uint8), np.zeros(200)
    random, bilinear, bicubic = (
        next(iter(Loader(data, 200, shape=(3, 12, 12), augment=Augment(train_interpolation=name)))).images
        for name in ("random", "bilinear", "bicubic")
    )
    is_bilinear, is_bicubic = ((random == one).all(axis=(1, 2, 3)) for one in (bilinear, bicubic))
    assert (is_bilinear ^ is_bicubic).all()
    assert is_bicubic.mean() == pytest.approx(0.5, abs=0.1)


def test_the_crops_are_distributed_as_timms(monkeypatch):
    from timm.data import transforms as timms

    monkeypatch.setattr(timms, "random", Random(0))
    crop, image = timms.RandomResizedCropAndInterpolation(224), Image.new("L", (500, 333))
    theirs = [crop.get_params(image, crop.scale, crop.ratio) for _ in range(5000)]
    draws = np.random.default_rng(0).random((5000, transforms.DRAWS)).tolist()
    boxes = [transforms.random_box(image.size, Augment.min_area, one) for one in draws]
    ours = [(top, left, bottom - top, right - left) for left, top, right, bottom in boxes]
    assert np.percentile(ours, [10, 50, 90], axis=0) == pytest.approx(
        np.percentile(theirs, [10, 50, 90], axis=0), abs=10
    )


@pytest.mark.parametrize("recipe", AUTHORS)
def test_the_mixed_labels_are_distributed_as_timms(recipe, monkeypatch):
    import torch
    from timm.data import mixup

    monkeypatch.setattr(np, "random", np.random.RandomState(0))
    alpha, labels = {"a1": 0.2, "a3": 0.1, "deit": 0.8}[recipe], np.arange(4000) // 2000
    mix = mixup.Mixup(alpha, cutmix_alpha=1, mode="elem", label_smoothing=0, num_classes=2)
    theirs = mix(torch.zeros(4000, 1, 32, 32), torch.tensor(labels))[1].numpy()
    monkeypatch.undo()
    augment = replace(augmentation_of(recipe), random_crop=False, mirror=False, rand_augment=0, erase=0)
    ((_, ours),) = Loader((np.zeros((4000, 32, 32, 1), np.uint8), labels), 4000, augment=augment, workers=1)
    shares = [np.histogram(one[np.arange(4000), labels], 5, (0, 1))[0] / 4000 for one in (ours, theirs)]
    assert shares[0] == pytest.approx(shares[1], abs=0.03)


@pytest.mark.thorough
@pytest.mark.parametrize("recipe", AUTHORS)
def test_photographs_change_as_much_as_in_timm(recipe, reference_data):
    paths = sorted((reference_data / "imagenet/images").iterdir())[::2]
    images = np.stack([Image.open(path).convert("RGB").resize((32, 32), reducing_gap=1) for path in paths])
    ours, timms = changes(recipe, images, draws=20)
    assert ours == pytest.approx(timms, rel=TOLERANCE)


@pytest.mark.parametrize("key", ["rand_variant", "train_interpolation", "erase_noise"])
def test_an_unknown_choice_is_refused(key):
    with pytest.raises(zoo.ZooError, match=f"{key} cannot be 'other'. Choose from"):
        Augment(**{key: "other"})


def numbered(count):
    """Images of one pixel, which holds their label."""
    return np.arange(count, dtype=np.uint8).reshape(-1, 1, 1, 1), np.arange(count)


@pytest.mark.parametrize("workers", [1, 2, 3, 4, 8])
def test_each_worker_gets_the_copies_that_timms_sampler_gives_it(workers):
    from timm.data.distributed_sampler import RepeatAugSampler

    def labels(part):
        loader = Loader(numbered(96), 48, shuffle=True, repeats=3, part=part, workers=1)
        return np.concatenate([batch.labels for batch in loader]).tolist()

    shuffled = labels((0, 1))[::3]
    for rank in range(workers):
        places = RepeatAugSampler(range(96), workers, rank, shuffle=False, selected_round=0)
        assert labels((rank, workers)) == [shuffled[place] for place in places]


@pytest.mark.parametrize("workers", [2, 3, 4, 8])
def test_mixed_copies_are_spread_too_and_stay_what_one_worker_makes(workers):
    options = {"shuffle": True, "repeats": 3, "augment": Augment(random_crop=False, mixup=50), "workers": 1}
    (whole,) = Loader(numbered(96), 96, **options)
    parts = [next(iter(Loader(numbered(96), 96, part=(rank, workers), **options))) for rank in range(workers)]
    assert sorted(row.tobytes() for part in parts for row in part.labels) == sorted(map(bytes, whole.labels))
    holders = sum(part.labels.any(axis=0) for part in parts)
    assert set(holders) == {0, min(3, workers)}
