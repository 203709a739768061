"""Finds the files of a source that comes in shards, and which are for training and which for validation."""

import glob
import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from zoo.card.class_names import listed
from zoo.data.sources.layout import role_of
from zoo.data.sources.walk import IMAGE_ENDINGS, is_clutter, subfolders
from zoo.errors import ZooError
from zoo.system.storage import PathLike, user_path

log = logging.getLogger(__name__)

_RANGE = re.compile(r"\{(\d{1,6})\.\.(\d{1,6})\}")
# The Hub nests them as CONFIG/train/0000.parquet, or in data/.
_DEEPEST = 2


def find_sources(names: Sequence[PathLike]) -> list[Path]:
    """Expand wildcards, and ranges such as shard-{000..099}.tar. A name that matches nothing stays."""
    return list(dict.fromkeys(path for name in names for path in _expanded(user_path(name))))


def shards_in(sources: Sequence[Path], is_shard: Callable[[Path], bool]) -> list[Path]:
    """Give the sources if all are such shards, or else those in the one folder."""
    if len(sources) == 1 and sources[0].is_dir():
        return _below(sources[0], is_shard, _DEEPEST)
    return list(sources) if all(map(is_shard, sources)) else []


def sets_among(shards: Sequence[Path]) -> list[list[Path]]:
    """Sort shards into a training set and perhaps a validation set, by their names or their folders'."""
    top = Path(os.path.commonpath([shard.absolute().parent for shard in shards]))
    roles = {shard: _role_of(shard.absolute().relative_to(top)) for shard in shards}
    train, val, test = ([one for one in shards if roles[one] == role] for role in ("train", "val", "test"))
    sets = [one for one in (train, val) if one] if train else [list(shards)]
    if not train and val and test:
        raise ZooError(
            f"There are several sets in {top}, such as {val[0].name} and {test[0].name}. Pass one."
        )
    for one in sets:
        folders = sorted({str(shard.parent) for shard in one})
        if train and len(folders) > 1:
            raise ZooError(f"There are several sets, in {listed(folders)}. Pass one of those folders.")
    unused = [shard.name for shard in shards if train and roles[shard] not in ("train", "val")]
    if unused:
        log.warning(f"Using only the shards for training and validation, not {listed(unused, 3)}.")
    return sets


def _role_of(shard: Path) -> str | None:
    names = [shard.name.partition(".")[0], *reversed(shard.parent.parts)]
    return next(filter(None, map(role_of, names)), None)


def _expanded(path: Path) -> list[Path]:
    if os.path.lexists(path):
        return [path]
    span = _RANGE.search(str(path))
    if span:
        numbers = (str(number).zfill(len(span[1])) for number in range(int(span[1]), int(span[2]) + 1))
        return [Path(str(path).replace(span[0], number, 1)) for number in numbers] or [path]
    matches = glob.glob(str(path))  # noqa: PTH207 - Path.glob takes no absolute pattern.
    return sorted(map(Path, matches)) or [path]


def _below(folder: Path, is_shard: Callable[[Path], bool], depth: int) -> list[Path]:
    """Find shards, without listing the folders of a source of images any further than their first image."""
    shards, has_folders = list[Path](), False
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if is_clutter(entry.name):
                    continue
                if entry.name.lower().endswith(IMAGE_ENDINGS) and not shards and depth < _DEEPEST:
                    return []
                has_folders |= entry.is_dir()
                if not entry.is_dir() and is_shard(Path(entry.path)):
                    shards.append(Path(entry.path))
        inner = sorted(subfolders(folder)) if has_folders and depth else []
    except OSError:  # Walking it for images will say so.
        return []
    return sorted(shards) + [shard for name in inner for shard in _below(folder / name, is_shard, depth - 1)]
