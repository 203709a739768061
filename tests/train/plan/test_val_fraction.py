"""``val_fraction`` and ``group``, in ``fit`` and in the command."""

import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import train
import zoo
from tests.colours import QUICK, built, folder_of, images_of, residual
from tests.support import largest_difference, train_command, zoo_command
from zoo.data.datasets import open_training_sets
from zoo.data.records.cache import Packing

RGB = ["blue", "green", "red"]
# Files 0 to 9 make one group, 10 to 19 the next, and so on.
TENS = r"/(\d?)\d\.png"


def fitted(data, run_dir, **options):
    model = built(residual, RGB)
    return model, train.fit(model, data, run_dir=run_dir, **QUICK | {"val_fraction": 0.25} | options)


def as_pack():
    zoo.data.pack(folder_of("images", RGB), "set")
    return "set.rec"


def as_frame():
    paths = sorted(Path(folder_of("images", RGB)).glob("*/*"))
    return pd.DataFrame({"path": map(str, paths), "label": [path.parent.name for path in paths]})


def as_floats():
    images, labels = images_of(RGB)
    return (images.transpose(0, 3, 1, 2) / 128 - 1).astype(np.float32), labels


def as_flags():
    images, labels = images_of(RGB)
    return images, np.eye(3, dtype=int)[labels] | (labels == 0)[:, None]


@pytest.mark.parametrize(
    "make",
    [
        as_floats,
        *(
            pytest.param(make, marks=pytest.mark.thorough)
            for make in (
                as_pack,
                as_frame,
                as_flags,
                lambda: images_of(RGB),
                lambda: list(zip(*as_floats(), strict=True)),
                lambda: folder_of("images", RGB),
            )
        ),
    ],
)
def test_a_split_run_resumes_to_the_same_weights(make, register):
    data = make()
    model, summary = fitted(data, "whole")
    assert summary["val_samples"] == 6
    fitted(data, "stopped", max_steps=3)
    with pytest.raises(zoo.ZooError, match="data: was 18 samples"):
        fitted(data, "stopped", resume=True, val_fraction=0.5)
    assert largest_difference(model, fitted(data, "stopped", resume=True)[0]) == 0


@pytest.mark.thorough
def test_fit_and_the_command_validate_on_the_images_that_pack_sets_aside(register):
    folder_of("images", RGB, each=12)
    for path in list(Path("images").glob("*/*")):
        path.rename(path.with_stem(path.stem.zfill(2)))
    zoo.data.pack("images", "whole")
    zoo.data.pack("images", "out", val_fraction=0.25, group=TENS)
    expected = zoo.data.Records("out_val")
    assert len({expected.file_name(index)[-6] for index in range(len(expected))}) == 1
    keys = ["model=mlp", "epochs=1", "batch_size=8", "data.val_fraction=0.25", f"data.group='{TENS}'"]
    train_command(*keys, "data=folder", "data.root=images", run_dir="folder")
    train_command(*keys, "data=records", "data.train=whole.rec", run_dir="records")
    fitted("images", "fit_folder", group=TENS)
    fitted("whole.rec", "fit_records", group=TENS)
    for run in ("folder", "records", "fit_folder", "fit_records"):
        zoo_command("evaluate", run, "--csv", f"{run}.csv")
        names = {Path(name).name for name in pd.read_csv(f"{run}.csv").iloc[:, 0]}
        assert names == {Path(expected.file_name(index)).name for index in range(len(expected))}


def test_a_data_set_with_a_random_transform_is_split_the_same_each_time():
    class Jittered:
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return np.array([[index, random.randrange(2) * 255]] * 2, np.uint8), index % 2

    first, second = (open_training_sets(Jittered(), None, Packing(val_fraction=0.5))[1] for _ in range(2))
    assert (len(first), first.digest()) == (6, second.digest())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val_data": images_of(RGB)}, "val_data is the validation set already"),
        ({"val_fraction": 20}, "a share below 1"),
        ({"val_fraction": None, "group": "patient"}, "none is made"),
        ({"group": "patient"}, "no column of the arrays. Its images have no paths"),
        ({"group": np.arange(5)}, "5 values for 24 images"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(options, message, register):
    with pytest.raises(zoo.ZooError, match=message):
        fitted(images_of(RGB), "run", **options)


@pytest.mark.parametrize("key", ["data.val=images", "data.val_fraction=0"])
def test_the_command_refuses_a_group_without_a_split(key):
    with pytest.raises(AssertionError, match="none is made"):
        train_command(
            "model=mlp", "data=folder", f"data.root={folder_of('images', RGB)}", "data.group=x", key
        )
