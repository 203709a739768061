import gzip
import io
import json
import os
import shutil
import signal
import struct
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

import zoo
from tests.support import class_folders, encoded, noisy, put, python, read_with_mxnet, zoo_command
from zoo import mx
from zoo.card import imagenet
from zoo.data import Loader, Records, pack
from zoo.data.decode.pictures import open_picture
from zoo.data.records import mnist

SYNSETS = list(imagenet.names_by_synset())


def by_class(prefix):
    """{image bytes: class name}"""
    classes = Path(f"{prefix}.classes.txt").read_text().splitlines()
    return {image: classes[int(label)] for label, image in read_with_mxnet(f"{prefix}.rec").values()}


def expected(files):
    return {content: path.parent.name for path, content in files.items()}


def tar_of(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(str(name))
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def mxnet_batch(path, count, side):
    batch = next(mx.io.ImageRecordIter(path_imgrec=path, data_shape=(3, side, side), batch_size=count))
    return batch.data[0].asnumpy().transpose(0, 2, 3, 1), batch.label[0].asnumpy()


def test_bad_files_are_named_and_strict_mode_writes_nothing():
    files = class_folders("images", a=10, b=10)
    for name, content in {"half": noisy()[:700], "empty": b"", "text": b"hello"}.items():
        put(f"images/a/{name}.jpg", content)
    for options, code in ((["--strict"], 1), ([], 0)):
        assert [path.name for path in Path().iterdir()] == ["images"]
        result = python("-m", "zoo", "pack", "images", "-o", "out", *options)
        assert result.returncode == code
        for line in (
            "half.jpg: the JPEG is cut short",
            "empty.jpg: it is empty",
            "text.jpg: it is not a JPEG",
        ):
            assert f"Skipped a/{line}" in result.stderr
    assert by_class("out") == expected(files)
    assert len(json.loads(Path("out.pack.json").read_text())["skipped"]) == 3


def test_a_jpeg_with_a_hole_is_skipped_and_one_with_stray_bytes_is_not():
    jpeg = noisy(shape=(64, 64, 3))
    put("images/a/hole.jpg", jpeg[:1000] + jpeg[-500:])
    put("images/b/stray.jpg", jpeg[:20] + b"\0\0" + jpeg[20:])
    assert pack("images", "out", resize=32).skipped == [("a/hole.jpg", "part of the JPEG is damaged")]


def test_any_names_pack_and_clutter_is_passed_over():
    files = {
        put(name, noisy(n)): noisy(n) for n, name in enumerate(["images/猫/a b.JPG", "images/sea lion/é"])
    }
    for name in (
        ".DS_Store",
        "猫/._a.jpg",
        "猫/Thumbs.db",
        "猫/a b.xml",
        "__MACOSX/猫/a.jpg",
        ".git/x",
        "LICENSE",
    ):
        put(f"images/{name}", b"clutter")
    report = pack("images", "out", strict=True)
    assert (by_class("out"), report.passed_over.total()) == (expected(files), 7)
    assert sorted(Path("out.sources.txt").read_text().splitlines()) == ["1\tsea lion/é", "2\t猫/a b.JPG"]


def test_odd_entries_are_reported_and_never_block():
    class_folders("images", a=1, b=1)
    put("images/loose.jpg", noisy())
    put("images/a/phone.heic", b"....ftypheic")
    put(os.fsdecode(b"images/b/caf\xe9.jpg"), noisy())
    os.mkfifo("images/a/pipe.jpg")
    Path("images/a/gone.jpg").symlink_to("nowhere")
    Path("images/a/loop").symlink_to("..")
    report = pack("images", "out")
    assert {Path(name).stem for name, _ in report.skipped} == {"loose", "phone", "pipe", "gone", "loop"}
    assert report.packs == {Path("out"): 3}


@pytest.mark.parametrize("options", [{}, {"resize": 16}, {"quality": 90}])
def test_one_red_in_every_format_here_and_in_mxnet(options):
    red = Image.new("RGB", (32, 32), (255, 0, 0))
    deep = np.tile(np.array([0, 0, 0xFFFF], np.uint16), (32, 32, 1))
    files = [encoded(red, kind) for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")]
    files += [encoded(red, "JPEG", progressive=True), encoded(red.convert("CMYK"), "JPEG")]
    files += [
        encoded(red.convert("P")),
        encoded(red.convert("RGBA")),
        cv2.imencode(".png", deep)[1].tobytes(),
    ]
    for number, content in enumerate(files):
        put(f"images/red/{number}.JPEG", content)
    pack("images", "out", strict=True, **options)
    for images in (next(iter(Loader("out.rec"))).images, mxnet_batch("out.rec", len(files), 16)[0]):
        assert len(images) == len(files)
        assert np.abs(images - np.array([255, 0, 0])).max() <= 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("options", [{}, {"resize": 16}, {"original": True}])
def test_exif_rotation_is_alike_through_pack_and_predict(kind, options):
    exif, white_left = Image.Exif(), np.zeros((32, 48), np.uint8)
    exif[0x0112], white_left[:, :24] = 6, 255
    path = put("images/a/x.jpg", encoded(white_left, kind, exif=exif))
    pack("images", "out", **options)
    model = zoo.get_model("mlp", input_shape=(1, 16, 16))
    images = next(iter(Loader("out.rec", shape=model.input_shape))).images
    for image in (images[0], *([] if "original" in options else mxnet_batch("out.rec", 1, 16)[0])):
        assert image[:7].min() > 240 > 15 > image[9:].max()
    packed, direct = ([one.probability for one in model.predict([image])[0]] for image in (images[0], path))
    assert packed == pytest.approx(direct, abs=0.01)


def test_resizing_agrees_with_pillow_and_never_enlarges(reference_data):
    paths = sorted((reference_data / "imagenet/images").iterdir())[::10]
    Path("a.lst").write_text("".join(f"{n}\t0\t{path}\n" for n, path in enumerate(paths)))
    for side in (100, 350):
        pack("a.lst", "out", resize=side, force=True)
        for key, (_, content) in read_with_mxnet("out.rec").items():
            source, ours = Image.open(paths[key]), Image.open(io.BytesIO(content))
            assert min(ours.size) == min(side, *source.size)
            assert (content == paths[key].read_bytes()) == (min(source.size) <= side)
            assert ours.width / ours.height == pytest.approx(source.width / source.height, abs=0.02)
            theirs = source.convert("L").resize(ours.size, Image.BILINEAR)
            assert np.abs(np.asarray(ours.convert("L"), float) - theirs).mean() < 6


def test_validation_without_a_class_keeps_the_numbers():
    class_folders("set/train", a=2, b=2, c=2)
    class_folders("set/val", a=1, c=1)
    shutil.copytree("set/val", "elsewhere")
    pack("set", "both")
    pack("set/val", "beside")
    pack("elsewhere", "by_pack", classes="both_train.rec")
    pack(
        "elsewhere",
        "by_text",
        classes=put("names.txt", "a\r\nb\r\nc\r\n".encode("utf-16")),
        encoding="utf-16",
    )
    for prefix in ("both_val", "beside", "by_pack", "by_text"):
        assert (sorted(Records(prefix).labels), Records(prefix).classes) == ([0, 2], ("a", "b", "c"))
    class_folders("set/val", d=1)
    with pytest.raises(zoo.ZooError, match=r"not among those of the training set in set.*: d\."):
        pack("set", "again")


@pytest.mark.parametrize(
    ("folders", "packs"),
    [
        (["PetImages/cat", "PetImages/dog"], {"out": ["cat", "dog"]}),
        (["bus", "train"], {"out": ["bus", "train"]}),
        (["bus/2020", "train/2020"], {"out": ["bus", "train"]}),
        (["train/a", "train/b", "samples"], {"out": ["a", "b"]}),
        (["train2017/a", "train2017/b", "eval/b"], {"out_train": ["a", "b"], "out_val": ["a", "b"]}),
        (["bullet_train", "test_tube", "x"], {"out": ["bullet_train", "test_tube", "x"]}),
        (["10", "9", "2"], {"out": ["2", "9", "10"]}),
        (["train/a", "train/b", "test/a"], {"out": ["a", "b"]}),
        (
            ["x/Train/Train/a", "x/Train/Train/b", "x/valid/b"],
            {"out_train": ["a", "b"], "out_val": ["a", "b"]},
        ),
    ],
)
def test_the_classes_are_found_in_usual_layouts(folders, packs):
    class_folders("images", **dict.fromkeys(folders, 2))
    assert {str(prefix): list(Records(prefix).classes) for prefix in pack("images", "out").packs} == packs


def test_a_split_is_stratified_and_hardly_moves_when_images_are_added():
    files = class_folders("images", a=100, b=20, c=2, d=1)
    pack("images", "out", val_fraction=0.2)
    train, val = by_class("out_train"), by_class("out_val")
    assert (train | val, len(train) + len(val)) == (expected(files), len(files))
    assert sorted(val.values()) == ["a"] * 20 + ["b"] * 4 + ["c"]
    assert list(train.values()) != sorted(train.values())
    class_folders("images", a=105)
    pack("images", "out", val_fraction=0.2, force=True)
    assert len(set(by_class("out_val")) & set(train)) <= 2


def test_shards_are_one_set_and_the_same_for_any_number_of_workers():
    class_folders("images", a=30, b=21)
    pack("images", "whole", workers=1, resize=16)
    pack("images", "out", workers=3, resize=16, shards=4)
    shards = sorted(Path().glob("out-*.rec"))
    assert b"".join(path.read_bytes() for path in shards) == Path("whole.rec").read_bytes()
    assert [len(read_with_mxnet(path)) for path in shards] == [13, 13, 13, 12]
    assert np.array_equal(Records("out").labels, mxnet_batch("whole.rec", 51, 16)[1])
    shards[2].unlink()
    with pytest.raises(zoo.ZooError, match="lacks 1 of its 4 shards"):
        Records("out")
    with pytest.raises(zoo.ZooError, match="--force"):
        pack("images", "out")
    pack("images", "out", force=True)
    assert not list(Path().glob("out-*"))


def test_a_pack_cut_between_two_records_is_refused():
    class_folders("images", a=3, b=3)
    pack("images", "out")
    os.truncate("out.rec", int(Path("out.idx").read_text().split()[-1]))
    Path("out.idx").unlink()
    with pytest.raises(zoo.ZooError, match="but was packed with"):
        Records("out.rec")


def test_a_killed_pack_leaves_the_old_one_whole():
    files = class_folders("images", a=2)
    pack("images", "out")
    Path("long.lst").write_text("".join(f"{n}\t0\timages/a/0.jpg\n" for n in range(30_000)))
    process = subprocess.Popen([sys.executable, "-m", "zoo", "pack", "long.lst", "-o", "out", "--force"])
    while process.poll() is None and not list(Path().glob(".out.partial/files/out.rec")):
        time.sleep(0.01)
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(zoo.ZooError, match="Another process is packing"):
        pack("images", "out", force=True)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert by_class("out") == expected(files)
    pack("images", "out", force=True)
    assert not list(Path().glob(".*"))


def test_a_full_disk_leaves_nothing():
    class_folders("images", a=40)
    script = (
        "import resource, zoo.cli; resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000)); zoo.cli.main()"
    )
    result = python("-c", script, "pack", "images", "-o", "out")
    assert result.stderr.startswith("Error: Cannot write out: File too large.")
    assert [path.name for path in Path().iterdir()] == ["images"]


def test_idx_files_keep_their_pixels():
    report = pack(mnist.SAMPLE_FOLDER, "digits")
    assert list(report.packs.values()) == [5000, 1000]
    images, labels = (
        np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8)
        for path in mnist.find_files(mnist.SAMPLE_FOLDER)[2:]
    )
    pack(put("x.bin", images.tobytes()), "one", labels=put("y.bin", labels.tobytes()))
    theirs = mxnet_batch("one.rec", 1000, 28)
    assert np.array_equal(theirs[0][..., 0].ravel(), images[16:])
    assert np.array_equal(theirs[1], labels[8:])
    assert list(read_with_mxnet("one.rec").values()) == list(read_with_mxnet("digits_val.rec").values())


@pytest.fixture
def tar_of_tars():
    inner = {
        f"{name}.tar": tar_of({f"{name}_{n}.JPEG": noisy(n, (500, 600)) for n in range(2)})
        for name in SYNSETS[2::-1]
    }
    return put("ILSVRC2012_img_train.tar", tar_of(inner))


def test_imagenets_tar_of_tars(tar_of_tars):
    pack(tar_of_tars, "train")
    records = Records("train")
    assert (records.classes, sorted(records.labels)) == (tuple(SYNSETS[:3]), [0, 0, 1, 1, 2, 2])
    assert records.picture(0).size == (576, 480)
    pack(tar_of_tars, "whole", original=True)
    assert set(by_class("whole")) == {noisy(n, (500, 600)) for n in range(2)}


@pytest.mark.parametrize("place", ["in a file", "between two archives", "at a header"])
def test_a_damaged_tar_is_refused(tar_of_tars, place):
    with tarfile.open(tar_of_tars) as archive:
        second = archive.getmembers()[1]
    whole = tar_of_tars.read_bytes()
    damaged = {
        "in a file": whole[: second.offset + 9000],
        "between two archives": whole[: second.offset],
        "at a header": whole[: second.offset_data] + b"?" + whole[second.offset_data + 1 :],
    }
    with pytest.raises(zoo.ZooError, match=r"train\.tar is cut short, damaged"):
        pack(put(tar_of_tars, damaged[place]), "train")


# The first five validation images, as the devkit and as Caffe's val.txt number them
DEVKIT, USUAL = [490, 361, 171, 822, 297], [65, 970, 230, 809, 516]
STEMS = [f"ILSVRC2012_val_{n:08}" for n in range(1, 6)]
GROUND_TRUTH = "".join(f"{number}\n" for number in DEVKIT).encode()
LABEL_FILES = {
    "ILSVRC2012_validation_ground_truth.txt": GROUND_TRUTH,
    "devkit.tar.gz": gzip.compress(tar_of({"d/data/ILSVRC2012_validation_ground_truth.txt": GROUND_TRUTH})),
    "val.txt": "".join(f"{stem}.JPEG {n}\n" for stem, n in zip(STEMS, USUAL, strict=True)).encode(),
    "synsets.txt": "".join(f"{SYNSETS[n]}\r\n" for n in USUAL).encode(),
    "LOC_val_solution.csv": b"ImageId,PredictionString\nILSVRC2012_val_00048981,n03995372 85 1 499 272 \n"
    + "".join(
        f"{s},{SYNSETS[n]} 1 2 3 4 {SYNSETS[n]} 5 6 7 8 \n" for s, n in zip(STEMS, USUAL, strict=True)
    ).encode(),
}


@pytest.fixture
def flat_val():
    return put(
        "val.tar", tar_of({f"{stem}.JPEG": put(f"val/{stem}.JPEG", noisy()).read_bytes() for stem in STEMS})
    )


@pytest.mark.parametrize("name", LABEL_FILES)
def test_imagenets_validation_labels_in_each_form(name, flat_val):
    for source in ("val", flat_val):
        pack(source, "out", labels=put(name, LABEL_FILES[name]), shuffle=False, force=True)
        assert (Records("out").labels.tolist(), Records("out").classes) == (USUAL, tuple(SYNSETS))


def test_a_flat_folder_without_sure_labels_is_refused(flat_val):
    with pytest.raises(zoo.ZooError, match=r"val has no class folders.*--labels.*devkit"):
        pack("val", "out")
    with pytest.raises(zoo.ZooError, match="two orders that count from 1"):
        pack("val", "out", labels=put("renamed.txt", GROUND_TRUTH))
    with pytest.raises(zoo.ZooError, match="has 4 labels"):
        pack("val", "out", labels=put("short.txt", b"0\n1\n2\n3\n"))


def test_flat_sets_with_one_file_of_labels():
    for name in ("train/1", "train/2", "train/3", "val/4", "test/1"):
        put(f"set/{name}.png", noisy())
    with pytest.raises(zoo.ZooError, match="train has no class folders"):
        pack("set", "out")
    report = pack("set", "out", labels=put("a.csv", b"id,label\n1,11\n2,2\n3,-1\n4,10\n5,2\n"), shuffle=False)
    assert [Records(prefix).labels.tolist() for prefix in report.packs] == [[11, 2], [10]]
    assert [name for name, _ in report.skipped] == ["1 labels in a.csv", "train/3.png"]
    Path("set/test/1.png").rename("set/val/1.png")
    with pytest.raises(zoo.ZooError, match=r"fits both train/1\.png and val/1\.png"):
        pack("set", "again", labels="a.csv")


def test_folders_of_other_files_are_no_classes():
    class_folders("food/images", pie=1, soup=1)
    put("food/meta/classes.txt", b"")
    for _ in range(2):
        assert pack("food", "food/images/packs/out", force=True).classes == ("pie", "soup")


def test_class_names_written_by_hand_are_kept():
    class_folders("images", a=1)
    put("out.classes.txt", b"cat\ndog\n")
    for force in (False, True):
        pack(put("a.csv", b"images/a/0.jpg,1"), "out", force=force)
        assert Records("out").classes == ("cat", "dog")


def test_pixels_that_other_loaders_lose():
    drawing = np.zeros((8, 8, 4), np.uint8)
    drawing[:4, :, 3] = 255
    exif = b"Exif\0\0II*\0" + struct.pack(
        "<IHHHIIHHIII", 8, 2, 0x112, 3, 1, 6, 0x128, 2, 2, 65, 0
    )  # Text for a number
    put("images/a/0.png", encoded(drawing))
    put("images/a/1.jpg", encoded(255 - drawing[..., 3].T, "JPEG", exif=exif))
    put("images/a/2.tif", encoded(np.ones((8, 8), np.float32), "TIFF"))
    assert "32-bit" in pack("images", "out").skipped[0][1]
    images = next(iter(Loader("out"))).images
    assert (len(images), images[:, :4].max() < 9, images[:, 4:].min() > 245) == (2, True, True)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_agrees_with_pillow(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = noisy(format="PNG", exif=exif)
    assert np.array_equal(
        open_picture(content).pixels(3), ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    )


def test_class_folders_and_a_flat_validation_folder_together():
    class_folders("set/train", cat=1, dog=1)
    class_folders("set", val=3)
    report = pack("set", "out", labels=put("val.csv", b"id,breed\n0,dog\n1,cat\n"))
    assert (Records("out_val").labels.tolist(), report.skipped) == (
        [1, 0],
        [("val/2.jpg", "in val.csv it has no label")],
    )


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("missing", {}, "There is no missing"),
        ("images/empty", {}, "no images in"),
        ("images/a/0.jpg", {}, "is one image"),
        ("images", {"resise": 3}, "Did you mean resize"),
        ("images", {"original": True, "resize": 9}, "Leave out --resize"),
        ("images", {"quality": 101}, "--quality"),
        ("images", {"val_fraction": 20}, "share below 1"),
        ("images", {"shards": 5}, "Lower --shards"),
        ("images", {"classes": "missing.rec"}, "no class names"),
    ],
)
def test_bad_arguments(source, options, message):
    class_folders("images", a=2)
    Path("images/empty").mkdir()
    with pytest.raises(zoo.ZooError, match=message):
        pack(source, "out", **options)
    assert [path.name for path in Path().iterdir()] == ["images"]


def test_the_command_reports_in_words_and_in_json():
    class_folders("my images", a=5, b=5)
    output = zoo_command("pack", "my images", "-o", "my packs/out.rec", "--val-fraction", 0.2, "--shards", 2)
    assert "Wrote my packs/out_train (2 shards): 8 images in 2 classes" in output
    assert "'data.train=my packs/out_train' 'data.val=my packs/out_val'" in output
    assert zoo_command("pack", "my images", "-o", "x", "--json")["packs"] == [{"prefix": "x", "records": 10}]
