"""CIFAR-10 and CIFAR-100: found or downloaded as their authors publish them, and packed once."""

import io
import pickle
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from zoo.data.records.index import file_state
from zoo.data.records.pack_files import PackFiles
from zoo.data.records.published import MAX_DOWNLOAD_BYTES, cache_folder, download_missing, record_paths
from zoo.data.records.recordio import write_records
from zoo.errors import ZooError
from zoo.system.atomic import atomic_file
from zoo.system.progress import progress

MIRRORS = ("https://www.cs.toronto.edu/~kriz",)
_IMAGE_BYTES = 3 * 32 * 32


class CifarSet(NamedTuple):
    """The binary version has .bin after each batch's name, and the one for Python has not."""

    title: str
    archive: str
    sha256: str
    batches: tuple[tuple[str, ...], tuple[str, ...]]
    # In the binary version: the file of names, and the bytes before each image, which end in its label
    names_file: str
    label_bytes: int
    # In the version for Python: the file of names, and what its keys and the batches' start with
    meta_file: str
    key_prefix: bytes


SETS = {
    "cifar10": CifarSet(
        "CIFAR-10",
        "cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        (tuple(f"data_batch_{number}" for number in range(1, 6)), ("test_batch",)),
        "batches.meta.txt",
        1,
        "batches.meta",
        b"",
    ),
    "cifar100": CifarSet(
        "CIFAR-100",
        "cifar-100-binary.tar.gz",
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        (("train",), ("test",)),
        "fine_label_names.txt",
        2,
        "meta",
        b"fine_",
    ),
}


def packed(name: str, root: Path | None = None, mirrors: Sequence[str] | None = None) -> tuple[Path, Path]:
    """Give the training and test ``.rec`` files. Without ``root``, the set is downloaded if need be."""
    published = SETS[name]
    with cache_folder(name) as folder:
        source = find_files(name, root) if root else folder / published.archive
        if not root:
            download_missing(published.title, {source: published.sha256}, mirrors or MIRRORS)
        files = sorted(source.iterdir()) if source.is_dir() else [source]
        train, test = record_paths(folder, repr([(file.resolve(), file_state(file)) for file in files]))
        if not (train.exists() and test.exists()):
            _pack(published, source, (train, test))
    return train, test


def find_files(name: str, root: Path) -> Path:
    """Find the folder of batches or the archive: the root itself, or inside it as torchvision leaves it."""
    published = SETS[name]
    inner = sorted(root.glob(f"{published.archive.removesuffix('binary.tar.gz')}*"), key=Path.is_file)
    for path in (root, *inner):
        if path.is_file() or any(
            (path / one).is_file() for one in (published.names_file, published.meta_file)
        ):
            return path
    raise ZooError(
        f"{published.title} is not in {root}. Point data.root at its archive or its folder of batches, "
        "or leave data.root out to download it."
    )


def _pack(published: CifarSet, source: Path, targets: Sequence[Path]) -> None:
    try:
        files = _contents(source)
        is_binary = published.names_file in files
        read = _binary_batch if is_binary else _pickled_batch
        sets = [[read(published, files, batch) for batch in batches] for batches in published.batches]
        if is_binary:
            names = files[published.names_file].split()
        else:
            names = _unpickled(files[published.meta_file])[published.key_prefix + b"label_names"]
    except (
        KeyError,
        ValueError,
        EOFError,
        OSError,
        tarfile.TarError,
        zlib.error,
        pickle.PickleError,
    ) as error:
        raise ZooError(
            f"{source} is not the whole of {published.title} ({error!r}). Get it again."
        ) from error
    for target, batches in zip(targets, sets, strict=True):
        with atomic_file(PackFiles.of(target).classes) as file:
            file.write(b"\n".join([*names, b""]))
        write_records(target, _samples(batches, published.title))


def _contents(source: Path) -> dict[str, bytes]:
    if source.is_dir():
        return {path.name: path.read_bytes() for path in source.iterdir() if path.is_file()}
    with tarfile.open(source) as archive:
        files = ((member, archive.extractfile(member)) for member in archive if member.isreg())
        return {Path(member.name).name: file.read(MAX_DOWNLOAD_BYTES) for member, file in files if file}


_Batch = tuple[NDArray[np.uint8], list[int]]


def _binary_batch(published: CifarSet, files: dict[str, bytes], name: str) -> _Batch:
    rows = np.frombuffer(files[f"{name}.bin"], np.uint8).reshape(-1, published.label_bytes + _IMAGE_BYTES)
    return rows[:, published.label_bytes :], rows[:, published.label_bytes - 1].tolist()


def _pickled_batch(published: CifarSet, files: dict[str, bytes], name: str) -> _Batch:
    batch = _unpickled(files[name])
    labels = list(batch[published.key_prefix + b"labels"])
    return batch[b"data"].reshape(len(labels), _IMAGE_BYTES), labels


class _ArraysOnly(pickle.Unpickler):
    """Builds nothing but NumPy's arrays, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        known = {"_reconstruct": np.empty(0).__reduce__()[0], "ndarray": np.ndarray, "dtype": np.dtype}
        if not module.startswith("numpy") or name not in known:
            raise pickle.UnpicklingError(f"it wants {module}.{name}")
        return known[name]


def _unpickled(content: bytes) -> Any:
    return _ArraysOnly(io.BytesIO(content), encoding="bytes").load()


def _samples(batches: Sequence[_Batch], title: str) -> Iterator[tuple[int, bytes]]:
    with progress(f"Packing {title}", sum(len(labels) for _, labels in batches), "images") as advance:
        for images, labels in batches:
            for pixels, label in zip(
                images.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels, strict=True
            ):
                file = io.BytesIO()
                Image.fromarray(pixels).save(file, "PNG", compress_level=1)
                yield label, file.getvalue()
                advance(1)
