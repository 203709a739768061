import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zoo
from tests.support import encoded, noisy, python, write_with_mxnet, zoo_command
from zoo import mx
from zoo.data import Loader, Records
from zoo.data.records import index, scan
from zoo.data.records.recordio import MAGIC, image_record, write_records

# Payloads full of the magic number, aligned and not, force records of several parts.
payloads = st.lists(st.just(struct.pack("<I", MAGIC)) | st.binary(max_size=9)).map(b"".join)
samples = st.lists(st.tuples(st.integers(0, 999), payloads), min_size=1, max_size=8)


def small_set(path="a.rec", count=12, side=8):
    pixels = np.random.default_rng(side).integers(0, 256, (count, side, side, 3), np.uint8)
    return write_with_mxnet(path, [(index % 3, encoded(image)) for index, image in enumerate(pixels)])


@given(samples, st.booleans())
def test_reads_what_mxnet_writes(written, with_index):
    path = write_with_mxnet("a.rec", written)
    if not with_index:
        path.with_suffix(".idx").unlink()
    records = Records(path)
    assert [(records.labels[index], records.encoded(index)) for index in range(len(records))] == written


@given(samples)
def test_writes_the_same_bytes_as_mxnet(written):
    write_records(Path("ours.rec"), written)
    write_with_mxnet("theirs.rec", written)
    for suffix in ("rec", "idx"):
        assert Path(f"ours.{suffix}").read_bytes() == Path(f"theirs.{suffix}").read_bytes()


@given(
    st.lists(st.floats(width=32, allow_nan=False), min_size=2, max_size=5),
    payloads,
    st.integers(0, 2**63 - 1),
)
def test_label_arrays_are_written_as_mxnet_writes_them(labels, image, key):
    theirs = write_with_mxnet("a.rec", [(labels, image)], keys=[key])
    assert image_record(key, labels, image) == theirs.read_bytes()


@pytest.mark.parametrize("seed", range(4))
def test_records_of_any_size_across_the_scanners_runs(seed, monkeypatch):
    monkeypatch.setattr(scan, "_RECORDS_AT_A_TIME", 5)
    generator = np.random.default_rng(seed)
    sizes = generator.choice([0, 3, 40, 300, 5000], 600, p=[0.2, 0.3, 0.3, 0.18, 0.02])
    images = [
        struct.pack("<I", MAGIC) * (n % 50 == 0) + generator.bytes(size) for n, size in enumerate(sizes)
    ]
    records = Records(
        write_with_mxnet("a.rec", [([n, 1, 2] if n % 7 else n, one) for n, one in enumerate(images)])
    )
    assert records.labels.tolist() == list(range(600))
    assert [records.encoded(n) for n in range(600)] == images


def test_several_files_are_one_set():
    for name, count in (("a-1", 2), ("a-2", 3), ("b", 4)):
        small_set(f"{name}.rec", count)
    Path("a-2.idx").unlink()
    assert Records("a-*.rec").labels.tolist() == [0, 1, 0, 1, 2]
    assert Records(["b.rec", "a-*"]).describe(5) == "record 1 of a-1.rec"
    assert sum(len(labels) for _, labels in Loader(["a-1.rec", "b.rec"], 4)) == 6


def test_files_with_different_classes_are_not_mixed():
    for name, classes in (("a", "x\ny\nz"), ("b", "x\nz\ny")):
        small_set(f"{name}.rec")
        Path(f"{name}.classes.txt").write_text(classes)
    with pytest.raises(zoo.ZooError, match="list different classes"):
        Records("*.rec")


