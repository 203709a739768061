"""Chooses the weights that a model's name and ``pretrained=`` ask for. It downloads nothing."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from zoo.builders.registry import HARMLESS_OPTIONS, changed_options
from zoo.builders.timm_names import SAME_NAME
from zoo.errors import ZooError
from zoo.importing.spec import GLUONCV, HubRepository, ModelName, Spec, parse_path, parse_pretrained
from zoo.pretrained import catalog
from zoo.pretrained.libraries import DEFAULT_TAG, PYTORCH_LIBRARIES


class Source(NamedTuple):
    """What to import, with any file of weights for it and the options for its builder."""

    spec: Spec
    weights: Path | None
    options: dict[str, Any]


def choose_source(model: ModelName | HubRepository, pretrained: Any, options: dict[str, Any]) -> Source:
    """Say what ``get_model`` must import for these arguments."""
    if not isinstance(pretrained, bool | str | os.PathLike | None):
        raise ZooError(f"pretrained takes true, false, a tag, a repository or a file, not {pretrained!r}.")
    stated = None
    if pretrained and pretrained is not True:
        stated = os.fspath(pretrained)
    if isinstance(model, HubRepository):
        if stated:
            raise ZooError(f"{model} names its weights already. Leave pretrained out.")
        return Source(model, None, options)
    if model.tag and stated not in (None, model.tag):
        raise ZooError(f"{model}.{model.tag} names its weights already. Leave pretrained out.")
    if not pretrained and not model.tag:
        if model.library == GLUONCV and options:
            raise ZooError(f"GluonCV's models take no options here. Leave out {', '.join(options)}.")
        return Source(model, None, options)
    wanted = parse_pretrained(model, stated) if stated else model.tag
    if model.library not in PYTORCH_LIBRARIES:
        return _for_builder(model, wanted, options)
    if isinstance(wanted, Path):
        return Source(model, wanted, options)
    return Source(replace(model, tag=stated or model.tag or DEFAULT_TAG), None, options)


def published_weights(model: ModelName) -> catalog.Weights | HubRepository:
    """Find the weights of a model's tag, or else its default ones."""
    name = f"{model}.{model.tag}"
    if model.tag and str(model) in SAME_NAME and name not in catalog.catalog():
        return HubRepository(f"timm/{name}")
    weights = catalog.find(str(model), model.tag)
    if weights.repository and not weights.hash:  # The Hub's client verifies what the catalog cannot.
        return HubRepository(weights.repository)
    return weights


def _for_builder(
    model: ModelName, wanted: str | Path | HubRepository | None, options: dict[str, Any]
) -> Source:
    if model.library != GLUONCV:
        options = changed_options(model.name, options)
    spec: Spec
    weights, variant = None, {"variant": "timm"}
    if isinstance(wanted, HubRepository):
        spec = wanted
    elif not isinstance(wanted, Path):
        spec = published_weights(replace(model, tag=wanted))
    elif wanted.is_file() and not _is_told_by_its_weights(model):
        spec, weights = model, wanted
    else:
        spec = parse_path(wanted)
    if isinstance(spec, catalog.Weights):
        variant = spec.variant
    kept = {key: value for key, value in options.items() if key in HARMLESS_OPTIONS}
    others = [key for key, value in options.items() if key not in kept and variant.get(key) != value]
    if others:
        raise ZooError(f"These weights were trained without your {' and '.join(others)}. Leave that out.")
    return Source(spec, weights, kept)


def _is_told_by_its_weights(model: ModelName) -> bool:
    """Say whether a file of weights shows by itself that it is of this model, as a plain ResNet's does."""
    return str(model) not in (*SAME_NAME, "darknet53") and not model.name.endswith("_v2")
