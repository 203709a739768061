"""From a catalog entry to a graph with its published weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.builders import dinov2
from zoo.builders.darknet import DARKNET19
from zoo.builders.layouts import our_names
from zoo.builders.registry import build_symbol
from zoo.builders.vit import resized_positions
from zoo.card import Card, ImageShape, Preprocess, storable
from zoo.card.state import STATE_KEY, state_record
from zoo.errors import ZooError
from zoo.formats.array_files import read_safetensors
from zoo.formats.darknet.importer import imagenet_order, import_darknet
from zoo.formats.imported import Imported, Request
from zoo.formats.mxnet import gluoncv
from zoo.formats.mxnet.gluon import by_variable_name, import_block
from zoo.formats.mxnet.importer import import_symbol
from zoo.formats.params import read_named_arrays
from zoo.graph import INPUT, Arrays, array_shapes
from zoo.graph.resizing import for_any_size
from zoo.pretrained.catalog import Weights
from zoo.runtime import Symbol


def import_published(weights: Weights, request: Request) -> Imported:
    from zoo.pretrained.store import fetch  # Imported late: most commands need no HTTP stack.

    shape = checked_shape(weights.name, weights.input_shape, request)
    path = fetch(weights)
    importer = _import_gluoncv if weights.is_gluoncv else _import_zoo
    imported = importer(weights, path, shape, replace(request, weights=path, input_shape=shape))
    origin: dict[str, Any] = {"pretrained": weights.name, "url": weights.url, "hash": weights.hash}
    if request.options:
        origin["options"] = storable(request.options)
    facts = {"name": weights.model, "classes": weights.classes, "licence": weights.licence}
    return with_new_card(imported, weights.preprocess_at(shape), trained=True, origin=origin, **facts)


def with_new_card(imported: Imported, preprocess: Preprocess, **facts: Any) -> Imported:
    """Give an import a model card for its input. ``facts`` are the other fields of that."""
    card = Card(input_shape=imported.input_shape, preprocess=preprocess, **facts)
    return replace(imported, preprocess=preprocess, card=card)


def with_licence(imported: Imported, licence: str | None) -> Imported:
    """Note in the model card the licence that the source states for its weights."""
    return replace(imported, card=imported.card and replace(imported.card, licence=licence))


def checked_shape(name: str, own: ImageShape, request: Request) -> ImageShape:
    if request.weights:
        raise ZooError(f"{name} brings its own weights. Leave the other weights out.")
    shape = request.input_shape or own
    if shape[0] != own[0]:
        raise ZooError(
            f"The weights of {name} take {own[0]} channels, not {shape[0]}. "
            f"Pass input_shape={(own[0], *shape[1:])}; images are converted to fit."
        )
    return shape


def import_renamed(model: str, symbol: Symbol, saved: Arrays, request: Request) -> Imported:
    """Import a publisher's weights into one of the zoo's builders.

    A publisher's dense layer may be a 1x1 convolution here.
    """
    shape = request.input_shape or ()
    shapes, names = array_shapes(symbol, (1, *shape))[0], our_names(saved, model, symbol)
    arrays = {names[name]: array for name, array in saved.items()}
    if "pos_embed" in arrays and "pos_embed" in shapes:
        arrays["pos_embed"] = resized_positions(
            arrays["pos_embed"], shape, shapes["patch_embed.proj.weight"][-1]
        )
    if dinov2.POSITIONS in arrays:
        arrays[dinov2.POSITIONS] = dinov2.resized_positions(arrays[dinov2.POSITIONS], shape)
    for name, array in arrays.items():
        if shapes.get(name) == (*array.shape, 1, 1) or array.shape == (*shapes.get(name, ()), 1, 1):
            arrays[name] = array.reshape(shapes[name])
    imported = import_symbol(symbol, arrays, request, model)
    if all(name == ours for name, ours in names.items()):
        return imported
    places = {name: (names[name], array.shape) for name, array in saved.items()}
    return replace(imported, origin={STATE_KEY: state_record(places, {}, [])})


def _import_zoo(weights: Weights, path: Path, shape: ImageShape, request: Request) -> Imported:
    symbol = build_symbol(weights.model, shape, len(weights.classes), weights.variant | request.options)
    if weights.publisher == "Darknet":
        return import_symbol(symbol, _darknet19_arrays(path, symbol), request, weights.name)
    saved = read_safetensors(path) if path.suffix == ".safetensors" else read_named_arrays(path)
    saved.pop(dinov2.MASK_TOKEN, None)
    return import_renamed(weights.model, symbol, saved, request)


def _import_gluoncv(weights: Weights, path: Path, shape: ImageShape, request: Request) -> Imported:
    block = gluoncv.new_block(weights.model.removeprefix(gluoncv.PREFIX), None)
    saved = by_variable_name(block, read_named_arrays(path))
    known = set(block.collect_params())
    # GluonCV itself passes over extra weights in some of its files.
    used = {name: array for name, array in saved.items() if name in known}
    imported = import_block(block, used, replace(request, input_shape=weights.input_shape), main_first=True)
    if shape == weights.input_shape:
        return imported
    symbol = for_any_size(imported.symbol, weights.input_shape)
    return replace(imported, symbol=symbol, input_shape=shape)


def _darknet19_arrays(path: Path, symbol: Symbol) -> Arrays:
    """Name darknet19's weights.

    The file has no names, so the two graphs are paired by the order in which they read their weights.
    """
    stages = (
        "".join(
            f"[convolutional]\nbatch_normalize=1\nfilters={n}\nsize={size}\npad=1\n" for n, size in layers
        )
        for layers in DARKNET19
    )
    cfg = f"[net]\n{''.join(stages)}[convolutional]\nfilters=1000\nsize=1\n"
    theirs = import_darknet(Path("darknet19.cfg"), cfg, Request(weights=path, input_shape=(3, 1, 1)))
    pairs = zip(symbol.list_inputs(), theirs.symbol.list_inputs(), strict=True)
    arrays = {ours: (theirs.arrays or {})[name] for ours, name in pairs if ours != INPUT}
    return arrays | {name: arrays[name][imagenet_order()] for name in ("fc_weight", "fc_bias")}
