"""What a column of labels means, which must not depend on the container."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import zoo
from tests.support import noisy, put, write_with_mxnet, zoo_command
from zoo.data import Loader, Records, pack
from zoo.data.datasets import open_dataset

NAMES = ("blue", "green", "red")
FLAGS = [[0, 1, 1], [1, 0, 0], [0, 1, 0], [1, 0, 1], [0, 0, 1], [1, 1, 0]]
ONE_EACH = [0, 1, 2, 0, 1, 2]
TASKS = {None: None, False: None, True: "multi_label"}
FILES = [f"p{number}.jpg" for number in range(6)]


@pytest.fixture(autouse=True)
def _images():
    for number, name in enumerate(FILES):
        put(name, noisy(number, (8, 8, 3)))


def tar(path, files, mode="w"):
    Path(path).parent.mkdir(exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def frame(labels):
    return pd.DataFrame({"file": FILES, "label": labels})


def as_csv(labels):
    frame(labels).to_csv("set.csv", index=False)
    return "set.csv"


def as_parquet(labels):
    frame(labels).to_parquet("set.parquet")
    return "set.parquet"


def as_json_lines(labels):
    frame(labels).to_json("set.jsonl", orient="records", lines=True)
    return "set.jsonl"


def as_shard(labels):
    files = {}
    for name, label in zip(FILES, labels, strict=True):
        files[name] = Path(name).read_bytes()
        files[name.replace("jpg", "json")] = json.dumps({"label": np.asarray(label).tolist()}).encode()
    return tar("shard-0.tar", files)


ON_DISK = (as_csv, as_parquet, as_json_lines, as_shard)
IN_MEMORY = (frame, lambda labels: (FILES, labels), lambda labels: list(zip(FILES, labels, strict=True)))


def packed(source, **options):
    Path("out.classes.txt").unlink(missing_ok=True)
    pack(source, "out", force=True, strict=True, shuffle=False, **options)
    return read(Records("out"))


def read(dataset):
    return dataset.classes, dataset.labels.tolist()


def names_in(flags):
    return [name for name, flag in zip(NAMES, flags, strict=True) if flag]


# Each spelling of a row of flags, and whether it names the classes
SPELLINGS = {
    "flags": (list, False),
    "floats": (lambda flags: [float(flag) for flag in flags], False),
    "booleans": (lambda flags: [bool(flag) for flag in flags], False),
    "signs": (lambda flags: [2 * flag - 1 for flag in flags], False),
    "NumPy's flags": (lambda flags: np.array(flags, float), False),
    "flags as text": (lambda flags: ",".join(map(str, flags)), False),
    "numbers": (lambda flags: np.flatnonzero(flags).tolist(), False),
    "filled numbers": (lambda flags: [*np.flatnonzero(flags).tolist(), -1, -1, -1][:3], False),
    "names": (names_in, True),
    "NumPy's names": (lambda flags: np.array(names_in(flags), str), True),
    "Label Studio": (lambda flags: json.dumps({"choices": names_in(flags)}), True),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@settings(max_examples=4)
@given(rows=st.lists(st.lists(st.integers(0, 1), min_size=3, max_size=3), min_size=2, max_size=2))
def test_the_same_labels_give_the_same_pack_through_every_container(spelling, rows):
    spell, has_names = SPELLINGS[spelling]
    classes, one_hot = NAMES if has_names else None, np.eye(3, dtype=int)[ONE_EACH].tolist()
    for flags, expected in (([*FLAGS[:4], *rows],) * 2, (one_hot, ONE_EACH)):
        labels, packs = list(map(spell, flags)), set()
        for container in ON_DISK:
            assert packed(container(labels)) == (classes, expected), container.__name__
            packs.add(Path("out.rec").read_bytes())
        assert len(packs) == 1
        for container in IN_MEMORY:
            assert read(open_dataset(container(labels))) == (classes, expected)


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_column_for_each_class_is_alike_in_every_container(multi_label):
    for flags in (FLAGS, np.eye(3, dtype=int)[ONE_EACH].tolist()):
        table = pd.DataFrame(flags, columns=NAMES).assign(file=FILES)
        table.to_csv("set.csv", index=False)
        table.to_parquet("set.parquet")
        table.to_json("set.jsonl", orient="records", lines=True)
        expected = NAMES, flags if multi_label or flags is FLAGS else ONE_EACH
        assert read(open_dataset(table, task=TASKS[multi_label])) == expected
        for source in ("set.csv", "set.parquet", "set.jsonl"):
            assert packed(source, multi_label=multi_label) == expected


def test_minus_one_is_no_in_arrays_and_records():
    signs = 2 * np.array(FLAGS) - 1
    model = zoo.get_model("mlp", num_classes=3, seed=0)
    model.thresholds = 0.5
    write_with_mxnet(
        "signs.rec", [(row, Path(name).read_bytes()) for row, name in zip(signs, FILES, strict=True)]
    )
    expected = model.evaluate((FILES, FLAGS)).map
    assert model.evaluate((FILES, signs)).map == model.evaluate("signs.rec").map == expected < 1


@pytest.mark.parametrize("multi_label", [None, True])
def test_a_row_for_each_label_is_merged(multi_label):
    table = frame(list(map(names_in, FLAGS))).explode("label").sort_values("label", kind="stable")
    table.to_csv("set.csv", index=False)
    table.to_parquet("set.parquet")
    for source in ("set.csv", "set.parquet", table):
        dataset = open_dataset(source, task=TASKS[multi_label])
        names = [Path(dataset.file_name(index)).name for index in range(len(dataset))]
        assert sorted(zip(names, dataset.labels.tolist(), strict=True)) == list(
            zip(FILES, FLAGS, strict=True)
        )
    assert pack("set.csv", "out", multi_label=multi_label, val_fraction=0.4).duplicates == []
    assert len(Records(["out_train", "out_val"])) == 6


def test_one_stray_row_does_not_change_the_task():
    rows = [f"{put(f'more/{number}.jpg', noisy(number))},{number % 2}" for number in range(12)]
    report = pack(put("set.csv", "\n".join([*rows, "more/0.jpg,1"]).encode()), "out")
    assert (report.is_multi_label, len(report.duplicates)) == (False, 1)


@pytest.mark.parametrize("container", [*ON_DISK, *IN_MEMORY])
def test_names_between_commas_need_the_flag(container):
    data = container([",".join(names_in(flags)) for flags in FLAGS])
    with pytest.raises(zoo.ZooError, match=r"look like lists of classes.*multi_label"):
        Loader(data)
    assert read(open_dataset(data, task="multi_label")) == (NAMES, FLAGS)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([[1, 1, -1], [0, 0, 1]] * 3, "neither a 0 or 1 for each class"),
        ([[0.2, 0.8]] * 6, "is no class number"),
        ([*FLAGS[:5], [0, 1]], "Sample 5 .* not a 0 or 1 for each of 3 classes"),
        ([*NAMES, *NAMES[:2], None], "Sample 5 .* has no label"),
        ([*NAMES, *NAMES[:2], {"a": 1, "b": 2}], "Sample 5 .* no class number"),
    ],
)
def test_labels_that_could_mean_anything_are_refused(labels, message):
    with pytest.raises(zoo.ZooError, match=message):
        Loader((FILES, labels))


@pytest.mark.parametrize("place", ["set", "set/train"])
@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_a_folders_metadata_has_its_labels(place, name):
    paths = [put(f"set/train/part{n % 2}/{n}.jpg", noisy(n)).relative_to(place) for n in range(6)]
    table = pd.DataFrame({"file_name": map(str, paths), "label": [NAMES[label] for label in ONE_EACH]})
    text = table.to_csv(index=False) if name.endswith("csv") else table.to_json(orient="records", lines=True)
    put(f"{place}/{name}", text.encode())
    assert packed("set") == packed(place) == (NAMES, ONE_EACH)
    put(f"{place}/{name}", text.replace("label", "caption").encode())
    assert packed("set")[0] == ("part0", "part1")
    assert packed("set", columns="file_name,caption") == (NAMES, ONE_EACH)
    put(f"{place}/{name}", text.replace("part", "elsewhere").encode())
    with pytest.raises(zoo.ZooError, match="rename it if the subfolders are the classes"):
        packed("set")


def test_roboflows_one_hot_tables_give_two_packs_of_one_label_each():
    for part, classes in (("train", NAMES), ("valid", NAMES[1:]), ("test", NAMES)):
        lines = [", ".join(["filename", *classes])]
        for number, flags in enumerate(np.eye(len(classes), dtype=int).astype(str)):
            put(f"set/{part}/{number}.jpg", noisy(number + 10 * len(part) + len(classes)))
            lines.append(", ".join([f"{number}.jpg", *flags]))
        put(f"set/{part}/_classes.csv", "\n".join(lines).encode())
    pack("set", "out", shuffle=False, strict=True)
    assert [read(Records(f"out_{part}")) for part in ("train", "val")] == [
        (NAMES, [0, 1, 2]),
        (NAMES, [1, 2]),
    ]
    Path("set/valid/_classes.csv").unlink()
    with pytest.raises(zoo.ZooError, match=r"train/_classes\.csv has labels, and set/valid has no"):
        pack("set", "again")


def test_tables_between_spaces_as_published_sets_have_them():
    signs = [" ".join(f"{2 * flag - 1:2}" for flag in flags) for flags in FLAGS]
    celeba = ["6", "Hat Scarf Smile", *(f"p{number}.jpg {row}" for number, row in enumerate(signs))]
    pets = ["#Image CLASS-ID SPECIES BREED ID", *(f"p{n} {label} 1 0" for n, label in enumerate(ONE_EACH))]
    planes = ("A320", "Jet 300", "Sky King 2")
    aircraft = [f"p{number} {planes[label]}" for number, label in enumerate(ONE_EACH)]
    for lines, options, expected in (
        (celeba, {}, (("Hat", "Scarf", "Smile"), FLAGS)),
        (celeba, {"multi_label": True}, (("Hat", "Scarf", "Smile"), FLAGS)),
        (pets, {"columns": "1,2"}, (None, ONE_EACH)),
        (pets[1:], {"columns": "1,2"}, (None, ONE_EACH)),
        (aircraft, {}, (planes, ONE_EACH)),
    ):
        assert packed(put("list.txt", "\n".join(lines).encode()), **options) == expected


@pytest.mark.parametrize("path", ["set.tar", "folder/set.tar", "folder/train-0.tar.gz"])
@pytest.mark.parametrize("inside", ["", "images/"])
def test_webdataset_samples_may_have_dots_in_their_names(path, inside):
    files = {}
    for number, label in enumerate(ONE_EACH):
        files[f"{inside}scan.1.{number}.jpg"] = noisy(number)
        files[f"{inside}scan.1.{number}.cls"] = b"%d" % label
    tar(path, files, "w:gz" if path.endswith("gz") else "w")
    assert packed(path.partition("/")[0]) == (None, ONE_EACH)


@pytest.mark.parametrize("folders", [["images"] * 3, ["shard-0", "shard-0", "shard-1"]])
def test_the_folders_of_an_unpacked_webdataset_are_no_classes(folders):
    for number, folder in enumerate(folders):
        put(f"set/{folder}/{number}.jpg", noisy(number))
        put(f"set/{folder}/{number}.cls", b"%d" % number)
    with pytest.raises(zoo.ZooError, match="not read as labels"):
        pack("set", "out")


@pytest.mark.parametrize("classes", [("1", "2", "3"), ("a", "a,b", "b"), ("-1", "0.5", "[x]")])
@pytest.mark.parametrize("labels", [ONE_EACH, FLAGS])
def test_the_csv_of_an_evaluation_gives_the_same_score_for_any_names(classes, labels):
    model = zoo.get_model("mlp", num_classes=3, seed=0)
    model.classes = classes
    model.thresholds = 0.5 if labels is FLAGS else None
    first = model.evaluate((FILES, labels), csv="results.csv")
    assert model.evaluate("results.csv").class_scores() == first.class_scores()


def test_labels_for_detection_are_called_so():
    labels = [[2, 5, number % 2, 0.1, 0.1, 0.8, 0.9] for number in range(6)]
    labels[1] += [0, 0.2, 0.2, 0.4, 0.4]
    write_with_mxnet("boxes.rec", [(row, noisy()) for row in labels])
    assert "object detection" in zoo_command("inspect", "boxes.rec", code=1)
    rows = ["\t".join(map(str, [key, *row, FILES[key]])) for key, row in enumerate(labels)]
    for refused in (lambda: Loader("boxes.rec"), lambda: pack(put("a.lst", "\n".join(rows).encode()), "out")):
        with pytest.raises(zoo.ZooError, match="object detection"):
            refused()


def test_a_tiff_of_many_bands_is_called_so():
    file = io.BytesIO()
    Image.new("I;16", (4, 4)).save(file, "TIFF", tiffinfo={277: 13})
    put("set/a/bands.tif", file.getvalue())
    put("set/a/good.jpg", noisy())
    assert "has 13 bands" in dict(pack("set", "out").skipped)["a/bands.tif"]


@pytest.mark.parametrize("container", [as_csv, frame])
@pytest.mark.parametrize("names", [["(0, 2)", "(4, 6)", "(8, 12)"], ["[0, 10]", "[10, 20]", "[20, 30]"]])
def test_ranges_are_the_names_of_classes(container, names):
    assert read(open_dataset(container(names * 2))) == (tuple(names), ONE_EACH)


def test_pairs_of_class_numbers_are_no_ranges():
    _, labels = read(open_dataset(as_csv(["[0, 1]", "[0, 2]", "[1, 2]"] * 2)))
    assert labels[:3] == [[1, 1, 0], [1, 0, 1], [0, 1, 1]]


@pytest.mark.parametrize("names", [["a", "a,b", "b"], ["['a', 'b']", "['a', 'c']", "['b', 'c']"]])
def test_single_label_takes_each_text_for_one_class(names):
    zoo_command("pack", as_csv(names * 2), "-o", "out", "--single-label", "--no-shuffle")
    assert read(Records("out")) == (tuple(names), ONE_EACH)


def test_single_label_keeps_rows_that_disagree_apart():
    pd.DataFrame({"file": FILES * 2, "label": list("aaaaaabbbbbb")}).to_csv("set.csv", index=False)
    assert packed("set.csv", multi_label=False) == (("a", "b"), [0] * 6 + [1] * 6)


@pytest.mark.parametrize("multi_label", [None, True])
def test_another_separator_is_named_with_the_flag_that_reads_it(multi_label):
    source = as_csv(["a", "a|b", "b"] * 2)
    with pytest.raises(zoo.ZooError, match=r"--multi-label --label-separator '\|'"):
        packed(source, multi_label=multi_label)
    assert packed(source, multi_label=True, label_separator="|")[1][:3] == [[1, 0], [1, 1], [0, 1]]


def test_a_table_of_labels_is_not_passed_over_in_an_archive_or_as_parquet():
    files = {f"part{number % 2}/{name}": Path(name).read_bytes() for number, name in enumerate(FILES)}
    table = pd.DataFrame({"file_name": list(files), "label": NAMES * 2})
    tar("set.tar", files | {"metadata.csv": table.to_csv(index=False).encode()})
    for name, content in files.items():
        put(f"set/{name}", content)
    table.to_parquet("set/metadata.parquet")
    for source in ("set.tar", "set"):
        with pytest.raises(zoo.ZooError, match=r"The labels may be those of .*metadata"):
            packed(source)
    assert packed("set/metadata.parquet") == (NAMES, ONE_EACH)
