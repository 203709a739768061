import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest

import zoo
from tests.support import unavailable
from zoo import mx
from zoo.data import Loader, Records
from zoo.data.records import mnist


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ZOO_HOME", str(tmp_path / "home"))


def test_the_sample_is_small_and_mxnet_reads_its_pack():
    assert sum(path.stat().st_size for path in mnist.SAMPLE_FOLDER.iterdir()) < 1_500_000
    _, test = mnist.packed("mnist_sample")
    idx = gzip.decompress((mnist.SAMPLE_FOLDER / "t10k-images-idx3-ubyte.gz").read_bytes())
    theirs = next(mx.io.ImageRecordIter(path_imgrec=str(test), data_shape=(1, 28, 28), batch_size=1000))
    ours = next(iter(Loader(test, 1000)))
    assert ours.images.tobytes() == theirs.data[0].asnumpy().astype(np.uint8).tobytes() == idx[16:]
    assert ours.labels[:5].tolist() == theirs.label[0][:5].asnumpy().tolist() == [7, 2, 1, 0, 4]


def test_unzipped_and_renamed_files_give_the_same_pack_once(caplog):
    Path("zipped").symlink_to(mnist.SAMPLE_FOLDER)
    Path("plain").mkdir()
    for path in mnist.SAMPLE_FOLDER.glob("*.gz"):
        Path("plain", path.stem.replace("-idx", ".idx")).write_bytes(gzip.decompress(path.read_bytes()))
    train, _ = mnist.packed("mnist", Path("zipped"))
    written = train.stat().st_mtime_ns
    assert mnist.packed("mnist", Path("plain"))[0].stat().st_mtime_ns == written
    assert "differ from the published MNIST" in caplog.text


def test_a_cut_or_missing_file_is_named():
    shutil.copytree(mnist.SAMPLE_FOLDER, "copy")
    path = Path("copy/train-images-idx3-ubyte.gz")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(zoo.ZooError, match=r"train-images-idx3-ubyte\.gz is not a whole"):
        mnist.packed("mnist", Path("copy"))
    path.unlink()
    with pytest.raises(zoo.ZooError, match=r"lacks train-images-idx3-ubyte\."):
        mnist.packed("mnist", Path("copy"))


@pytest.mark.thorough
def test_every_failing_mirror_is_explained_and_nothing_is_kept(server, monkeypatch):
    monkeypatch.setenv("ZOO_TIMEOUT", "1")
    server.folder = mnist.SAMPLE_FOLDER
    mirrors = [f"{server.url}/{kind}" for kind in ("gone", "html", "half", "stall", "good")]
    with pytest.raises(zoo.ZooError) as failure:
        mnist.packed("mnist", mirrors=mirrors)  # The last serves the sample, not the whole set.
    reasons = [line.rsplit(": ", 1)[1] for line in str(failure.value).splitlines()[1:-1]]
    assert reasons == [
        "HTTP status 404",
        "wrong checksum",
        "the connection broke off",
        "no answer for 1 s",
        "wrong checksum",
    ]
    assert "data.root=" in str(failure.value)
    assert not list(Path("home").rglob("*ubyte*"))


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist"])
@pytest.mark.thorough
def test_the_whole_set_downloads_once_from_the_first_good_mirror(name, server, request, caplog):
    debian = Path("/usr/share/datasets/fashion-mnist")
    server.folder = request.getfixturevalue("reference_data") / name if name == "mnist" else debian
    if not server.folder.is_dir():
        unavailable("needs Debian's package dataset-fashion-mnist")
    mirrors = [f"{server.url}/html", f"{server.url}/good/"]
    paths = mnist.packed(name, mirrors=mirrors)
    assert mnist.packed(name, mirrors=mirrors) == paths
    assert len(server.requests) == 8
    assert [len(Records(path)) for path in paths] == [60_000, 10_000]
    assert "differ" not in caplog.text
