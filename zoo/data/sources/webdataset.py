"""Lists the shards of a WebDataset: archives in which KEY.jpg has its label in KEY.cls or KEY.json."""

import gzip
import json
import os
import re
import tarfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from zoo.data.sources.columns import label_column
from zoo.data.sources.layout import role_of
from zoo.data.sources.listing import Found, Item, Labelled, Listing, read_item
from zoo.data.sources.walk import IMAGE_ENDINGS, checked_members, is_clutter
from zoo.errors import ZooError
from zoo.system.storage import reading

SHARD_NAME = re.compile(r"(.*[-_.]|shard|train|val|test|part)?\d{1,7}")
_ENDING = re.compile(r"\.(tar|tar\.gz|tgz)$", re.IGNORECASE)
_MEMBERS_TO_INSPECT = 8


class _Member(NamedTuple):
    name: str
    read: Callable[[], bytes]
    # Its offset and size, if it can be read where it lies
    place: tuple[int, int] | None

    @property
    def key(self) -> tuple[str, str]:
        """What the files of one sample have in common: the folder, and the name up to its first dot."""
        folder, _, name = self.name.rpartition("/")
        return folder, name.partition(".")[0]


def is_archive(path: Path) -> bool:
    return bool(_ENDING.search(path.name))


def are_webdataset(archives: Sequence[Path], are_in_a_folder: bool) -> bool:
    """Say whether the archives are shards. In a folder, they may also be one for each class."""
    names = [_ENDING.sub("", archive.name) for archive in archives]
    are_named_so = all(SHARD_NAME.fullmatch(name) or role_of(name) for name in names)
    if not archives or (are_in_a_folder and len(archives) > 1 and not are_named_so):
        return False
    with closing(_members(archives[0])) as members:
        if _label_in(list(islice(members, _MEMBERS_TO_INSPECT))) is None:
            return False
    if len(archives) > 1 or SHARD_NAME.fullmatch(names[0]):
        return True
    # Several folders in one archive are its classes.
    return len({member.key[0] for member in _members(archives[0])}) == 1


def list_webdataset(sets: Sequence[Sequence[Path]], listing: Listing) -> Found:
    return listing.of_shards(sets, lambda shard: _images_in(shard, listing))


def _samples(shard: Path) -> Iterator[list[_Member]]:
    """Group the files of each sample. Only in an archive that is not compressed may they lie apart."""
    members = _members(shard)
    groups: Iterator[list[_Member]]
    if _is_compressed(shard):
        groups = (list(group) for _, group in groupby(members, key=lambda member: member.key))
    else:
        groups = _grouped(members, lambda member: member.key)
    for group in groups:
        # Files such as img.1.jpg and img.2.jpg are samples of their own, if each has its own label.
        by_stem = list(_grouped(group, lambda member: member.name.rpartition(".")[0]))
        has_dotted_names = sum(len(sample) > 1 for sample in by_stem) > 1
        yield from by_stem if has_dotted_names else [group]


def _grouped(members: Iterable[_Member], key: Callable[[_Member], object]) -> Iterator[list[_Member]]:
    groups: dict[object, list[_Member]] = {}
    for member in members:
        groups.setdefault(key(member), []).append(member)
    yield from groups.values()


def _is_compressed(shard: Path) -> bool:
    return not shard.name.lower().endswith(".tar")


def _images_in(shard: Path, listing: Listing) -> Iterator[Labelled]:
    for sample in _samples(shard):
        images = [member for member in sample if member.name.lower().endswith(IMAGE_ENDINGS)]
        name, label = f"{shard.name}/{(images or sample)[0].name}", _label_in(sample)
        if not images and _is_compressed(shard):
            listing.skip(name, "its sample has no image; unzip the shard if its files are not sorted")
        elif len(images) != 1:
            listing.skip(name, f"its sample has {len(images)} images, not one")
        elif label is None:
            listing.skip(name, "it has no label")
        elif images[0].place:
            yield Item(name, str(shard), *images[0].place), label
        else:
            yield listing.keep(name, images[0].read()), label


def _label_in(members: Sequence[_Member]) -> Any:
    """Read the first label, from a .cls file before a .json. It gives None if there is none."""
    for ending in (".cls", ".json"):
        for member in (one for one in members if one.name.lower().endswith(ending)):
            text = member.read().decode("utf-8-sig", errors="replace").strip()
            content: Any = text
            with suppress(ValueError):
                content = json.loads(text)
            if ending == ".cls":
                return content
            if isinstance(content, dict) and (title := label_column(list(content))):
                return content[title]
    return None


def _members(shard: Path) -> Generator[_Member, None, None]:
    with reading(shard), closing((_streamed if _is_compressed(shard) else _in_place)(shard)) as members:
        for member in members:
            if not any(is_clutter(part) for part in member.name.split("/") if part != "."):
                yield member


def _in_place(shard: Path) -> Generator[_Member, None, None]:
    with shard.open("rb") as file:
        for member in checked_members(file, range(os.fstat(file.fileno()).st_size), ()):
            if member.isreg():
                place = member.offset_data, member.size
                yield _Member(member.name, partial(read_item, Item(member.name, str(shard), *place)), place)


def _streamed(shard: Path) -> Generator[_Member, None, None]:
    try:
        with gzip.open(shard) as file, tarfile.open(fileobj=file, mode="r|") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
                content = archive.extractfile(member) if member.isreg() else None
                if content:
                    yield _Member(member.name, partial(bytes, content.read()), None)
            file.read()  # Its checksum is at the end.
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ZooError(f"{shard} is cut short or damaged ({error}). Download or copy it again.") from error
