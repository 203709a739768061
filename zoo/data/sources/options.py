"""How a source is read."""

from dataclasses import dataclass

from zoo.system.storage import PathLike


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """Options of ``python -m zoo pack``, whose help explains them."""

    root: PathLike | None = None
    labels: PathLike | None = None
    columns: str | None = None
    # A column, or a pattern on the path, that names the images which stay on one side of a split
    group: str | None = None
    # None goes by the labels. With False, a text is one class even if it looks like several.
    multi_label: bool | None = None
    label_separator: str | None = None
    encoding: str | None = None
