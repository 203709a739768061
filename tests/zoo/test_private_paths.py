"""Nothing that people hand on holds their folders or their name."""

import csv
import io
import re
import sys
import zipfile
import zlib
from pathlib import Path

import pytest

import zoo
from tests.support import REPOSITORY, class_folders, put, train_command, zoo_command
from zoo.model.targets import SUFFIXES
from zoo.system.private_paths import FileNames, without_folders

USER = "j doe"
PROTOTXT = b"""
layer { name: "data" type: "Input" top: "data" input_param { shape { dim: 1 dim: 3 dim: 16 dim: 16 } } }
layer { name: "a" type: "Convolution" bottom: "data" top: "a"
        convolution_param { num_output: 4 kernel_size: 3 } }
layer { name: "pool" type: "Pooling" bottom: "a" top: "pool"
        pooling_param { pool: AVE global_pooling: true } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc" inner_product_param { num_output: 2 } }
"""


@pytest.fixture
def pets(tmp_path, monkeypatch):
    """A folder of images in the user's home, with a damaged one and a copy. The outputs lie elsewhere."""
    home = tmp_path / "home" / USER
    monkeypatch.setenv("HOME", str(home))
    images = class_folders(home / "my pets", cat=6, dog=6)
    put(home / "my pets/dog/copy.jpg", next(iter(images.values())))
    put(home / "my pets/dog/bad.jpg", b"text")
    Path("out").mkdir()
    return home / "my pets"


def contents_of(name, content):
    """A file's bytes, and those of each member if it is a zip archive."""
    yield name, content
    if content.startswith(b"PK\3\4"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if archive.comment:
                yield f"{name}'s comment", zlib.decompress(archive.comment.partition(b" ")[2])
            for member in archive.namelist():
                yield from contents_of(f"{name}/{member}", archive.read(member))


def leaks_in(folder):
    secrets = USER, Path.cwd().name, str(REPOSITORY), sys.prefix, "site-packages"
    pattern = re.compile("|".join(map(re.escape, secrets)).encode())
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    assert files
    parts = (part for path in files for part in contents_of(str(path), path.read_bytes()))
    return {name: found[0] for name, content in parts if (found := pattern.search(content))}


def files_in(table):
    return [row["file"] for row in csv.DictReader(Path(table).read_text("utf-8-sig").splitlines())]


@pytest.mark.thorough
def test_no_output_holds_a_path_or_the_users_name(pets):
    definition, run = put(pets.parent / "mine.prototxt", PROTOTXT), pets.parent / "run"
    settings = f"model.prototxt='{definition}'", "data=folder", f"data.root='{pets}'", "data.size=16"
    train_command("model=shufflenet_v2", *settings, "epochs=1", "batch_size=4", run_dir=run)
    zoo_command("convert", run, "-o", "out/best")
    model = zoo.get_model("shufflenet_v2", prototxt=definition, num_classes=2, input_shape=(3, 16, 16))
    model.classes = "cat", "dog"
    model.save("out/saved")
    for suffix in SUFFIXES:
        model.export(f"out/net{suffix}")
    model.export("out/int8.onnx", int8=sorted(pets.glob("cat/*")) * 4, int8_budget=100)

    paths = [*sorted(pets.glob("*/*")), pets / "cat/gone.jpg"]
    rows = [f"{path},{path.parent.name}\n" for path in paths] + [f"{paths[0]}\n"]
    table = put(pets.parent / "list.csv", "".join(["file,label\n", *rows]).encode())
    zoo_command("pack", pets, "-o", "out/folder")
    zoo_command("pack", table, "-o", "out/table")
    sources = {"folder": pets, "table": table, "pack": Path("out/table.rec").absolute()}
    sources["pair"] = paths[:-1], [path.parent.name for path in paths[:-1]]
    for name, data in sources.items():
        model.evaluate(data, csv=f"out/{name}.csv", report=f"out/{name}.html")
    zoo_command("evaluate", run, "--csv", "out/run.csv", "--report", "out/run.html")
    zoo_command("evaluate", "out/saved", pets, "--confusion", "out/confusion.csv")
    zoo_command("predict", "out/saved", pets, "--csv", "out/guesses.csv", "--sheet", "out/sheet.png", code=1)
    assert leaks_in("out") == {}
    assert "dog/bad.jpg" in Path("out/folder.html").read_text()
    assert files_in("out/guesses.csv")[0] == files_in("out/folder.csv")[0] == "cat/0.jpg"


def test_an_evaluation_reads_its_own_csv_wherever_that_lies(pets):
    model = zoo.get_model("mlp", num_classes=2, seed=0)
    model.classes = "cat", "dog"
    beside = pets.parent / "results/each.csv"
    beside.parent.mkdir()
    scores = model.evaluate(pets, csv=beside).class_scores()
    assert files_in(beside)[0] == "../my pets/cat/0.jpg"
    assert model.evaluate(beside).class_scores() == scores
    model.evaluate(pets, csv="out/each.csv", report="out/page.html")
    assert leaks_in("out") == {}
    with pytest.raises(zoo.ZooError, match="Pass --root FOLDER"):
        model.evaluate("out/each.csv")
    assert model.evaluate("out/each.csv", root=pets).class_scores() == scores


def test_images_from_all_over_the_machine_lose_the_home_folder(pets):
    name_of = FileNames(Path.cwd(), Path("out"))
    assert name_of(str(pets / "cat/0.jpg")) == "0.jpg"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("record 3 of {pets}/a.rec", "record 3 of a.rec"),
        ("cat/1.jpg in {pets} and 2 more", "cat/1.jpg in my pets and 2 more"),
        ("/Users/kim/x/1.jpg: no such file", "1.jpg: no such file"),
        (r"C:\Users\kim\1.jpg", "1.jpg"),
        ("hf-hub:timm/resnet18, 1 / 2", "hf-hub:timm/resnet18, 1 / 2"),
    ],
)
def test_a_text_loses_only_its_folders(pets, text, shown):
    assert without_folders(text.format(pets=pets)) == shown
