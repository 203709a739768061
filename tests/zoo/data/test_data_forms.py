"""The same images, as people hold them. Each form is written by the library that it belongs to."""

import io
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import webdataset
from PIL import Image

import train
import zoo
from tests.support import (
    class_folders,
    encoded,
    largest_difference,
    noisy,
    put,
    python,
    read_with_mxnet,
    train_command,
    zoo_command,
)
from zoo.data import Loader, Records, pack
from zoo.data.datasets import open_dataset
from zoo.data.records import cifar

NAMES = ["ant", "bee", "cat"]


@pytest.fixture
def files(digits):
    """30 digits in a folder of classes, as {path: class name} in the folder's order."""
    chosen = {name: digits[0][digits[1] == label][:10, ..., 0] for label, name in enumerate(NAMES)}
    return {
        str(put(f"folder/{name}/{number}.png", encoded(image))): name
        for name, images in chosen.items()
        for number, image in enumerate(images)
    }


def write_shards(samples, pattern="shards/train-%03d.tar", size=12):
    Path(pattern).parent.mkdir(exist_ok=True)
    with webdataset.ShardWriter(pattern, maxcount=size, verbose=0) as writer:
        for number, sample in enumerate(samples):
            writer.write({"__key__": f"{number:06d}", **sample})
    return str(Path(pattern).parent)


def hub_set(files):
    import datasets

    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=NAMES)})
    images = [{"bytes": Path(path).read_bytes(), "path": Path(path).name} for path in files]
    return datasets.Dataset.from_dict({"image": images, "label": list(files.values())}, features)


def as_parquet(files):
    hub_set(files).to_parquet("set.parquet")
    return "set.parquet"


def as_image_folder(_files):
    import torchvision

    return torchvision.datasets.ImageFolder("folder")


def as_table(files):
    pd.DataFrame({"path": list(files), "label": list(files.values())}).to_csv("table.csv", index=False)
    return "table.csv"


