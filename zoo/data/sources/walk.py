"""Finds the images in a folder or a tar archive, in a fixed order."""

import mimetypes
import os
import tarfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from zoo.errors import ZooError
from zoo.system.outputs import HEAT_MAP_ENDING, is_own_folder
from zoo.system.storage import reading

IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".jfif"),
    *(".ppm", ".pgm", ".pbm", ".heic", ".heif", ".avif"),
)
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "__pycache__", "icon\r"}
# A file with any other ending is tried, so that one in a format we lack is reported.
TABLES_OF_LABELS = ("metadata.csv", "metadata.jsonl", "_classes.csv")
_NOT_IMAGES = {
    *(".md", ".log", ".yaml", ".yml", ".jsonl", ".xlsx", ".cls", ".lst", ".rec", ".idx", ".gz"),
    *(".npy", ".npz", ".mat", ".onnx", ".params", ".pt", ".pt2", ".pth", ".safetensors", ".prototxt"),
} | {
    ending for ending, kind in mimetypes.MimeTypes().types_map[True].items() if not kind.startswith("image/")
}
_BLOCK = tarfile.BLOCKSIZE

Folder = tuple[str, ...]


class FolderEntry(NamedTuple):
    """A file, a range of bytes in an archive, or without a ``name`` an empty folder."""

    folder: Folder
    name: str = ""
    file: str = ""
    offset: int = 0
    size: int | None = None


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER or name.endswith(HEAT_MAP_ENDING)


def subfolders(path: Path) -> list[str]:
    """Name the folders in a folder that could hold a user's images."""
    entries = path.iterdir() if path.is_dir() else ()
    return [
        one.name for one in entries if one.is_dir() and not is_clutter(one.name) and not is_own_folder(one)
    ]


def is_tar(path: Path) -> bool:
    with reading(path), path.open("rb") as file:
        return file.read(_BLOCK)[257:262] == b"ustar" or path.suffix.lower() == ".tar"


@dataclass
class Walker:
    """An archive counts as a folder named like it, unless ``into_archives`` is off."""

    skip: Callable[[str, str], None]
    passed_over: Counter[str] = field(default_factory=Counter)
    into_archives: bool = True
    # Tables that may hold the labels, in a place or a format in which they are not read by themselves
    unread_tables: list[str] = field(default_factory=list)

    def walk(self, source: Path) -> Iterator[FolderEntry]:
        if not source.is_dir():
            return self._archive(str(source), ())
        with reading(source):
            os.scandir(source).close()
        return self._folder(str(source), (), frozenset())

    def _folder(self, path: str, folder: Folder, above: frozenset[tuple[int, int]]) -> Iterator[FolderEntry]:
        try:
            status, names = Path(path).stat(), sorted(os.listdir(path))  # noqa: PTH208 - Paths are slow.
        except OSError as error:
            self.skip(path, str(error.strerror).lower())
            return
        if (identity := (status.st_dev, status.st_ino)) in above:
            self.skip(path, "it links to a folder that contains it")
            return
        if all(is_clutter(name) and not name.endswith(".partial") for name in names):
            yield FolderEntry(folder)
        for name in names:
            file = f"{path}/{name}"
            if self._is_clutter(name):
                continue
            if name == "metadata.parquet":
                self.unread_tables.append(file)
            is_folder = os.path.isdir(file)  # noqa: PTH112
            if is_folder and is_own_folder(Path(file)):
                self.passed_over["run or cache"] += 1
            elif is_folder:
                yield from self._folder(file, (*folder, name), above | {identity})
            elif name.lower().endswith(".tar"):
                yield from self._archive(file, (*folder, name[:-4]))
            elif self._may_be_image(name):
                yield FolderEntry(folder, name, file)

    def _archive(self, path: str, folder: Folder) -> Iterator[FolderEntry]:
        if not self.into_archives:
            yield FolderEntry(folder, Path(path).name, path)
            return
        with reading(Path(path)), Path(path).open("rb") as file:
            yield from self._members(file, folder, range(os.fstat(file.fileno()).st_size))

    def _members(self, file: BinaryIO, folder: Folder, span: range) -> Iterator[FolderEntry]:
        for member in checked_members(file, span, folder):
            parts = tuple(part for part in member.name.split("/") if part not in ("", "."))
            if not parts or member.isdir() or any(map(self._is_clutter, parts)):
                continue
            inside, name = (*folder, *parts[:-1]), parts[-1]
            if name in TABLES_OF_LABELS:
                self.unread_tables.append(f"{member.name} in {file.name}")
            if not member.isreg() or member.issparse():
                self.skip(
                    f"{member.name} in {file.name}", "it is a link or a special file; unpack the archive"
                )
            elif name.lower().endswith(".tar"):
                inner = range(member.offset_data, member.offset_data + member.size)
                yield from self._members(file, (*inside, name[:-4]), inner)
            elif self._may_be_image(name):
                yield FolderEntry(inside, name, file.name, member.offset_data, member.size)

    def _is_clutter(self, name: str) -> bool:
        if found := is_clutter(name):
            self.passed_over["hidden or system"] += 1
        return found

    def _may_be_image(self, name: str) -> bool:
        if (ending := name[name.rfind(".") :].lower()) in _NOT_IMAGES:
            self.passed_over[ending] += 1
        return ending not in _NOT_IMAGES


def checked_members(file: BinaryIO, span: range, folder: Folder) -> Iterator[tarfile.TarInfo]:
    """Give an archive's members, and refuse one that is damaged.

    tarfile takes a damaged header, or the end of a half-downloaded file, for the archive's end.
    """
    end = span.start
    try:
        file.seek(span.start)
        with tarfile.open(fileobj=file, mode="r:") as archive:
            while archive.offset <= span.stop and (member := archive.next()) and archive.offset <= span.stop:
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
                end = archive.offset
                yield member
    except tarfile.TarError:
        pass
    if end + _BLOCK > span.stop or os.pread(file.fileno(), _BLOCK, end) != bytes(_BLOCK):
        within = f", in {folder[-1]}.tar" if span.start else ""
        raise ZooError(
            f"{file.name} is cut short, damaged or compressed at byte {end:,}{within}. "
            "Download or copy it again, or unpack it."
        )
