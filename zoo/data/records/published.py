"""What the published data sets share: their folder in the cache, and downloads from the first good mirror."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from filelock import FileLock

from zoo.errors import ZooError
from zoo.system.storage import cache_home, read_file, writing_to

_PACK_VERSION = 1
MAX_DOWNLOAD_BYTES = 256 << 20


@contextmanager
def cache_folder(name: str) -> Iterator[Path]:
    """Hold a data set's folder in the cache, which no other process may then write to."""
    folder = cache_home() / "datasets" / name
    with writing_to(folder, "set ZOO_HOME to another folder"):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            yield folder


def record_paths(folder: Path, identity: str) -> tuple[Path, Path]:
    """Name the training and test records that are packed from the files which ``identity`` describes."""
    ending = f"v{_PACK_VERSION}-{sha256(identity.encode())[:12]}.rec"
    return folder / f"train-{ending}", folder / f"test-{ending}"


def download_missing(
    title: str,
    checksums: Mapping[Path, str],
    mirrors: Sequence[str],
    unpack: Callable[[bytes], bytes] = bytes,
) -> None:
    """Download the files of those names. A checksum is of what ``unpack`` makes of a file's bytes."""
    from zoo.system.download import RejectedError, download

    def is_intact(file: Path, path: Path) -> bool:
        return file.is_file() and sha256(unpack(read_file(file))) == checksums[path]

    def install(path: Path, file: Path) -> None:
        if not is_intact(file, path):
            raise RejectedError("wrong checksum")
        file.replace(path)

    try:
        for path in checksums:
            if not is_intact(path, path):
                urls = [f"{url.rstrip('/')}/{path.name}" for url in mirrors]
                unfinished = path.with_name(f".{path.name}.partial")
                download(urls, unfinished, partial(install, path), MAX_DOWNLOAD_BYTES)
    except ZooError as error:
        raise ZooError(
            f"{error}\nGet {title} another way and pass data.root=FOLDER, "
            "or name another mirror with data.urls=[URL]."
        ) from error


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
