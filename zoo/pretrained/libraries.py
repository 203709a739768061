"""Reaches the adapters for PyTorch's libraries, and loads a library only when it is asked for."""

import importlib
from typing import Any

from zoo.formats.imported import Imported, Request
from zoo.system import extras

TIMM, TORCHVISION = "timm", "torchvision"
PYTORCH_LIBRARIES = (TIMM, TORCHVISION)
# Stands for a library's default weights
DEFAULT_TAG = "DEFAULT"


def import_from_library(library: str, name: str, tag: str | None, request: Request) -> Imported:
    """Import a library's model. Without a tag or a file of weights, it starts afresh."""
    return _adapter(library, f"{library}:{name}").import_named(name, tag, request)


def names_in_library(library: str, pretrained: bool) -> list[str]:
    adapter = _adapter(library, f"A list of {library}'s models")
    return [f"{library}:{name}" for name in adapter.names(pretrained)]


def _adapter(library: str, purpose: str) -> Any:
    extras.require("timm", purpose)
    return importlib.import_module(f"zoo.pretrained.from_{library}")
