import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import zoo
from tests.support import class_folders, encoded, noisy, write_with_mxnet, zoo_command
from zoo.data import pack


@pytest.fixture
def offsets():
    write_with_mxnet(
        "a.rec", [(n % 2, noisy(n, (10 + n, 40, 3))) for n in range(5)], keys=[50, 51, 52, 53, 54]
    )
    return [int(offset) for offset in Path("a.idx").read_text().split()[1::2]]


def bad_keys(summary):
    return [one["key"] for one in summary["bad"]]


def test_counts_balance_and_sizes(offsets):
    Path("a.classes.txt").write_text("cat\ndog\nfox\n")
    summary = zoo_command("inspect", "a.rec", "--json")
    assert [(one["name"], one["records"]) for one in summary["classes"]] == [
        ("cat", 3),
        ("dog", 2),
        ("fox", 0),
    ]
    assert (summary["records"], summary["height"]) == (5, {"min": 10, "median": 12, "max": 14})
    assert "0 to 3, median 2" in zoo_command("inspect", "a.rec")


def test_bad_images_and_labels_are_named_by_key():
    samples = [(0, noisy()), (0, noisy()[:700]), (0.5, noisy()), (float("nan"), noisy()), (2, noisy())]
    write_with_mxnet("a.rec", samples, keys=[9, 8, 7, 6, 5])
    Path("a.classes.txt").write_text("cat\ndog\n")
    assert bad_keys(zoo_command("inspect", "a.rec", "--json", code=1)) == [8, 7, 6, 5]
    assert "record 8 of a.rec: the JPEG is cut short" in zoo_command("inspect", "a.rec", code=1)


def test_records_around_damage_are_found_and_can_be_rescued(offsets):
    with Path("a.rec").open("r+b") as file:
        file.seek(offsets[1])
        file.write(b"oops")
    os.truncate("a.rec", offsets[3] + 50)
    summary = zoo_command("inspect", "a.rec", "--json", "--unpack", "saved", code=1)
    assert (bad_keys(summary), summary["good"], len(summary["problems"])) == ([51, 53, 54], 2, 2)
    assert Path("saved/0/52.jpg").read_bytes() == noisy(2, (12, 40, 3))


def test_a_wrong_length_loses_only_its_own_record(offsets):
    with Path("a.rec").open("r+b") as file:
        file.seek(offsets[1] + 4)
        file.write((offsets[3] - offsets[1] + 100).to_bytes(4, "little"))
    summary = zoo_command("inspect", "a.rec", "--json", code=1)
    assert (bad_keys(summary), summary["good"], len(summary["problems"])) == ([51], 4, 1)


def test_a_foreign_index_is_a_problem_but_the_records_are_checked(offsets):
    Path("a.idx").write_text("0\t12\n")
    summary = zoo_command("inspect", "a.rec", "--json", code=1)
    assert summary["good"] == 5
    assert "a.idx does not match" in summary["problems"][0]


def test_unpacking_gives_back_the_files():
    files = class_folders("images", a=3, b=2)
    pack("images", "out", shards=2)
    zoo_command("inspect", "out", "--unpack", "back")
    back = {(path.parent.name, path.read_bytes()) for path in Path("back").glob("*/*.jpg")}
    assert back == {(path.parent.name, content) for path, content in files.items()}
    with pytest.raises(zoo.ZooError, match="not empty"):
        zoo_command("inspect", "out", "--unpack", "back")


def test_class_names_cannot_lead_out_of_the_folder(offsets):
    Path("a.classes.txt").write_text("../up\n..\\up\n")
    zoo_command("inspect", "a.rec", "--unpack", "out/here", "--keys", "50,51")
    assert sorted(map(str, Path("out").rglob("*.jpg"))) == [
        "out/here/_._up/50.jpg",
        "out/here/_._up_1/51.jpg",
    ]


def test_the_sheet_shows_the_images_in_order():
    colours = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    write_with_mxnet("a.rec", [(0, encoded(Image.new("RGB", (9, 9), colour))) for colour in colours])
    zoo_command("inspect", "a.rec", "--sheet", "sheet.png")
    pixels = np.asarray(Image.open("sheet.png"))
    assert [tuple(pixels[80, pixels.shape[1] * n // 6]) for n in (1, 3, 5)] == colours
    assert pixels[172:].min() < 100  # The captions
