"""The split: near-duplicates and groups stay on one side, and each class comes near its share."""

import json
import logging
import re
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageEnhance

import zoo
from tests.support import class_folders, encoded, noisy, put, zoo_command
from zoo.data import Records, pack
from zoo.data.datasets import describe_for_reopening, open_training_sets, reopen
from zoo.data.decode.pictures import RawPicture, open_picture
from zoo.data.records.cache import Packing
from zoo.data.samples.near_duplicates import LARGEST_GROUP, near_duplicate_groups, thumbnail
from zoo.data.samples.stratified import choose_groups


def scene(seed):
    coarse = np.random.default_rng(seed).integers(0, 220, (5, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((120, 100), Image.Resampling.BICUBIC)


def saved(image, format="JPEG", **options):
    return encoded(np.asarray(image), format, **options)


CHANGES = [
    lambda image: saved(image.resize((66, 55))),
    lambda image: saved(image, quality=25),
    lambda image: saved(image, "WEBP"),
    lambda image: saved(ImageEnhance.Brightness(image).enhance(1.15), "PNG"),
    lambda image: saved(image.crop((4, 2, 117, 99))),
]


def names_in(dataset):
    return {dataset.source_path(index) for index in range(len(dataset))}


def test_changed_copies_are_found_and_nothing_else():
    files = [saved(scene(seed)) for seed in range(40)]
    planted = [(seed, change) for seed, change in zip(range(10), CHANGES * 2, strict=True)]
    planted += [(20, change) for change in CHANGES]
    files += [change(scene(seed)) for seed, change in planted]
    groups = near_duplicate_groups(np.stack([thumbnail(open_picture(one)) for one in files]))
    assert groups.tolist() == [*range(40), *(seed for seed, _ in planted)]


@pytest.mark.parametrize("noise", [0, 4])
def test_parts_that_all_look_alike_make_no_large_group(noise):
    generator = np.random.default_rng(0)
    parts = np.full((300, 64, 128, 1), 40.0)
    parts[:, 10:54, 12:116] = 170
    for place, part in enumerate(parts[:200]):  # The mark moves in small steps, which could make a chain.
        part[20 + place // 100 * 20 :][:3, 13 + place % 100 :][:, :3] = 30
    parts = (parts + generator.normal(0, noise, parts.shape)).astype(np.uint8)
    groups = near_duplicate_groups(np.stack([thumbnail(RawPicture(part)) for part in parts]))
    assert np.bincount(groups).max() <= LARGEST_GROUP
    assert len(set(groups)) > 200


def test_near_duplicates_stay_on_one_side_but_not_for_an_earlier_release(caplog):
    caplog.set_level(logging.INFO)
    for seed in range(20):
        put(f"images/{seed % 2}/{seed}_first.jpg", saved(scene(seed)))
        put(f"images/{seed % 2}/{seed}_second.jpg", CHANGES[seed % 5](scene(seed)))

    def on_both_sides(*sets):
        train, val = ({name.partition("_")[0] for name in names_in(one)} for one in sets)
        assert len(sets[1]) == 12
        return train & val

    pack("images", "out", val_fraction=0.3)
    assert "Kept 20 near-duplicates" in caplog.text
    assert not on_both_sides(Records("out_train"), Records("out_val"))
    assert on_both_sides(*open_training_sets("images", None, Packing(480, 0.3, keeps_copies_together=False)))
    for _ in ("packs", "takes the cached pack"):
        caplog.clear()
        assert not on_both_sides(*open_training_sets("images", None, Packing(val_fraction=0.3)))
        assert "Kept 20 near-duplicates" in caplog.text


def test_a_class_whose_images_all_look_alike_is_still_split():
    generator = np.random.default_rng(0)
    plain = np.stack([np.asarray(scene(index // 8)) for index in range(32)])
    images = plain + generator.integers(0, 3, plain.shape, np.uint8)
    _, val = open_training_sets((images, np.arange(32) // 8), None, Packing(val_fraction=0.25))
    assert val.class_sizes(4).tolist() == [2] * 4


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(20))
def test_the_choice_is_as_stratified_as_scikit_learns(seed):
    from sklearn.model_selection import StratifiedGroupKFold

    generator = np.random.default_rng(seed)
    count = generator.integers(12, 60)
    groups = np.repeat(np.arange(count), generator.integers(1, 15, count))
    is_usual = generator.random(len(groups)) < generator.choice([0.5, 1])
    classes = np.where(is_usual, groups % 3, generator.integers(0, 3, len(groups)))
    sizes = np.bincount(classes)

    def error(is_val):
        return ((np.bincount(classes[is_val], minlength=3) - np.round(sizes / 4)) ** 2 / sizes).sum()

    is_val = choose_groups(groups, classes, 0.25)[groups]
    theirs = [error(val) for _, val in StratifiedGroupKFold(4).split(classes, classes, groups)]
    assert error(is_val) <= np.median(theirs) + 1e-9
    assert set(classes[is_val]) == set(classes[~is_val]) == {0, 1, 2}


def patients():
    """A frame of 8 patients with 4 images each. Neither title says what its column holds."""
    rows = [
        (str(put(f"scans/p{patient}_{view}.jpg", noisy(4 * patient + view))), patient, "ab"[patient % 2])
        for patient, view in product(range(8), range(4))
    ]
    return pd.DataFrame(rows, columns=["path", "Patient", "finding"])


@pytest.mark.thorough
def test_every_form_of_data_gets_one_split_by_column_or_pattern():
    frame = patients()
    frame.to_csv("set.csv", index=False)
    frame.to_json("set.jsonl", orient="records", lines=True)
    frame.to_parquet("set.parquet")
    frame.to_csv("bare.csv", index=False, header=False)
    frame.drop(columns="Patient").to_csv("plain.csv", index=False)
    zoo_command("pack", "set.csv", "-o", "out", "--val-fraction", 0.25, "--group", "patient")
    expected = names_in(Records("out_val"))
    chosen = frame[frame.path.isin(expected)]
    assert sorted(chosen.groupby(["Patient", "finding"]).size().droplevel(0).items()) == [("a", 4), ("b", 4)]
    pack("plain.csv", "whole")
    pair = frame.path, frame.finding
    for data, group in [
        *product(("set.csv", "set.jsonl", "set.parquet", frame, frame.to_dict("records")), ["Patient"]),
        ("bare.csv", "2"),
        *product(("plain.csv", "whole.rec", pair), (r"p(\d+)_\d", r"p\d+")),
        *product(("whole.rec", pair), [tuple(frame.Patient)]),
    ]:
        train, val = open_training_sets(data, None, Packing(val_fraction=0.25, group=group))
        assert (len(train), train.classes) == (24, ("a", "b"))
        contents = {val.picture(index).pixels(3).tobytes() for index in range(len(val))}
        if not isinstance(data, list):  # Its dicts tell no paths, so the choice goes by their places.
            assert contents == {np.asarray(Image.open(name)).tobytes() for name in expected}
        if val.address:
            description = json.loads(json.dumps(describe_for_reopening(val)))
            assert reopen(description, val.task).digest() == val.digest()
    assert names_in(open_training_sets("plain.csv", None, Packing(val_fraction=0.25))[1]) != expected


def test_the_groups_of_a_folders_table_and_of_embedded_images():
    frame = patients()
    named = frame.assign(path=frame.path.str.removeprefix("scans/"))
    named.to_csv("labels.csv", index=False)
    pack("scans", "flat", labels="labels.csv", val_fraction=0.25, group="patient")
    named.set_axis(["file_name", "patient", "label"], axis=1).to_csv("scans/metadata.csv", index=False)
    pack("scans", "hub", val_fraction=0.25, group="patient")
    cells = [{"bytes": Path(path).read_bytes(), "path": path} for path in frame.path]
    pd.DataFrame({"image": cells, "label": frame.finding}).to_parquet("inside.parquet")
    pack("inside.parquet", "inside", val_fraction=0.25, group=re.compile(r"^scans/(p\d)"))
    for prefix in ("flat", "hub", "inside"):
        names = names_in(Records(f"{prefix}_val"))
        assert (len(names), len({re.search(r"p\d", name)[0] for name in names})) == (8, 2)


def test_a_column_of_groups_is_no_class_of_a_multi_label_set():
    frame = patients()
    flags = pd.DataFrame({"path": frame.path, "site": frame.Patient // 4, "x": frame.Patient % 2, "z": 1})
    flags = flags.rename(columns={"x": "crack", "z": "rust"})
    flags.to_csv("flags.csv", index=False)
    for data in ("flags.csv", flags):
        _, val = open_training_sets(data, None, Packing(val_fraction=0.5, group="site"))
        assert (val.classes, val.class_sizes(2).tolist()) == (("crack", "rust"), [8, 16])
        assert len({int(val.file_name(index)[7]) // 4 for index in range(16)}) == 1


def test_a_near_duplicate_joins_two_groups():
    for number in range(16):
        put(f"images/{number % 2}/p{number // 2}_{number}.jpg", saved(scene(number)))
    put("images/0/p1_again.jpg", CHANGES[0](scene(0)))
    sides = set()
    for seed in range(6):
        pack("images", "out", val_fraction=0.5, group=r"p\d", seed=seed, force=True)
        sides.add(sum(name[2:4] in ("p0", "p1") for name in names_in(Records("out_val"))))
    assert sides == {0, 5}


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("set.csv", {"group": "person"}, "no column of set.csv, which has path, Patient, label.*no path"),
        ("set.csv", {"group": "p[0-5]"}, "does not match 8 of the 32 paths.*p6_0.jpg"),
        ("set.csv", {"group": "p(0"}, "no regular expression"),
        ("set.csv", {"group": "scans"}, "in the one group 'scans'"),
        ("set.csv", {"group": "patient", "val_fraction": None}, "none is made. Add --val-fraction"),
        ("set.csv", {"group": "label", "columns": "path,label"}, "both the groups and the labels"),
        ("set.csv", {"group": [1, 2]}, "a column's title or a pattern"),
        ("two.csv", {"group": "patient"}, "both the groups and the labels"),
        ("gap.csv", {"group": "patient"}, "p3_0.jpg in gap.csv has no group"),
        ("sets/train", {"group": "^[ab]"}, "all images of a class"),
        ("sets", {"group": r"\d"}, "validation set of its own"),
    ],
)
def test_a_group_that_cannot_be_used_is_refused(source, options, message):
    frame = patients().rename(columns={"finding": "label"})
    frame.to_csv("set.csv", index=False)
    frame.drop(columns="label").to_csv("two.csv", index=False)
    frame.assign(Patient=frame.Patient.where(frame.Patient != 3)).to_csv("gap.csv", index=False)
    class_folders("sets/train", a=2, b=2)
    class_folders("sets/val", a=1, b=1)
    with pytest.raises(zoo.ZooError, match=message):
        pack(source, "out", **{"val_fraction": 0.25} | options)
