"""What packing takes for images and labels, and what it says where that is in doubt."""

import io
import re
import tarfile
from pathlib import Path

import pytest

import train
import zoo
from tests.support import class_folders, noisy, put, zoo_command
from zoo.data import pack


def tar(path, files):
    Path(path).parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def shards(sidecar):
    for shard in range(2):
        names = [f"s{shard}{number}" for number in range(3)]
        files = {f"{name}.jpg": noisy() for name in names} | {f"{name}.{sidecar}": b"1" for name in names}
        tar(f"shards/train-{shard:06}.tar", files)


def test_our_own_outputs_are_never_data(monkeypatch):
    class_folders("pets", cat=3, dog=3)
    monkeypatch.chdir("pets")
    monkeypatch.setenv("ZOO_HOME", "cache")
    put("cache/datasets/a.png", noisy())
    pack(".", "packs/first")
    model = zoo.get_model("mlp", num_classes=2)
    for run_dir in (None, "out", "."):
        train.fit(model, "packs/first.rec", epochs=1, run_dir=run_dir)
    put("runs/refused/.lock", b"")
    model.save("saved")
    model.export("exports/net.onnx")
    zoo_command("inspect", "packs/first.rec", "--sheet", "cat/sheet.png")
    report = pack(".", "packs/second")
    assert (report.classes, [*report.packs.values()]) == (("cat", "dog"), [6])
    assert report.skipped == [("cat/sheet.png", "it is a contact sheet")]
    assert model.evaluate(".").samples == 6


def test_a_class_may_be_named_like_our_folders():
    class_folders("sports", runs=1, checkpoints=1, tensorboard=1)
    assert pack("sports", "out").classes == ("checkpoints", "runs", "tensorboard")


@pytest.mark.parametrize("source", ["shards", "shards/train-000000.tar"])
def test_a_webdataset_has_its_own_labels_or_those_of_a_table(source):
    shards("cls")
    own = pack(source, "own")
    assert ([*own.packs.values()], own.skipped) == ([6 if source == "shards" else 3], [])
    rows = [f"s{shard}{number}.jpg,{'ab'[number % 2]}\n" for shard in range(2) for number in range(3)]
    assert pack(source, "out", labels=put("labels.csv", "".join(rows).encode())).classes == ("a", "b")


def test_archives_that_look_like_shards_are_questioned_and_those_of_classes_are_not(caplog):
    for name in ("n01440764", "n01443537"):
        tar(f"classes/{name}.tar", {"1.jpg": noisy()})
    pack("classes", "first")
    assert "WebDataset" not in caplog.text
    shards("json")
    pack("shards", "second")
    assert "shards of a WebDataset" in caplog.text


def test_further_labels_do_not_go_unused_without_a_word(caplog, capsys):
    paths = class_folders(".", images=4)
    rows = ["\t".join(map(str, [key, key % 2, *[1] * 6, path])) for key, path in enumerate(paths)]
    pack(put("list.lst", "\n".join(rows).encode()), "out")
    assert re.search("7 labels.*only the first", caplog.text)
    train.fit(zoo.get_model("mlp", num_classes=2), "out.rec", epochs=1)
    assert re.search("7 labels.*only the first", capsys.readouterr().out)


def test_the_row_with_another_number_of_labels_is_named():
    rows = [f"{key}\t1\t{path}" for key, path in enumerate(class_folders(".", images=4))]
    rows[2] = rows[2].replace("\t1", "\t1\t0")
    with pytest.raises(zoo.ZooError, match="line 3 has 2, and most have 1"):
        pack(put("list.lst", "\n".join(rows).encode()), "out")