@pytest.mark.parametrize("with_index", [True, False])
def test_insightfaces_header_records_are_no_images(with_index):
    images = [([n // 2, 1], encoded(np.full((4, 4), n, np.uint8))) for n in range(4)]
    write_with_mxnet(
        "a.rec", [*images, ([5, 7], b""), ([1, 3], b""), ([3, 5], b"")], keys=[1, 2, 3, 4, 0, 5, 6]
    )
    if not with_index:
        Path("a.idx").unlink()
    batch = next(iter(Loader("a.rec")))
    assert (batch.labels.tolist(), batch.images[:, 0, 0, 0].tolist()) == ([0, 0, 1, 1], [0, 1, 2, 3])
    assert zoo_command("inspect", "a.rec", "--json")["records"] == 4


def test_a_sorted_file_without_an_index_in_a_read_only_folder(monkeypatch):
    monkeypatch.setattr(index, "_CACHE_FROM_BYTES", 0)
    Path("data").mkdir()
    write_with_mxnet("data/a.rec", [(n // 100, encoded(np.zeros((2, 2), np.uint8))) for n in range(1000)])
    Path("data/a.idx").unlink()
    Path("data").chmod(0o555)
    assert len(set(next(iter(Loader("data/a.rec", 100, shuffle=True))).labels)) == 10
    assert [path.name for path in Path("data").iterdir()] == ["a.rec"]  # Root could have written.


def test_offsets_past_4_gb():
    image, filler = encoded(np.full((2, 2), 7, np.uint8)), (1 << 29) - 4
    with Path("a.rec").open("wb") as file, Path("a.idx").open("w") as index:
        for key in range(9):  # Sparse, so it takes no disk.
            index.write(f"{key}\t{file.tell()}\n")
            file.write(struct.pack("<IIIfQQ", MAGIC, filler, 0, 0, key, 0))
            file.seek(filler - 24, os.SEEK_CUR)
        index.write(f"9\t{file.tell()}\n")
        assert file.tell() > 1 << 32
        file.write(image_record(9, [3], image))
    for records in (Records("a.rec"), Records("a.rec")):  # The second comes from the cache.
        assert (len(records), records.labels[9], records.encoded(9)) == (10, 3, image)
    assert zoo_command("inspect", "a.rec", "--keys", 9, "--json")["good"] == 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP"])
def test_a_huge_image_is_refused_from_its_header(kind):
    content = bytearray(encoded(np.zeros((8, 8, 3), np.uint8), kind))
    if kind == "JPEG":
        struct.pack_into(">HH", content, content.index(b"\xff\xc0") + 5, 12_000, 12_000)
    elif kind == "PNG":
        struct.pack_into(">II", content, 16, 12_000, 12_000)
        struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    else:
        struct.pack_into("<II", content, 18, 12_000, 12_000)
    result = python("-m", "zoo", "inspect", write_with_mxnet("a.rec", [(0, bytes(content))]))
    assert "12000x12000, is empty or above 100,000,000 pixels" in result.stdout  # Not: cut short
    assert (result.returncode, result.stderr) == (1, "")


def test_a_label_array_counts_by_its_first_value():
    records = Records(write_with_mxnet("a.rec", [([4, 9], b"image"), ([2], b"other")]))
    assert (records.labels.tolist(), records.encoded(0)) == ([4, 2], b"image")


def test_the_prefix_or_the_index_names_the_file_too():
    small_set()
    assert len(Records("a")) == len(Records("a.idx")) == 12


@pytest.mark.parametrize("with_index", [True, False])
def test_a_truncated_file_is_refused(with_index):
    path = small_set()
    os.truncate(path, path.stat().st_size - 100)
    if not with_index:
        Path("a.idx").unlink()
    with pytest.raises(zoo.ZooError, match=r"a\.rec is damaged after 11 records"):
        Records(path)


def test_another_sets_index_is_refused():
    small_set("a.rec")
    small_set("b.rec", side=9)
    Path("b.idx").replace("a.idx")
    with pytest.raises(zoo.ZooError, match=r"a\.idx does not match"):
        Records("a.rec")


def test_a_shortened_index_selects_records_and_says_so(caplog):
    small_set()
    Path("a.idx").write_text("\r\n".join(Path("a.idx").read_text().splitlines()[1::3]), "utf-8-sig")
    assert Records("a.rec").labels.tolist() == [1] * 4
    assert "lists 4 of the 12 records" in caplog.text


@pytest.mark.parametrize("label", [-1, 0.5, float("nan")])
def test_a_label_that_is_no_class_is_named(label):
    with pytest.raises(zoo.ZooError, match=r"label of record 70 of a\.rec"):
        Records(write_with_mxnet("a.rec", [(0, b""), (label, b"")], keys=[30, 70]))


@pytest.mark.parametrize(
    "damage", [lambda jpeg: jpeg[: len(jpeg) // 2], lambda jpeg: b"", lambda jpeg: b"text"]
)
def test_an_undecodable_image_is_named(damage):
    jpeg = encoded(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), "JPEG")
    path = write_with_mxnet("a.rec", [(0, jpeg), (0, damage(jpeg))], keys=[5, 9])
    with pytest.raises(zoo.ZooError, match=r"Cannot decode record 9 of a\.rec"):
        list(Loader(path, shape=(3, 32, 32)))


@pytest.mark.parametrize("name", ["a.rec", "a.idx"])
def test_random_damage_gives_batches_or_a_zoo_error(name):
    generator, outcomes = np.random.default_rng(0), set()
    kinds = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP")
    write_with_mxnet("a.rec", [(0, noisy(0, (4, 4, 3), kind)) for kind in kinds])
    whole = Path(name).read_bytes()
    for _ in range(int(os.environ.get("DAMAGE_TRIALS", 150))):
        content, start = bytearray(whole), generator.integers(len(whole))
        garbage = [generator.bytes(4), b"\xff" * 4, struct.pack("<I", MAGIC), b"9" * 30, b""][
            generator.integers(5)
        ]
        content[start : start + generator.choice([len(garbage), len(garbage), 1, len(whole)])] = garbage
        Path(name).write_bytes(content)
        try:
            outcome = next(iter(Loader("a.rec", shape=(3, 2, 2)))).images.shape[1:]
        except zoo.ZooError as error:
            outcome = "a.rec" in str(error) and "refused"
        outcomes.add(outcome)
        zoo_command("inspect", "a.rec", code=int(outcome == "refused"))
    assert outcomes == {(2, 2, 3), "refused"}


def test_a_large_files_index_is_kept_until_the_file_changes(monkeypatch):
    monkeypatch.setattr(index, "_CACHE_FROM_BYTES", 0)
    expected = Records(small_set()).labels
    with monkeypatch.context() as patch:
        patch.setattr(index, "scan", None)
        assert np.array_equal(Records("a.rec").labels, expected)
    assert len(Records(small_set(count=5))) == 5


def test_pixels_match_mxnets_own_iterator(photographs):
    iterator = mx.io.ImageRecordIter(path_imgrec=str(photographs), data_shape=(3, 448, 448), batch_size=16)
    theirs = next(iterator)
    ours = next(
        iter(Loader(photographs, 16, shape=(3, 448, 448), preprocess=zoo.Preprocess(crop_fraction=448 / 480)))
    )
    assert np.array_equal(ours.labels, theirs.label[0].asnumpy())
    errors = np.abs(ours.images.transpose(0, 3, 1, 2) - theirs.data[0].asnumpy()).mean(axis=(1, 2, 3))
    assert np.median(errors) < 0.5  # The two round some odd margins differently, by one pixel.
