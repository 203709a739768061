"""Fetches a data set's file from the first mirror that has the right one."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

from zoo.system.storage import read_file


def fetch_unless_present(
    path: Path, sha256: str, mirrors: Sequence[str], max_bytes: int, unpack: Callable[[bytes], bytes] = bytes
) -> None:
    """Download a file of that name. The checksum is of what ``unpack`` makes of its bytes."""
    from zoo.system.download import RejectedError, download

    def is_intact(file: Path) -> bool:
        return file.is_file() and hashlib.sha256(unpack(read_file(file))).hexdigest() == sha256

    def install(file: Path) -> None:
        if not is_intact(file):
            raise RejectedError("wrong checksum")
        file.replace(path)

    if not is_intact(path):
        urls = [f"{url.rstrip('/')}/{path.name}" for url in mirrors]
        download(urls, path.with_name(f".{path.name}.partial"), install, max_bytes)