FORMS = {
    "frame": lambda files: pd.DataFrame({"File Name": list(files), "label": pd.Categorical(files.values())}),
    "table": as_table,
    "torchvision": as_image_folder,
    "datasets": hub_set,
    "parquet": as_parquet,
    "webdataset": lambda files: write_shards(
        {"png": Path(path).read_bytes(), "json": {"label": name}} for path, name in files.items()
    ),
    "items": lambda files: [(Image.open(path).copy(), name) for path, name in files.items()],
    "pair": lambda files: (list(files), list(files.values())),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_batches_evaluation_and_class_names(form, files):
    data, model = FORMS[form](files), zoo.get_model("mlp", num_classes=3, seed=0)
    loader = pickle.loads(pickle.dumps(Loader(data, 30, shape=(1, 28, 28))))
    ((images, labels),) = loader
    assert [loader.classes[label] for label in labels] == list(files.values())
    np.testing.assert_array_equal(images[..., 0], [np.asarray(Image.open(path)) for path in files])

    summary = train.fit(model, data, data, epochs=3, batch_size=8)
    assert model.classes == NAMES
    result, expected = model.evaluate(data), model.evaluate("folder")
    assert result.confusion.tolist() == expected.confusion.tolist()
    assert result.top1 == summary["val_top1"] > 0.8


def test_a_set_of_tensors_counts_as_preprocessed(digits):
    import torch

    models = [zoo.get_model("mlp", seed=0) for _ in range(2)]
    floats = models[0].preprocess.normalize(digits[0][:100])
    tensors = torch.utils.data.TensorDataset(torch.from_numpy(floats), torch.from_numpy(digits[1][:100]))
    train.fit(models[0], tensors, epochs=1)
    train.fit(models[1], (floats, digits[1][:100]), epochs=1)
    assert largest_difference(*models) == 0
    with pytest.raises(zoo.ZooError, match=r"Pass its \.dataset"):
        models[0].evaluate(torch.utils.data.DataLoader(tensors))


@pytest.mark.parametrize("form", ["parquet", "webdataset"])
def test_packed_shards_keep_each_files_bytes(form, files):
    zoo_command("pack", FORMS[form](files), "-o", "set")
    stored = {image: NAMES[int(label)] for label, image in read_with_mxnet("set.rec").values()}
    assert stored == {Path(path).read_bytes(): name for path, name in files.items()}
    assert Records("set.rec").classes == tuple(NAMES)


def test_the_hubs_layout_gives_both_sets(files):
    whole = hub_set(files)
    Path("hub/data").mkdir(parents=True)
    for name, rows in {
        "train-00000-of-00002": 0,
        "train-00001-of-00002": 1,
        "validation-00000-of-00001": 2,
    }.items():
        whole.select(range(rows, 30, 3)).to_parquet(f"hub/data/{name}.parquet")
    summary = train.fit(zoo.get_model("mlp", num_classes=3), "hub", epochs=1, batch_size=1)
    assert (summary["steps"], summary["val_samples"]) == (20, 10)


def test_damaged_and_unlabelled_shards_are_named(files):
    put("cut.parquet", Path(as_parquet(files)).read_bytes()[:-50])
    with pytest.raises(zoo.ZooError, match=r"cut\.parquet is no whole Parquet file"):
        pack("cut.parquet", "cut")
    write_shards(
        [
            {"jpg": noisy(0), "cls": 0},
            {"jpg": noisy(1)},
            {"jpg": b"no", "cls": 1},
            {"jpg": noisy(2), "cls": 1},
        ]
    )
    report = pack("shards/train-{000..000}.tar", "some")
    assert sorted(dict(report.skipped)) == ["train-000.tar/000001.jpg", "train-000.tar/000002.jpg"]
    put("shards/train-000.tar", Path("shards/train-000.tar").read_bytes()[:3000])
    with pytest.raises(zoo.ZooError, match="cut short"):
        pack("shards", "cut")


def test_a_list_of_labels_makes_shards_multi_label():
    labels = [["a", "b"], [], ["c"]]
    pyarrow.parquet.write_table(pa.table({"img": [noisy(n) for n in range(3)], "tags": labels}), "a.parquet")
    frame = pd.DataFrame(
        {"image": [noisy(n) for n in range(3)], "a": [1, 0, 0], "b": [1, 0, 0], "c": [0, 0, 1]}
    )
    for data in ("a.parquet", frame, pd.read_parquet("a.parquet")):
        (batch,) = Loader(data)
        assert batch.labels.tolist() == [[1, 1, 0], [0, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    ("table", "options"),
    [
        ('file,labels\n0.jpg,"a, b"\n1.jpg,\n2.jpg,c', []),
        ("file,labels\n0.jpg,a,b\n1.jpg,\n2.jpg,c", []),
        ("image_name,tags\n0,b a\n1,\n2,c", ["--label-separator", " "]),
        ("file;labels\r\n0.jpg;a|b|a\r\n1.jpg;\r\n2.jpg;c\r\n", ["--label-separator", "|"]),
        ("file,labels\n0.jpg,\"['a', 'b']\"\n1.jpg,[]\n2.jpg,['c']", []),
        ("file,a,b,c\n0.jpg,1,1,0\n1.jpg,0,0,0\n2.jpg,0,0,1", []),
        ("file,a,b,c\n,(y/n),(0/1),(x)\n0.jpg,yes,1,\n1.jpg,no,0,\n2.jpg,no,0,x", []),
        (",file,a,b,c\n0,0.jpg,True,True,False\n1,1.jpg,False,False,False\n2,2.jpg,False,False,True", []),
        ("file\ta\tb\tc\n0.jpg\t1.0\t1\t-1\n1.jpg\t-1\t-1\t-1\n2.jpg\t-1\t-1\t1", []),
    ],
)
def test_a_multi_label_table_in_any_usual_spelling(table, options):
    for number in range(3):
        put(f"{number}.jpg", noisy(number))
    zoo_command("pack", put("labels.csv", table.encode()), "-o", "set", "--multi-label", "--strict", *options)
    assert [label for label, _ in read_with_mxnet("set.rec").values()] == [[1, 1, 0], [0, 0, 0], [0, 0, 1]]
    assert Records("set.rec").classes == ("a", "b", "c")
    assert Records("set.rec").is_multi_label


def test_copies_across_sets_and_labels_are_named():
    for path, seed in {
        "train/a/1": 1,
        "train/a/2": 2,
        "train/b/3": 2,
        "train/b/4": 4,
        "val/a/5": 1,
        "val/b/6": 6,
    }.items():
        put(f"set/{path}.jpg", noisy(seed))
    packed = zoo_command("pack", "set", "-o", "set", "--json")
    inspected = zoo_command("inspect", "set_train.rec", "set_val.rec", "--json")
    for report in (packed, inspected):
        found = {one["problem"]: one["first"] + one["second"] for one in report["duplicates"]}
        assert len(report["duplicates"]) == 2
        assert all(name in found["in training and validation"] for name in ("1.jpg", "5.jpg"))
        assert all(name in found["with different labels"] for name in ("2.jpg", "3.jpg"))


@pytest.mark.parametrize("kind", ["HEIF", "AVIF"])
def test_a_phones_photograph_is_read_and_packed(kind):
    import pillow_heif

    ramp = np.dstack([*np.mgrid[:48, :64], np.full((48, 64), 9)]).astype(np.uint8) * 3
    path = put(f"set/a/1.{'heic' if kind == 'HEIF' else 'avif'}", b"")
    (pillow_heif.from_pillow(Image.fromarray(ramp)) if kind == "HEIF" else Image.fromarray(ramp)).save(
        path, quality=95
    )
    assert python("-m", "zoo", "pack", "set", "-o", "set", "--strict").returncode == 0
    ((_, stored),) = read_with_mxnet("set.rec").values()
    assert Image.open(io.BytesIO(stored)).format == "JPEG"
    for data in ("set/", "set.rec"):
        (batch,) = Loader(data)
        assert np.abs(batch.images[0].astype(int) - ramp).mean() < 3


def cifar_files(is_binary):
    pixels, labels = np.random.default_rng(0).integers(0, 256, (6, 10, 3072), np.uint8), list(range(10))
    names = [f"kind{number}".encode() for number in range(10)]
    batches = dict(zip([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], pixels, strict=True))
    if is_binary:
        rows = {
            f"{name}.bin": np.column_stack([labels, one]).astype(np.uint8) for name, one in batches.items()
        }
        return {name: one.tobytes() for name, one in rows.items()} | {
            "batches.meta.txt": b"\n".join(names)
        }, pixels
    contents = {name: {b"data": one, b"labels": labels} for name, one in batches.items()}
    contents["batches.meta"] = {b"label_names": names}
    return {name: pickle.dumps(one, protocol=4) for name, one in contents.items()}, pixels


@pytest.mark.parametrize("is_binary", [True, False])
def test_cifar_is_read_as_its_authors_lay_it_out(is_binary):
    contents, pixels = cifar_files(is_binary)
    for name, content in contents.items():
        put(f"root/cifar-10-batches/{name}", content)
    with tarfile.open("cifar.tar.gz", "w:gz") as archive:
        archive.add("root/cifar-10-batches", "cifar-10-batches")
    for root in ("root", "cifar.tar.gz"):
        _, test = cifar.packed("cifar10", Path(root))
        (batch,) = Loader(test)
        np.testing.assert_array_equal(batch.images.transpose(0, 3, 1, 2).reshape(10, -1), pixels[-1])
        assert batch.labels.tolist() == list(range(10))
    if is_binary:
        output, _ = train_command("data=cifar10", "data.root=root", "epochs=1", "lr=0.001")
        assert "3x32x32 -> 10 classes" in output
        assert zoo.import_model("run").classes[3] == "kind3"


def test_cifars_pickles_run_no_code():
    for name, content in cifar_files(is_binary=False)[0].items():
        put(f"root/{name}", content)
    put("root/test_batch", b"cos\nmkdir\n(S'made'\ntR.")
    with pytest.raises(zoo.ZooError, match=r"wants os\.mkdir"):
        cifar.packed("cifar10", Path("root"))
    assert not Path("made").exists()


def test_a_multi_label_frame_is_read_as_its_csv_file():
    paths = list(class_folders("photos", any=4))
    put("tags.csv", 'file,labels\n{},top\n{},"top,warm"\n{},\n{},shoe\n'.format(*paths).encode())
    from_file, from_frame = (
        open_dataset(one, task="multi_label") for one in ("tags.csv", pd.read_csv("tags.csv"))
    )
    assert from_frame.classes == from_file.classes == ("shoe", "top", "warm")
    assert (
        from_frame.labels.tolist()
        == from_file.labels.tolist()
        == [[0, 1, 0], [0, 1, 1], [0, 0, 0], [1, 0, 0]]
    )


def test_the_csv_of_an_evaluation_holds_the_same_labels_again():
    class_folders("photos", **{"=boot": 3, "b": 2})
    model = zoo.get_model("mlp", num_classes=2, seed=0)
    model.classes = ["=boot", "b"]
    first_time = model.evaluate("photos", csv="results.csv")
    assert model.evaluate("results.csv").pairs == first_time.pairs
