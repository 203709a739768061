"""Imports an architecture by its name, with fresh weights or those of a file."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from zoo.backends.tolerance import TOLERANCE, relative_error
from zoo.builders import timm_names
from zoo.builders.registry import build_symbol
from zoo.card import Card
from zoo.errors import ZooError
from zoo.formats.array_files import array_names, card_in, read_arrays
from zoo.formats.files import first_bytes, is_pytorch_file, is_safetensors
from zoo.formats.imported import Imported, Request, with_card
from zoo.formats.mxnet import gluoncv
from zoo.formats.mxnet.gluon import import_block
from zoo.formats.mxnet.importer import import_symbol
from zoo.graph import Arrays
from zoo.importing.fresh import build_model
from zoo.importing.spec import GLUONCV, ZOO, ModelName, is_in_gluon, parse_name
from zoo.model.exporting import PROBE_KEY, probe
from zoo.pretrained import catalog
from zoo.pretrained.libraries import PYTORCH_LIBRARIES, import_from_library
from zoo.pretrained.loading import import_renamed
from zoo.pretrained.repositories import import_repository
from zoo.runtime import mx

log = logging.getLogger(__name__)


def import_named(model: ModelName, request: Request) -> Imported:
    card = card_in(request.weights) if request.weights else None
    if not card:
        return _import_without_card(model, request)
    try:
        imported = _import_as_exported(model, request, card)
    except ZooError as error:
        if card.classes or request.output is not None:
            raise
        raise ZooError(f"{error}\nIf the model was cut with output=, pass that layer again.") from error
    _warn_of_other_network(str(model), imported, card, request)
    origin = {key: value for key, value in card.origin.items() if key != PROBE_KEY}
    return with_card(imported, replace(card, origin=origin))


def _import_as_exported(model: ModelName, request: Request, card: Card) -> Imported:
    """Build a network with the input, the classes and the options that the weights' model card states."""
    shape = request.input_shape or card.input_shape
    request = replace(request, input_shape=shape)
    if not request.backbone_only:
        request = replace(request, num_classes=len(card.classes) or None)
    if card.name == str(model):
        request = replace(request, options=_options_of(card, model) | request.options)
    if model.library != ZOO:
        return _import_without_card(model, request)
    saved = read_arrays(Path(request.weights or ""))
    symbol = build_symbol(model.name, shape, request.num_classes or _classes_in(saved), request.options)
    return import_renamed(model.name, symbol, saved, request)


def _warn_of_other_network(name: str, imported: Imported, card: Card, request: Request) -> None:
    """Notice an option, such as a stride or an activation, that changes the result and no weight."""
    is_as_exported = imported.input_shape == card.input_shape and request.output is None
    if PROBE_KEY not in card.origin or not is_as_exported or request.backbone_only:
        return
    found = probe(imported.symbol, imported.arrays or {}, imported.input_shape)
    if relative_error(np.array(found), np.array(card.origin[PROBE_KEY])) > 100 * TOLERANCE:
        log.warning(
            f"With {request.weights}, {name} gives other outputs than the {card.name} that was exported. "
            "Unless the weights were edited, that was built with other options. A saved model keeps those."
        )


def import_exported_weights(path: Path, request: Request) -> Imported:
    """Import a file of weights as the model that its model card names."""
    card = card_in(path)
    model = card and parse_name(card.name)
    if isinstance(model, ModelName) and model.library in (ZOO, *PYTORCH_LIBRARIES) and not request.weights:
        return import_named(model, replace(request, weights=path))
    raise ZooError(f"{path} holds only arrays. Pass a model's name first, and this file as the weights.")


def _import_without_card(model: ModelName, request: Request) -> Imported:
    if model.library in PYTORCH_LIBRARIES:
        return import_from_library(model.library, model.name, model.tag, request)
    if request.weights and _is_from_timm(request.weights):
        imported = import_repository(request.weights, replace(request, weights=None), str(model))
        require_same_model(str(model), str(request.weights), imported.card.name if imported.card else "")
        return imported
    return _import_architecture(model, request)


def require_same_model(wanted: str, source: str, found: str) -> None:
    if wanted != found:
        raise ZooError(f"{source} holds a {found}, not a {wanted}. Name that model instead.")


def warn_of_unused_options(reason: str, options: list[str]) -> None:
    """Warn that a builder's options have no effect.

    Applying or refusing them would keep a stopped run that names them from resuming.
    """
    if not options:
        return
    remedy = " For stochastic depth, train with drop_path=." if "drop_path_rate" in options else ""
    log.warning(f"{reason}, so {' and '.join(options)} cannot change it.{remedy}")


def _is_from_timm(path: Path) -> bool:
    return is_safetensors(first_bytes(path)) and any("." in name for name in array_names(path))


def _options_of(card: Card, model: ModelName) -> dict[str, Any]:
    """Give the options that a model's builder or library was called with."""
    published = catalog.catalog().get(card.origin.get("pretrained", ""))
    if published:
        return published.variant | card.origin.get("options", {})
    if card.origin.get("format") == "timm" and model.library == ZOO:
        return timm_names.options_for(model.name)
    return card.origin.get("options", {})


def _import_architecture(model: ModelName, request: Request) -> Imported:
    """Build a zoo or GluonCV architecture, with weights under the zoo's names or Gluon's."""
    if request.weights and is_pytorch_file(request.weights):
        raise ZooError(
            f"{request.weights} is a PyTorch file, which loads only into a model of timm or torchvision. "
            "Name the model as timm:NAME or torchvision:NAME, or in training as model=timm model.name=NAME."
        )
    saved = read_arrays(request.weights) if request.weights else None
    warn_of_unused_options(f"{request.weights} loads into the default {model}", list(request.options))
    classes = request.num_classes
    if saved and not request.backbone_only:
        classes = _classes_in(saved)
    if model.library == ZOO:
        fresh = build_model(model.name, num_classes=classes, input_shape=request.input_shape)
        if saved is None:
            return Imported(fresh.symbol, None, fresh.input_shape, "zoo", fresh.preprocess, card=fresh.card)
        if saved.keys() & fresh.params.keys():
            request = replace(request, input_shape=fresh.input_shape)
            imported = import_symbol(fresh.symbol, saved, request, model.name)
            return replace(imported, preprocess=fresh.preprocess)
    if model.library != GLUONCV and is_in_gluon(model.name):
        with mx.name.NameManager():
            block = mx.gluon.model_zoo.vision.get_model(model.name, classes=classes or 1000)
    else:
        block = gluoncv.new_block(model.name, classes)
    shape, preprocess = gluoncv.usual_input(model.name)
    request = replace(request, input_shape=request.input_shape or shape)
    imported = import_block(block, saved, request, main_first=True)
    return replace(imported, format="gluon", preprocess=preprocess if imported.input_shape[0] == 3 else None)


def _classes_in(saved: Arrays) -> int:
    """Count the classes in a file of weights. Gluon and the zoo both write the classifier last."""
    heads = [weight for name, weight in saved.items() if name.startswith(("output.", "fc.", "fc_"))]
    matrices = [weight for weight in saved.values() if weight.ndim > 1]
    candidates = heads or matrices or list(saved.values())
    return len(candidates[-1])
