import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import train
import zoo
from tests import colours
from tests.support import encoded, put, write_with_mxnet, zoo_command
from zoo.data import Records
from zoo.data.sources.corrections import COLUMNS, Classes

NAMES = ["blue", "green", "red"]


def write(rows, delimiter=",", encoding="utf-8-sig"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [COLUMNS, *((file, "label", *rest, "0.9") for file, *rest in rows)]
    )
    return put("fixes.csv", text.getvalue().encode(encoding))


def labels_in(pack):
    records = Records(pack)
    return {
        records.source_path(one): [records.classes[label] for label in records.labels_of(one)]
        for one in range(len(records))
    }


@pytest.mark.parametrize(("delimiter", "start"), [(",", "set/"), (";", ""), ("\t", "..\\here\\set\\")])
def test_pack_relabels_and_leaves_out(tmp_path, monkeypatch, delimiter, start):
    monkeypatch.chdir(put(tmp_path / "here/note", b"").parent)
    colours.folder_of("set", NAMES, 2)
    rows = [
        ("blue/0.png", "blue", " Red"),
        ("green/1.png", "green", "(remove) copy of x"),
        ("red/2.png", "red", ""),
    ]
    write([(start + file, *rest) for file, *rest in rows], delimiter)
    zoo_command("pack", "set", "-o", "fixed", "--corrections", "fixes.csv")
    expected = {"blue/0.png": ["red"], "blue/3.png": ["blue"], "green/4.png": ["green"]}
    assert labels_in("fixed.rec") == expected | {"red/2.png": ["red"], "red/5.png": ["red"]}


def test_a_multi_label_image_gets_any_number_of_classes():
    colours.folder_of("set", NAMES, 1)
    put("set.csv", b'file,labels\nset/blue/0.png,"blue,red"\nset/green/1.png,green\nset/red/2.png,red\n')
    write([("set/blue/0.png", "blue,red", "[]"), ("set/green/1.png", "green", "red, green")])
    zoo.data.pack("set.csv", "fixed", corrections="fixes.csv", multi_label=True)
    assert sorted(labels_in("fixed.rec").values()) == [[], ["green", "red"], ["red"]]


@given(
    st.lists(
        st.text("ab,[]'\" =1", min_size=1, max_size=4).map(str.split).map(" ".join).filter(bool),
        min_size=1,
        max_size=4,
        unique=True,
    ),
    st.data(),
)
def test_any_classes_survive_a_cell(names, data):
    labels = sorted(data.draw(st.sets(st.integers(0, len(names) - 1))))
    classes = Classes(tuple(names), is_multi_label=True)
    assert classes.numbers_in(classes.as_cell(labels), "") == labels


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("blue/0.png", "blue", "rde")], "line 2: the data has no class 'rde'. Did you mean red"),
        ([("blue/0.png", "green", "red")], "is labelled 'blue', not 'green'"),
        ([("blue/0.png", "", "red"), ("set/blue/0.png", "", "green")], "another label"),
        ([("0.png", "", "red")], "could be .*0.png or .*0.png"),
        ([("other/blue/0.png", "blue", "red")], "No row of fixes.csv names an image"),
    ],
)
def test_a_row_that_could_mislead_is_refused(rows, message):
    colours.folder_of("set", NAMES, 1)
    shutil.copy("set/blue/0.png", "set/red/0.png")
    with pytest.raises(zoo.ZooError, match=message):
        zoo.data.pack("set", "fixed", corrections=write(rows))
    assert not list(Path().glob("fixed*"))


@pytest.mark.parametrize("source", ["folder", "pack", "records"])
def test_a_run_trains_and_validates_on_the_corrected_labels_and_evaluate_agrees(register, source):
    """Red and blue are swapped throughout, so only corrected labels give each colour its own name."""
    images, truths = colours.images_of(NAMES, 12)
    files = [f"set/{NAMES[2 - label]}/{number}.png" for number, label in enumerate(truths)]
    for file, image in zip(files, images, strict=True):
        put(file, encoded(image))
    data = "set"
    if source == "pack":
        (data,) = (f"{prefix}.rec" for prefix in zoo.data.pack("set", "packed").packs)
        records = Records(data)
        names = {f"set/{records.source_path(one)}": records.unique_name(one) for one in range(len(records))}
        files = [names[file] for file in files]
    if source == "records":
        data = write_with_mxnet(
            "old.rec", [(2 - int(label), encoded(one)) for label, one in zip(truths, images, strict=True)]
        )
        put("old.classes.txt", "\n".join(NAMES).encode())
        files = [f"old.rec/record {number}" for number in range(len(files))]
    rows = [(file, NAMES[2 - label], NAMES[label]) for file, label in zip(files, truths, strict=True)]
    write(
        [
            (file, label, "(remove)" if number % 4 == 0 else new)
            for number, (file, label, new) in enumerate(rows)
        ]
    )
    model = colours.built(colours.residual, NAMES)
    options = colours.QUICK | {"epochs": 8, "val_fraction": 0.4, "run_dir": "run"}
    summary = train.fit(model, data, corrections="fixes.csv", **options)
    assert np.mean(model(images).argmax(axis=1) == truths) > 0.9
    Path("fixes.csv").unlink()
    result = zoo_command("evaluate", "run", "--json")
    assert (result["top1"], result["samples"]) == (summary["best_val_top1"], summary["val_samples"])
    assert result["top1"] > 0.9
    assert result["samples"] < 15


def test_a_row_changes_only_its_own_set_where_two_tables_have_the_same_names(register):
    for name in ("train", "val"):
        files = sorted(Path(colours.folder_of(name, NAMES, 2)).glob("*/*"))
        put(
            f"{name}/list.csv",
            "".join(f"{one.relative_to(name)},{one.parent.name}\n" for one in files).encode(),
        )
    write([("train/blue/0.png", "blue", "(remove)")])
    model = colours.built(colours.residual, NAMES)
    summary = train.fit(
        model, "train/list.csv", "val/list.csv", corrections="fixes.csv", epochs=1, batch_size=1
    )
    assert (summary["steps"], summary["val_samples"]) == (5, 6)


def test_a_row_of_another_split_never_lands_on_an_image_with_its_name(register):
    for name in ("train", "val"):
        colours.folder_of(f"set/{name}", NAMES, 2)
    zoo.data.pack("set/train", "packed")
    write([("set/val/blue/0.png", "blue", "red")])
    for data in ("packed.rec", "set/train"):
        with pytest.raises(zoo.ZooError, match="No row of"):
            train.fit(colours.built(colours.residual, NAMES), data, corrections="fixes.csv")
