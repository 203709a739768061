"""Lists the images of IDX files, the format of MNIST."""

import gzip
import re
import zlib
from pathlib import Path

import numpy as np

from zoo.data.decode import plain_png
from zoo.data.records.options import Options
from zoo.data.sources.class_numbers import ClassList, check_highest
from zoo.data.sources.idx import parse_pair, unzipped
from zoo.data.sources.listing import Found, Item, Listing
from zoo.errors import ZooError
from zoo.system.storage import read_file, user_path

_IMAGES = re.compile(r"images([-.])idx3")
_IMAGES_MAGIC = b"\0\0\x08\x03"


def find_idx_images(source: Path) -> list[Path]:
    """Find one file of images, or those of a folder's training and test set. Any other source has none."""
    if not source.is_dir():
        return [source] if _start_of(source) == _IMAGES_MAGIC else []
    # torchvision keeps each file both gzipped and not.
    files = {path.name.removesuffix(".gz"): path for path in source.glob("*images?idx3*") if path.is_file()}
    ordered = sorted(files.values(), key=lambda path: "train" not in path.name)
    if len(ordered) > 2 or (
        len(ordered) == 2 and ("train" in ordered[0].name) == ("train" in ordered[1].name)
    ):
        raise ZooError(f"{source} holds the IDX files of several sets. Pass one file of images.")
    return ordered


def list_idx(files: list[Path], listing: Listing, given: ClassList | None, options: Options) -> Found:
    images, parts = {}, []
    for file in files:
        paths = [
            file,
            user_path(options.labels) if options.labels and len(files) == 1 else _labels_of(file),
        ]
        images[str(file)], labels = parse_pair([unzipped(read_file(path)) for path in paths], paths)
        parts.append(len(listing) + np.arange(len(labels), dtype=np.int32))
        for row, label in enumerate(labels.tolist()):
            listing.add(Item(f"{file.name} image {row}", str(file), row, size=1), label)
    check_highest(int(listing.finish().max()), given)
    return Found(
        listing.finish(),
        given and given.names,
        parts,
        read=lambda item: plain_png.encode(images[item.file][item.offset]),
    )


def _labels_of(images: Path) -> Path:
    name = _IMAGES.sub(r"labels\1idx1", images.name).removesuffix(".gz")
    for path in (images.with_name(name), images.with_name(f"{name}.gz")):
        if _IMAGES.search(images.name) and path.is_file():
            return path
    raise ZooError(f"There is no IDX file of labels beside {images}. Pass it with --labels.")


def _start_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(4)
    except (OSError, EOFError, zlib.error):
        return b""
