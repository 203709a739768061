import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

import zoo
from tests import colours
from tests.support import encoded, put, write_with_mxnet, zoo_command
from zoo import mx
from zoo.data import Records
from zoo.data.corrections import corrected
from zoo.data.datasets import open_dataset, open_training_sets
from zoo.data.records.cache import Packing
from zoo.diagnostics import audit
from zoo.diagnostics.audit.labels import LabelJudge

NAMES = ["blue", "green", "red"]


@pytest.fixture
def backbone(register):
    """The options of a model whose embedding is the colour of each quarter of an image."""

    def quarters(data, num_classes):
        pooled = mx.sym.Pooling(data, kernel=(8, 8), stride=(8, 8), pool_type="avg")
        return mx.sym.FullyConnected(pooled, name="fc", num_hidden=num_classes)

    colours.built(quarters, NAMES).save("backbone")
    return "--model", "backbone"


def picture(name, seed, side=64):
    """Smooth noise, which survives resizing."""
    coarse = np.random.default_rng(seed).integers(0, 100, (6, 6, 3), np.uint8)
    coarse[..., colours.CHANNELS[name]] += 140
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)


def rows_of(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def of_kind(rows, problem):
    return {row["file"]: row["suggested"] for row in rows if row["problem"] == problem}


@pytest.mark.parametrize("sample", [10_000, 60])
def test_what_was_planted_is_found_and_goes_back_into_pack(backbone, monkeypatch, sample):
    monkeypatch.setattr(audit, "_SAMPLE", sample)  # With the smaller, half of the images only stream past.
    for number in range(120):
        name = NAMES[number % 3]
        put(f"set/{'val' if number < 12 else 'train'}/{name}/{number}.png", encoded(picture(name, number)))
    wrong = {f"set/train/{NAMES[number - 1]}/={number}.png": NAMES[number] for number in range(3)}
    for number, (file, name) in enumerate(wrong.items()):
        put(file, encoded(picture(name, 200 + number)))
    put("set/train/blue/small.jpg", encoded(picture("blue", 0).resize((40, 40)), "JPEG", quality=85))
    shutil.copy("set/train/green/13.png", "set/train/green/copy.png")
    stripes = np.zeros((64, 64, 3), np.uint8)
    stripes[:, :, 2] = 255
    stripes[:32, :32] = 255
    put("set/train/blue/foreign.png", encoded(stripes))
    put("set/train/blue/broken.png", b"\x89PNG\r\n\x1a\n")
    before = {path: path.read_bytes() for path in Path("set").rglob("*.*")}

    output = zoo_command("audit", "set", *backbone, "--csv", "audit.csv", "--report", "audit.html")
    rows = rows_of("audit.csv")
    assert list(rows[0]) == ["file", "problem", "label", "suggested", "score"]
    assert [float(row["score"]) for row in rows] == sorted(
        (float(row["score"]) for row in rows), reverse=True
    )
    assert of_kind(rows, "label") == wrong
    assert of_kind(rows, "duplicate") == {
        "set/val/blue/0.png": "",
        "set/train/blue/small.jpg": "(remove) copy of set/val/blue/0.png",
        "set/train/green/13.png": "",
        "set/train/green/copy.png": "(remove) copy of set/train/green/13.png",
    }
    assert next(iter(of_kind(rows, "outlier").items())) == ("set/train/blue/foreign.png", "")
    assert len(of_kind(rows, "outlier")) < 5
    assert "1 image could not be read" in output
    assert Path("audit.html").read_text().count("<figure") == len(rows)
    assert {path: path.read_bytes() for path in Path("set").rglob("*.*")} == before

    zoo.data.pack("set", "fixed", corrections="audit.csv")
    assert Records("fixed_train.rec").class_sizes(3).tolist() == [37 + 1, 37, 37]
    with pytest.raises(zoo.ZooError, match="may hold your edits"):
        zoo_command("audit", "set", *backbone, "--csv", "audit.csv")


def test_records_without_names_and_a_multi_label_table(backbone):
    images = [encoded(picture(NAMES[number % 3], number)) for number in range(60)]
    write_with_mxnet(
        "train.rec", [(number % 3 if number != 7 else 0, one) for number, one in enumerate(images)]
    )
    write_with_mxnet("val.rec", [(2, images[5])])
    rows = zoo_command("audit", "train.rec", Path("val.rec").absolute(), *backbone, "--json")
    assert of_kind(rows, "label") == {"train.rec/record 7": "1"}
    assert of_kind(rows, "duplicate")["train.rec/record 5"] == "(remove) copy of val.rec/record 0"

    lines = ["file,labels"]
    for number in range(60):
        name = ["red", "green", "yellow"][number % 3]
        put(f"{number}.png", encoded(picture(name, number)))
        labels = "red" if number == 8 else name.replace("yellow", "red,green")
        lines.append(f'{number}.png,"{labels}"')
    put("table.csv", "\n".join(lines).encode())
    assert of_kind(zoo_command("audit", "table.csv", "--multi-label", *backbone, "--json"), "label") == {
        "./8.png": "green,red"
    }


def test_parts_that_differ_by_a_small_defect_are_no_duplicates(backbone):
    for number in range(30):
        part = np.array(picture("green", number, side=128))
        put(f"set/good/{number}.png", encoded(part))
        part[60:66, 60:66] = 0
        put(f"set/bad/{number}.png", encoded(part))
    assert not of_kind(zoo_command("audit", "set", *backbone, "--json"), "duplicate")


def test_a_class_that_is_too_small_to_learn_keeps_its_images(backbone):
    colours.folder_of("set", NAMES, 10)
    put("set/yellow/only.png", encoded(picture("yellow", 0)))
    assert not of_kind(zoo_command("audit", "set", *backbone, "--json"), "label")


def test_too_few_images_are_refused_before_any_download():
    with pytest.raises(zoo.ZooError, match="needs 20 images"):
        zoo_command("audit", colours.folder_of("set", NAMES, 2))


def test_the_suggestions_do_not_dissolve_a_rare_class_that_overlaps_a_common_one():
    labels = (np.arange(600) % 8 == 0).astype(int)
    embeddings = np.random.default_rng(0).standard_normal((600, 8), np.float32)
    embeddings[:, 0] += 1.5 * labels
    data = open_dataset((np.zeros((600, 2, 2), np.uint8), labels))
    of_rare = [
        one
        for one in LabelJudge(data, np.arange(600), embeddings, np.arange(600)).of_sample()
        if labels[one.sample]
    ]
    assert len(of_rare) > 25
    assert sum(one.is_safe for one in of_rare) < len(of_rare) / 3


def test_the_suggestions_mend_more_labels_than_they_spoil_where_classes_overlap():
    generator, truth = np.random.default_rng(0), np.arange(900) % 3
    embeddings = generator.standard_normal((900, 8), np.float32)
    embeddings[np.arange(900), truth] += 2.5
    labels = np.where(generator.random(900) < 0.05, (truth + 1) % 3, truth)
    data = open_dataset((np.zeros((900, 2, 2), np.uint8), labels))
    findings = list(LabelJudge(data, np.arange(900), embeddings, np.arange(900)).of_sample())
    suggested = [one for one in findings if one.is_safe]
    mended = sum(one.labels == [truth[one.sample]] for one in suggested)
    spoilt = sum(labels[one.sample] == truth[one.sample] for one in suggested)
    assert mended > 2 * spoilt
    assert mended > (labels != truth).sum() / 2
    assert all(one.score > 0.5 for one in suggested)
    assert any(one.score < 0.5 for one in findings)


def test_the_unedited_file_fits_awkward_names_and_removes_no_last_copy(backbone):
    files = {f"{number}.png": NAMES[number % 3] for number in range(45)}
    for number, (file, name) in enumerate(files.items()):
        put(file, encoded(picture(name, number)))
    put("extra/4.png", encoded(picture("red", 99)))
    shutil.copy("0.png", "other label.png")
    rows = [*files.items(), ("1.png", "green"), ("extra/4.png", "green"), ("other label.png", "red")]
    put("table.csv", "".join(f"{file},{name}\n" for file, name in rows).encode())
    zoo_command("audit", "table.csv", *backbone, "--csv", "audit.csv")
    assert of_kind(rows_of("audit.csv"), "duplicate") == {"./0.png": "", "./other label.png": ""}
    zoo.data.pack("table.csv", "fixed", corrections="audit.csv")
    assert Records("fixed.rec").class_sizes(3).tolist() == [16, 16, 16]

    colours.folder_of("set", NAMES, 30)
    for name in (b"caf\xe9.png", b"two\n\nlines.png"):
        put(f"set/red/{os.fsdecode(name)}", encoded(colours.images_of(["blue"], 1, len(name))[0][0]))
    zoo_command("audit", "set", *backbone, "--csv", "odd.csv", "--json")
    zoo.data.pack("set", "odd", corrections="odd.csv")
    assert Records("odd.rec").class_sizes(3).tolist() == [32, 30, 30]


def test_shards_of_one_name_in_two_sets_are_told_apart(backbone, register):
    for seed, name in enumerate(("train", "val")):
        images, labels = colours.images_of(NAMES, 10, seed)
        labels[seed] = 2
        Path(f"set/{name}").mkdir(parents=True)
        columns = {"image": list(map(encoded, images)), "label": [NAMES[label] for label in labels]}
        pyarrow.parquet.write_table(pyarrow.table(columns), f"set/{name}/data.parquet")
    zoo_command(
        "audit",
        "set/train/data.parquet",
        Path("set/val/data.parquet").absolute(),
        *backbone,
        "--csv",
        "two.csv",
    )
    zoo.data.pack("set/train/data.parquet", "train", corrections="two.csv")
    assert Records("train.rec").class_sizes(3).tolist() == [10, 10, 10]
    zoo_command("audit", "set", *backbone, "--csv", "whole.csv")
    sets = open_training_sets("set", None, Packing())
    assert [one.class_sizes(3).tolist() for one in corrected(sets, Path("whole.csv"), None)] == [
        [10, 10, 10]
    ] * 2


def test_labels_that_the_embeddings_do_not_show_get_a_warning(backbone, caplog):
    for number in range(60):
        put(f"set/{NAMES[number % 3]}/{number}.png", encoded(picture("red", number)))
    zoo_command("audit", "set", *backbone)
    assert "hardly show these classes" in caplog.text
