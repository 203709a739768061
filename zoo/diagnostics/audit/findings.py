"""What an audit finds."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from zoo.data.samples.joined import Joined

LABEL, DUPLICATE, OUTLIER = "label", "duplicate", "outlier"


class Finding(NamedTuple):
    # The image's place in the data
    sample: int
    problem: str
    # From 0 to 1: how much it needs a look
    score: float
    # For a label, the classes that the image seems to have
    labels: Sequence[int] | None = None
    # For a duplicate, the one of its group to keep, which may be itself
    original: int | None = None
    # Whether ``labels`` may be applied without a look at the image
    is_safe: bool = True


class Audit(NamedTuple):
    data: Joined
    # The name of the model whose embeddings were compared
    model: str
    # The most suspicious first
    findings: list[Finding]
    # Each image that could not be read, with the reason
    unreadable: dict[str, str]
    # The share of images whose label the probe agrees with
    agreement: float
    # The folder that holds all the images, or their packs and archives
    root: Path | None
