"""MNIST and Fashion-MNIST: found or downloaded as IDX files, and packed into RecordIO once."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from zoo.data.records.published import cache_folder, download_missing, record_paths, sha256
from zoo.data.records.recordio import write_records
from zoo.data.sources.idx import labelled_pngs, unzipped
from zoo.errors import ZooError
from zoo.system.storage import read_file

log = logging.getLogger(__name__)

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
SAMPLE_FOLDER = Path(__file__).with_name("mnist_sample")


@dataclass(frozen=True)
class IdxSet:
    title: str
    classes: tuple[str, ...]
    mirrors: tuple[str, ...] = ()
    # Of each of FILES when unzipped, since mirrors and packages compress them differently
    sha256: tuple[str, ...] = ()


_DIGITS = tuple("0123456789")
SETS = {
    "mnist_sample": IdxSet("the MNIST sample", _DIGITS),
    "mnist": IdxSet(
        "MNIST",
        _DIGITS,
        (
            "https://ossci-datasets.s3.amazonaws.com/mnist",
            "https://storage.googleapis.com/cvdf-datasets/mnist",
        ),
        (
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
    ),
    "fashion_mnist": IdxSet(
        "Fashion-MNIST",
        (
            "T-shirt/top",
            "Trouser",
            "Pullover",
            "Dress",
            "Coat",
            "Sandal",
            "Shirt",
            "Sneaker",
            "Bag",
            "Ankle boot",
        ),
        (
            "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        ),
        (
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
    ),
}


def packed(name: str, root: Path | None = None, mirrors: Sequence[str] | None = None) -> tuple[Path, Path]:
    """Give the training and test ``.rec`` files. Without ``root``, the set is downloaded if need be."""
    published = SETS[name]
    with cache_folder(name) as folder:
        if root or name == "mnist_sample":
            paths = find_files(root or SAMPLE_FOLDER)
        else:
            paths = [folder / f"{file}.gz" for file in FILES]
            checksums = dict(zip(paths, published.sha256, strict=True))
            title = f"{published.title}'s four IDX files"
            download_missing(title, checksums, mirrors or published.mirrors, unzipped)
        contents = [unzipped(read_file(path)) for path in paths]
        digests = tuple(map(sha256, contents))
        train, test = record_paths(folder, "".join(digests))
        for target, pair in ((train, slice(0, 2)), (test, slice(2, 4))):
            if not target.exists():
                write_records(target, labelled_pngs(contents[pair], paths[pair]))
    if published.sha256 and digests != published.sha256:
        log.warning(f"The files in {paths[0].parent} differ from the published {published.title}.")
    return train, test


def find_files(root: Path) -> list[Path]:
    """Find the four IDX files, as Kaggle, torchvision and unzipping tools name and nest them."""
    for folder in (root, root / "raw"):
        candidates = [
            path for path in sorted([*folder.glob("*"), *folder.glob("*-ubyte/*")]) if path.is_file()
        ]
        by_name = {
            re.sub(r"\.gz$", "", path.name.lower()).replace(".idx", "-idx"): path for path in candidates
        }
        if all(name in by_name for name in FILES):
            return [by_name[name] for name in FILES]
    present = {path.name.removesuffix(".gz") for path in root.glob("*")}
    state = "is not a folder"
    if root.is_dir():
        state = f"lacks {', '.join(name for name in FILES if name not in present)}"
    raise ZooError(
        f"{root} {state}. Point data.root at the four IDX files, gzipped or not, "
        "or leave data.root out to download them."
    )
