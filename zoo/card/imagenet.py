"""ImageNet's 1,000 classes, in the usual order, which is that of their synsets."""

from functools import cache
from pathlib import Path
from typing import NamedTuple


class ImageNetClass(NamedTuple):
    synset: str
    # From 1, in an order of its own, which Darknet's models also have
    devkit_id: int
    name: str


@cache
def classes() -> tuple[ImageNetClass, ...]:
    lines = Path(__file__).with_name("imagenet_classes.txt").read_text().splitlines()[1:]
    rows = (line.split(" ", 2) for line in lines)
    return tuple(ImageNetClass(synset, int(number), name) for synset, number, name in rows)


@cache
def names_by_synset() -> dict[str, str]:
    return {one.synset: one.name for one in classes()}


def readable(name: str) -> str:
    """Put a name into words if it is a synset, or starts with one as in synset_words.txt."""
    return names_by_synset().get(name.partition(" ")[0], name)
