"""Imports a model by its name: from the hub, from the catalog, or as an architecture."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from zoo.builders.registry import build_model, build_symbol
from zoo.card import Card
from zoo.errors import ZooError
from zoo.formats.array_files import card_in, read_arrays
from zoo.formats.files import first_bytes
from zoo.formats.imported import Imported, Request, with_card
from zoo.formats.mxnet import gluoncv
from zoo.formats.mxnet.gluon import import_block
from zoo.formats.mxnet.importer import import_symbol
from zoo.formats.safetensors_file import array_names, is_safetensors
from zoo.graph import Arrays
from zoo.importing.checking import TOLERANCE, relative_error
from zoo.importing.names import is_in_gluon, list_models, repository_of
from zoo.model.probe import PROBE_KEY, probe
from zoo.pretrained import catalog, libraries, timm
from zoo.pretrained.hub import HUB_PREFIXES
from zoo.pretrained.loading import import_published, import_renamed
from zoo.pretrained.repositories import import_from_hub, import_repository
from zoo.runtime import mx

log = logging.getLogger(__name__)


def import_named(name: str, request: Request) -> Imported:
    card = card_in(request.weights) if request.weights else None
    if not card:
        return _import_named(name, request)
    try:
        imported = _import_as_exported(name, request, card)
    except ZooError as error:
        if card.classes or request.output is not None:
            raise
        raise ZooError(f"{error}\nIf the model was cut with output=, pass that layer again.") from error
    _warn_of_other_network(name, imported, card, request)
    origin = {key: value for key, value in card.origin.items() if key != PROBE_KEY}
    return with_card(imported, replace(card, origin=origin))


def _import_as_exported(name: str, request: Request, card: Card) -> Imported:
    """Build a network with the input, the classes and the options that its arrays' card states."""
    request = replace(
        request,
        input_shape=request.input_shape or card.input_shape,
        num_classes=request.num_classes if request.backbone_only else len(card.classes) or None,
        options=(_options_of(card, name) if card.name == name else {}) | request.options,
    )
    if name not in list_models():
        return _import_named(name, request)
    saved = read_arrays(Path(request.weights or ""))
    shape, count = request.input_shape or card.input_shape, request.num_classes or _classes_in(saved)
    return import_renamed(name, build_symbol(name, shape, count, request.options), saved, request)


def _warn_of_other_network(name: str, imported: Imported, card: Card, request: Request) -> None:
    """Notice an option, such as a stride or an activation, that changes the result and no array."""
    is_as_exported = imported.input_shape == card.input_shape and request.output is None
    if PROBE_KEY not in card.origin or not is_as_exported or request.backbone_only:
        return
    found = probe(imported.symbol, imported.arrays or {}, imported.input_shape)
    if relative_error(np.array(found), np.array(card.origin[PROBE_KEY])) > 100 * TOLERANCE:
        log.warning(
            f"With {request.weights}, {name} gives other outputs than the {card.name} that was exported. "
            "Unless the arrays were edited, that was built with other options. A saved model keeps those."
        )


def import_exported_arrays(path: Path, request: Request) -> Imported:
    """Import a file of arrays as the model that its card names."""
    card = card_in(path)
    is_known = card and (card.name in list_models() or card.name.startswith(libraries.PREFIXES))
    if not card or not is_known or request.weights:
        raise ZooError(f"{path} holds only arrays. Pass a model's name first, and this file as the weights.")
    return import_named(card.name, replace(request, weights=path))


def _import_named(name: str, request: Request) -> Imported:
    if name.startswith(libraries.PREFIXES):
        return libraries.import_from_library(name, request)
    if name.startswith(HUB_PREFIXES):
        return import_from_hub(name, request)
    model, tag = catalog.split_tag(name)
    if name not in list_models() and tag:
        repository = repository_of(model, tag)
        return (
            import_from_hub(repository, request)
            if repository
            else import_published(catalog.find(model, tag), request)
        )
    if request.weights and is_safetensors(first_bytes(request.weights)) and _has_timms_names(request.weights):
        imported = import_repository(request.weights, replace(request, weights=None), name)
        require_same_model(name, str(request.weights), imported.card.name if imported.card else "")
        return imported
    return _import_architecture(name, request)


def require_same_model(wanted: str, source: str, found: str) -> None:
    if wanted != found:
        raise ZooError(f"{source} holds a {found}, not a {wanted}. Name that model instead.")


def _has_timms_names(path: Path) -> bool:
    return any("." in name for name in array_names(path))


def _options_of(card: Card, name: str) -> dict[str, Any]:
    """Give the options that a model's builder or library was called with."""
    published = catalog.catalog().get(card.origin.get("pretrained", ""))
    if published:
        return published.variant
    if card.origin.get("format") == "timm" and name in list_models():
        return timm.options_for(name)
    return card.origin.get("options", {})


def _import_architecture(name: str, request: Request) -> Imported:
    """Build a zoo or GluonCV architecture, with arrays under the zoo's names or Gluon's."""
    saved = read_arrays(request.weights) if request.weights else None
    classes = _classes_in(saved) if saved and not request.backbone_only else request.num_classes
    if name in list_models():
        model = build_model(name, num_classes=classes, input_shape=request.input_shape)
        if saved is None:
            return Imported(model.symbol, None, model.input_shape, "zoo", model.preprocess, card=model.card)
        if saved.keys() & model.params.keys():
            imported = import_symbol(
                model.symbol, saved, replace(request, input_shape=model.input_shape), name
            )
            return replace(imported, preprocess=model.preprocess)
    bare = name.removeprefix(gluoncv.PREFIX)
    if is_in_gluon(name):
        with mx.name.NameManager():
            block = mx.gluon.model_zoo.vision.get_model(name, classes=classes or 1000)
    else:
        block = gluoncv.new_block(bare, classes)
    shape, preprocess = gluoncv.usual_input(bare)
    imported = import_block(
        block, saved, replace(request, input_shape=request.input_shape or shape), main_first=True
    )
    return replace(imported, format="gluon", preprocess=preprocess if imported.input_shape[0] == 3 else None)


def _classes_in(saved: Arrays) -> int:
    """Count the classes in a file of arrays. Gluon and the zoo both write the classifier last."""
    heads = [array for name, array in saved.items() if name.startswith(("output.", "fc.", "fc_"))]
    return len((heads or [array for array in saved.values() if array.ndim > 1] or list(saved.values()))[-1])
