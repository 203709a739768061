"""The names of models that PyTorch's libraries build. This module loads none of those."""

import importlib
from dataclasses import dataclass
from typing import Any

from zoo.formats.imported import Imported, Request
from zoo.system import extras

PREFIXES = ("timm:", "torchvision:")
# The tag of a library's default weights
DEFAULT = "DEFAULT"


@dataclass(frozen=True)
class LibraryModel:
    library: str
    name: str
    # None means fresh weights.
    tag: str | None

    @classmethod
    def of(cls, text: str) -> "LibraryModel":
        """Read LIBRARY:NAME or LIBRARY:NAME.TAG."""
        library, _, rest = text.partition(":")
        name, _, tag = rest.partition(".")
        return cls(library, name, tag or None)

    def __str__(self) -> str:
        return f"{self.library}:{self.name}"


def import_from_library(text: str, request: Request) -> Imported:
    model = LibraryModel.of(text)
    return _adapter(model.library, text).import_named(model, request)


def names_in_library(library: str, pretrained: bool) -> list[str]:
    return [
        f"{library}:{name}" for name in _adapter(library, f"A list of {library}'s models").names(pretrained)
    ]


def _adapter(library: str, purpose: str) -> Any:
    extras.require("timm", purpose)
    return importlib.import_module(f"zoo.pretrained.from_{library}")
