"""Works out which folders of a source are its classes, and which its training and validation sets."""

import logging
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from zoo.card.class_names import listed, tidy
from zoo.data.sources.labels import UNUSED
from zoo.data.sources.walk import Folder
from zoo.errors import ZooError

log = logging.getLogger(__name__)

_ROLES = {
    role: re.compile(rf"(.*[ _-])?({names})([ _-].*|\d*|set|data|images)", re.IGNORECASE)
    for role, names in (
        ("train", "train|training"),
        ("val", "val|valid|validation|eval|dev"),
        ("test", "test|testing"),
    )
}


class ClassFolder(NamedTuple):
    """The number of the root that a folder is in, and its class, if it has them."""

    root: int = UNUSED
    name: str = ""

    @classmethod
    def of(cls, folder: Folder, roots: list[Folder]) -> "ClassFolder":
        for number, root in enumerate(roots):
            if folder[: len(root)] == root:
                return cls(number, tidy(folder[len(root)]) if len(folder) > len(root) else "")
        return cls()


def find_roots(files: Mapping[Folder, int]) -> list[Folder]:
    """Find the folder that holds the classes, or those of the training and the validation set.

    ``files`` counts what lies directly in each folder.
    """
    top: Folder = ()
    while not (sets := _sets_in(top, files)) and (inner := _only_child(top, files)):
        top = inner
    nested = [name for name in _children(top, files) if not sets and _holds_folders((*top, name), files)]
    if nested:
        log.warning(f"The subfolders of {listed(nested)} are no classes: all that is in each is one class.")
    return [_unwrapped(root, files) for root in sets] or [top]


def has_role(name: str, *roles: str) -> bool:
    return any(_ROLES[role].fullmatch(name) for role in roles)


def role_of(name: str) -> str | None:
    """Say whether a name is that of a set: "train", "val" or "test"."""
    return next((role for role in _ROLES if has_role(name, role)), None)


def _sets_in(top: Folder, files: Mapping[Folder, int]) -> list[Folder]:
    """Find the training and validation sets in a folder.

    Trains are vehicles too: a folder of that name is a set only if it is laid out like one.
    """
    filled = [name for name, count in _children(top, files).items() if count]
    train, val, test = ([name for name in filled if has_role(name, role)] for role in _ROLES)
    others = [name for name in filled if name not in train + val]
    if not train:
        return []
    if _holds_folders((*top, train[0]), files):
        are_sets = val or test or not any(_holds_folders((*top, name), files) for name in others)
    else:
        are_sets = (val or test) and others == test
    if not are_sets:
        return []
    if len(train) > 1 or len(val) > 1:
        raise ZooError(f"There are several sets: {listed(train + val)}. Pack them one by one.")
    if others:
        log.warning(f"Using only {' and '.join(train + val)}, not {listed(others)}.")
    return [(*top, name) for name in train + val]


def _unwrapped(top: Folder, files: Mapping[Folder, int]) -> Folder:
    """Unzipping often gives train/train/cat."""
    while (inner := _only_child(top, files)) and (inner[-1] == top[-1] or inner[-1].lower() == "images"):
        top = inner
    return top


def _only_child(top: Folder, files: Mapping[Folder, int]) -> Folder | None:
    children = [(*top, name) for name in _children(top, files)]
    return children[0] if len(children) == 1 and _holds_folders(children[0], files) else None


def _holds_folders(top: Folder, files: Mapping[Folder, int]) -> bool:
    return _children(top, files).total() > files.get(top, 0)


def _children(top: Folder, files: Mapping[Folder, int]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for folder, count in files.items():
        if len(folder) > len(top) and folder[: len(top)] == top:
            counts[folder[len(top)]] += count
    return counts
