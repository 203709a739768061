"""From the arguments of ``get_model`` to what must be imported."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from zoo.builders.registry import changed_options
from zoo.errors import ZooError
from zoo.formats.mxnet import gluoncv
from zoo.importing.names import list_models, repository_of
from zoo.pretrained import catalog, libraries
from zoo.pretrained.hub import HUB_PREFIXES
from zoo.pretrained.timm import DEFAULT_TAGS
from zoo.system.storage import user_path

# The options that change no weight, and so go with any
_OF_TRAINING = ("drop_rate", "drop_path_rate")
_WEIGHTS_ENDINGS = (".safetensors", ".npz", ".pth", ".pt", ".bin")


class Source(NamedTuple):
    definition: str | catalog.Weights
    weights: str | None
    options: dict[str, Any]


def pretrained_source(name: str, pretrained: Any, options: dict[str, Any]) -> Source | None:
    """Say what to import, or None for a builder with fresh weights. It downloads nothing."""
    if not isinstance(pretrained, bool | str | os.PathLike | None):
        raise ZooError(f"pretrained takes true, false, a tag, a repository or a file, not {pretrained!r}.")
    if name.startswith(HUB_PREFIXES) and isinstance(pretrained, bool):
        return Source(name, None, options)
    stated = os.fspath(pretrained) if pretrained and pretrained is not True else None
    if name.startswith(libraries.PREFIXES):
        return _in_library(name, bool(pretrained), stated, options)
    model, tag = (name, None) if name in list_models() else catalog.split_tag(name)
    if not pretrained and not tag:
        return None
    if tag and stated not in (None, tag):
        raise ZooError(f"{name} names its weights already. Leave pretrained out.")
    wanted = stated or tag
    changed = options if model.startswith(gluoncv.PREFIX) else changed_options(model, options)
    source = (
        (wanted and _file_or_repository(model, wanted))
        or repository_of(model, wanted)
        or catalog.find(model, wanted)
    )
    variant = source.variant if isinstance(source, catalog.Weights) else {"variant": "timm"}
    others = [key for key, value in changed.items() if variant.get(key) != value and key not in _OF_TRAINING]
    if others:
        raise ZooError(f"These weights were trained without your {' and '.join(others)}. Leave that out.")
    kept = {key: value for key, value in changed.items() if key in _OF_TRAINING}
    is_file = isinstance(source, str) and Path(source).is_file()
    needs_name = (
        model in DEFAULT_TAGS or model == "darknet53" or model.endswith("_v2")
    )  # The file does not tell it.
    return Source(model, str(source), kept) if is_file and needs_name else Source(source, None, kept)


def _in_library(name: str, is_wanted: bool, stated: str | None, options: dict[str, Any]) -> Source:
    model = libraries.LibraryModel.of(name)
    if model.tag and stated not in (None, model.tag):
        raise ZooError(f"{name} names its weights already. Leave pretrained out.")
    if stated and (user_path(stated).is_file() or stated.endswith(_WEIGHTS_ENDINGS)):
        return Source(name, stated, options)
    tag = stated or model.tag or (libraries.DEFAULT if is_wanted else None)
    return Source(f"{model}.{tag}" if tag else name, None, options)


def _file_or_repository(model: str, text: str) -> str | None:
    if f"{model}.{text}" in catalog.catalog():
        return None
    if text.startswith(HUB_PREFIXES):
        return text
    if (path := user_path(text)).exists():
        return str(path.absolute())  # So that it is never taken for a model's name
    if re.fullmatch(r"[\w-]+/[\w.@-]+(?<!\.safetensors)", text):
        return HUB_PREFIXES[0] + text
    if "/" in text or text.endswith(".safetensors"):
        raise ZooError(f"There is no {text}. Pass a tag, a safetensors file, or a repository as OWNER/NAME.")
    return None
