"""IDX files, the format of MNIST, gzipped or not."""

import gzip
import io
import math
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from zoo.data.decode import plain_png
from zoo.data.decode.pictures import Pixels
from zoo.data.sources.listing import Found, Listing
from zoo.errors import ZooError
from zoo.system.storage import read_file, user_path

MAX_BYTES = 1 << 30
_UNSIGNED_BYTES = 8
_IMAGES = re.compile(r"images([-.])idx3")
_IMAGES_MAGIC = bytes([0, 0, _UNSIGNED_BYTES, 3])


def find_idx_images(source: Path) -> list[Path]:
    """Find one file of images, or those of a folder's training and test set. Any other source has none."""
    if not source.is_dir():
        return [source] if _start_of(source) == _IMAGES_MAGIC else []
    # torchvision keeps each file both gzipped and not.
    files = {path.name.removesuffix(".gz"): path for path in source.glob("*images?idx3*") if path.is_file()}
    if len({"train" in name for name in files}) < len(files):
        raise ZooError(f"{source} holds the IDX files of several sets. Pass one file of images.")
    return sorted(files.values(), key=lambda path: "train" not in path.name)


def list_idx(files: list[Path], listing: Listing) -> Found:
    given_labels = listing.options.labels
    for part, file in enumerate(files):
        paths = [file, user_path(given_labels) if given_labels and len(files) == 1 else labels_beside(file)]
        contents = [unzipped(read_file(path)) for path in paths]
        for row, (label, image) in enumerate(labelled_pngs(contents, paths)):
            listing.add_labelled(listing.keep(f"{file.name} image {row}", image), label, part)
    return listing.numbered()


def labels_beside(images: Path) -> Path:
    name = _IMAGES.sub(r"labels\1idx1", images.name).removesuffix(".gz")
    for path in (images.with_name(name), images.with_name(f"{name}.gz")):
        if _IMAGES.search(images.name) and path.is_file():
            return path
    raise ZooError(f"There is no IDX file of labels beside {images}. Pass it with --labels.")


def unzipped(content: bytes) -> bytes:
    """Unzip the content if it is gzipped. Damage gives no bytes.

    The name does not tell, since browsers unzip a download and keep it.
    """
    if not content.startswith(b"\x1f\x8b"):
        return content
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_BYTES)
    except (OSError, EOFError, zlib.error):
        return b""


def labelled_pngs(contents: list[bytes], paths: list[Path]) -> Iterator[tuple[int, bytes]]:
    """Read a file of images and one of labels, and give each label with its image as a PNG."""
    images, labels = parse_idx(contents[0], 3, paths[0]), parse_idx(contents[1], 1, paths[1])
    if len(images) != len(labels):
        raise ZooError(
            f"{paths[0]} holds {len(images):,} images but {paths[1].name} {len(labels):,} labels. "
            "Use files of one set."
        )
    return zip(labels.tolist(), map(plain_png.encode, images), strict=True)


def parse_idx(content: bytes, rank: int, path: Path) -> Pixels:
    header = struct.Struct(f">I{rank}I")
    if len(content) >= header.size:
        magic, *shape = header.unpack_from(content)
        if magic == _UNSIGNED_BYTES << 8 | rank and 0 < math.prod(shape) == len(content) - header.size:
            return np.frombuffer(content, np.uint8, offset=header.size).reshape(shape)
    kind = "labels" if rank == 1 else "images"
    raise ZooError(f"{path} is not a whole IDX file of {kind}. Download or copy it again.")


def _start_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(4)
    except (OSError, EOFError, zlib.error):
        return b""
