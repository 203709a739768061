"""Which images a set holds: its digest, its split, and finding a run's validation images again."""

import gzip
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import zoo
from tests.support import REPOSITORY, class_folders, noisy, put, write_with_mxnet
from zoo.data import Records, pack, records
from zoo.data.datasets import describe_for_reopening, open_dataset, open_training_sets, reopen
from zoo.data.records.cache import Packing

RELEASED = REPOSITORY / "tests/released/v2"


def images_of(dataset):
    return [dataset.encoded(index) for index in range(len(dataset))]


def validation_set(source="images", **packing):
    return open_training_sets(source, None, Packing(val_fraction=0.25, **packing))[1]


def test_the_digest_is_the_same_from_a_manifest_the_cache_or_the_images(monkeypatch):
    class_folders("images", a=6, b=5)
    pack("images", "whole")
    pack("images", "shards", shards=3)
    by_reading = Records("whole").digest()
    monkeypatch.setattr(records, "_ALWAYS_HASHED_BYTES", 0)
    Path("whole.pack.json").unlink()
    assert Records("whole").digest() == by_reading
    with monkeypatch.context() as patch:
        patch.setattr(Records, "encoded", None)
        assert Records("shards").digest() == Records("whole").digest() == by_reading
    content = bytearray(Path("whole.rec").read_bytes())
    content[len(content) // 2] ^= 1
    put("whole.rec", content)
    assert Records("whole").digest() != by_reading


@pytest.mark.parametrize("form", [lambda *pair: pair, lambda *pair: list(zip(*pair, strict=True))])
def test_one_pixel_or_label_of_any_image_changes_the_digest(form):
    images, labels = np.zeros((100, 2, 2), np.uint8), np.arange(100) % 2
    before = open_dataset(form(images.copy(), labels))
    assert before.digest() == open_dataset(form(images, labels)).digest()
    assert before.digest() != open_dataset(form(images, np.append(labels[:-1], 0))).digest()
    images[1, 0, 0] = 1
    assert before.fingerprint() == open_dataset(form(images, labels)).fingerprint()
    assert before.digest() != open_dataset(form(images, labels)).digest()


class Noisy:
    def __init__(self, value, generator):
        self.value, self.generator = value, generator

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return np.array([[self.value, self.generator.randrange(256)]] * 2, np.uint8), index


def test_a_random_data_set_has_a_stable_digest(caplog):
    first, again, other = (open_dataset(Noisy(value, random)).digest() for value in (1, 1, 2))
    assert first == again != other
    assert "change at random" in caplog.text
    assert (
        open_dataset(Noisy(1, random.Random(1))).digest() == open_dataset(Noisy(1, random.Random(2))).digest()
    )


def test_copies_stay_on_one_side_and_other_sets_split_as_before():
    files = class_folders("images", a=12, b=12)
    assert images_of(validation_set()) == images_of(validation_set(keeps_copies_together=False))
    for path in files:
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    assert pack("images", "out", val_fraction=0.25).duplicates == []
    cached = open_training_sets("images", None, Packing(val_fraction=0.25))
    for train, val in (cached, (Records("out_train"), Records("out_val"))):
        assert (len(train), len(val)) == (36, 12)
        assert not set(images_of(train)) & set(images_of(val))


def test_the_validation_images_are_found_by_content_or_refused():
    files = class_folders("images", a=12, b=12)
    val = validation_set()
    description, digest, content = (
        json.loads(json.dumps(describe_for_reopening(val))),
        val.digest(),
        val.encoded(0),
    )
    assert reopen(description, "classification").digest() == digest
    for path in files:
        path.rename(path.with_stem(f"renamed {path.stem}"))
    put("images/a/new.jpg", noisy())
    assert validation_set().digest() != digest
    again = reopen(description, "classification")
    assert again.digest() == digest
    assert Path(again.file_name(0)).read_bytes() == content
    put(again.file_name(0), noisy(1))
    with pytest.raises(zoo.ZooError, match=r"1 of the 6 images .* are gone or have changed"):
        reopen(description, "classification")


def test_replaced_records_are_not_reopened():
    write_with_mxnet("a.rec", [(0, noisy(0)), (1, noisy(1))])
    description = describe_for_reopening(Records("a.rec"))
    assert len(reopen(description, "classification")) == 2
    write_with_mxnet("a.rec", [(0, noisy(0)), (1, noisy(2))])
    with pytest.raises(zoo.ZooError, match="have changed since the run"):
        reopen(description, "classification")


def test_the_split_of_a_released_run_is_held_to_its_fingerprint():
    shutil.copytree(RELEASED / "images", "images")
    description = json.loads((RELEASED / "stopped/folder/run.json").read_text())["validation"]
    state = (RELEASED / "stopped/folder/checkpoints/last/training.json").read_text()
    description["fingerprint"] = reopen(description, "classification").fingerprint()
    assert description["fingerprint"] in state
    assert len(reopen(description, "classification")) == 9
    for path in list(Path("images").glob("*/*")):
        path.rename(path.with_stem(f"renamed {path.stem}"))
    with pytest.raises(zoo.ZooError, match="may have trained on some"):
        reopen(description, "classification")


def test_both_sets_of_a_run_have_one_task():
    write_with_mxnet("flags.rec", [([0, 1, 1], noisy(0)), ([1, 0, 0], noisy(1))])
    single = [noisy(2), noisy(3)], [0, 1]
    for sets in (("flags.rec", single), (single, ([noisy(4)], [[0, 1, 1]]))):
        train, val = open_training_sets(*sets, Packing())
        assert (train.task, val.task, train.num_classes, val.num_classes) == (
            "multi_label",
            "multi_label",
            3,
            3,
        )
    train, val = open_training_sets("flags.rec", "flags.rec", Packing(multi_label=False))
    assert (train.task, val.task, train.labels.tolist()) == ("classification", "classification", [0, 1])


def idx_file(path, values):
    header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
    put(path, gzip.compress(header + values.astype(np.uint8).tobytes(), compresslevel=0))


def idx_images(version):
    idx_file("set/train-images-idx3-ubyte.gz", np.full((2, 4, 4), version))
    if not version:
        idx_file("set/train-labels-idx1-ubyte.gz", np.arange(2))


def idx_labels(version):
    if not version:
        idx_images(0)
    idx_file("set/train-labels-idx1-ubyte.gz", np.arange(2) + version)


def same_size_image(version):
    put("set/a/0.bmp", noisy(version, format="BMP"))


def named_by_parquet(version):
    same_size_image(version)
    if not version:
        pd.DataFrame({"path": ["set/a/0.bmp"], "label": [0]}).to_parquet("paths.parquet")
        pd.DataFrame({"image": [{"bytes": None, "path": "set/a/0.bmp"}], "label": [0]}).to_parquet("hub.pq")


def metadata(version):
    if not version:
        same_size_image(0)
    put("set/metadata.csv", b"file_name,label\na/0.bmp,%d" % version)


@pytest.mark.parametrize(
    ("write", "source"),
    [
        (idx_images, "set"),
        (idx_labels, "set"),
        (idx_labels, "set/train-images-idx3-ubyte.gz"),
        (same_size_image, "set"),
        (named_by_parquet, "paths.parquet"),
        (named_by_parquet, "hub.pq"),
        (metadata, "set"),
    ],
)
def test_the_cache_packs_again_when_any_file_behind_a_source_changes(write, source):
    def cached(version=None):
        if version is not None:
            before = {path: path.read_bytes() for path in Path("set").rglob("*") if path.is_file()}
            write(version)
            for path in Path("set").rglob("*"):
                if path.is_file() and before.get(path) != path.read_bytes():
                    os.utime(path, (0, 0))
        return open_training_sets(source, None, Packing())[0]

    first = cached(0)
    assert cached().paths == first.paths
    digest = first.digest()
    assert cached(1).digest() != digest


def test_a_linked_source_keeps_its_kind_and_its_cached_pack():
    class_folders("images", a=2)
    pd.DataFrame({"image": [noisy()], "label": [3]}).to_parquet("blob")
    Path("set.parquet").symlink_to("blob")
    Path("link").symlink_to("images")
    linked, direct, shard = (
        open_training_sets(source, None, Packing())[0] for source in ("link", "images", "set.parquet")
    )
    assert (linked.paths, shard.labels.tolist()) == (direct.paths, [3])
