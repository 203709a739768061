"""Recognises what was handed to ``import_model``, and calls its importer."""

import os
import re
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.builders.registry import build_model
from zoo.errors import ZooError, suggest
from zoo.formats import limits
from zoo.formats.caffe.importer import import_caffe
from zoo.formats.darknet.cfg import is_cfg
from zoo.formats.darknet.importer import import_darknet
from zoo.formats.files import first_bytes, model_file
from zoo.formats.imported import Imported, Request
from zoo.formats.mxnet import gluoncv
from zoo.formats.mxnet.gluon import import_block
from zoo.formats.mxnet.importer import import_checkpoint, import_symbol, symbol_beside
from zoo.formats.params import read_named_arrays
from zoo.formats.safetensors_file import is_safetensors
from zoo.graph import Arrays, Graph
from zoo.importing.names import list_models
from zoo.model import CARD_FILE, read_model
from zoo.pretrained import catalog, timm
from zoo.pretrained.loading import import_published
from zoo.runtime import mx
from zoo.system import extras
from zoo.system.storage import PathLike
from zoo.system.text import read_text

# A missing darknet19.cfg is a wrong path, not a wrong tag.
_FILE_ENDINGS = ("cfg", "prototxt", "json", "params", "weights", "caffemodel", "safetensors", "onnx")


def run_importer(definition: Any, request: Request, num_classes: int | None) -> Imported:
    if isinstance(definition, catalog.Weights):
        return import_published(definition, request)
    if not isinstance(definition, str | os.PathLike):
        return import_block(
            definition, read_named_arrays(request.weights) if request.weights else None, request
        )
    name, path = os.fspath(definition), Path(definition).expanduser()
    if names_a_model(definition):
        return _import_named(name, request, num_classes)
    if (path / timm.WEIGHTS_FILE).is_file() and not (path / CARD_FILE).exists():
        return timm.import_timm(path / timm.WEIGHTS_FILE, request)
    if path.is_dir():
        return _import_saved(path, request)
    if not path.exists():
        hint = (
            "Check the path. For a Hugging Face repository, write hf-hub:OWNER/REPO."
            if path.suffix or "/" in name
            else f"{suggest(name, list_models())} For GluonCV's, write gluoncv:NAME."
        )
        raise ZooError(f"There is no file, folder or model named {name}. {hint}")
    return _import_file(path, request)


def names_a_model(definition: PathLike) -> bool:
    """A file or a model's folder comes before a model of the same name."""
    path = Path(definition).expanduser()
    is_on_disk = any(map(os.path.isfile, (path, path / CARD_FILE, path / timm.WEIGHTS_FILE)))
    return not is_on_disk and is_model_name(os.fspath(definition))


def is_model_name(name: str) -> bool:
    model, tag = catalog.split_tag(name)
    is_tagged = tag not in _FILE_ENDINGS and bool(catalog.published_for(model))
    has_prefix = name.startswith((gluoncv.PREFIX, *timm.HUB_PREFIXES))
    return has_prefix or is_tagged or name in list_models() or _is_in_gluon(name)


def _is_in_gluon(name: str) -> bool:
    """MXNet's own vision models need no extra. "mobilenet0.25" is its function mobilenet0_25."""
    function = (
        name.replace("mobilenetv2", "mobilenet_v2").replace("inceptionv3", "inception_v3").replace(".", "_")
    )
    return bool(re.fullmatch(r"[a-z]+(\d.*|v\d.*|net)", name)) and hasattr(
        mx.gluon.model_zoo.vision, function
    )


def is_onnx(path: Path) -> bool:
    """An ONNX file starts with its IR version, as protobuf's field 1. No text does."""
    return path.is_file() and (
        path.suffix.lower() == ".onnx" or bool(re.match(rb"\x08[\x01-\x1f]", first_bytes(path)))
    )


def _import_file(path: Path, request: Request) -> Imported:
    start = first_bytes(model_file(path, limits.WEIGHTS_BYTES))
    if start.startswith(struct.pack("<Q", 0x112)) and not request.weights:
        return import_checkpoint(symbol_beside(path), replace(request, weights=path))
    if is_safetensors(start) or path.suffix.lower() == ".safetensors":
        return timm.import_timm(path, request)
    if is_onnx(path):
        extras.require("onnx", f"Reading {path}")
        from zoo.formats.onnx.importer import import_onnx

        return import_onnx(path, request)
    if path.suffix.lower() in (".caffemodel", ".weights", ".params", ".binaryproto"):
        raise ZooError(f"{path} holds weights. Pass the definition first, and this file as the weights.")
    limits.check_file_size(path, limits.DEFINITION_BYTES)
    text = read_text(path)
    if "\0" in text:
        raise ZooError(f"{path} is not text. Pass a Caffe prototxt, a Darknet cfg, a symbol JSON or ONNX.")
    if text.lstrip().startswith("{"):
        return import_checkpoint(path, request)
    return (import_darknet if is_cfg(text) else import_caffe)(path, text, request)


def _import_saved(folder: Path, request: Request) -> Imported:
    if request.weights:
        raise ZooError(f"{folder} is a saved model with its own weights. Leave the weights out.")
    model = read_model(folder)
    graph, card = Graph(model.symbol), model.card
    if request.output is not None:
        graph = Graph(graph.output(graph.layer(str(request.output))))
    arrays = {name: model.params[name] for name in graph.symbol.list_inputs() if name in model.params}
    return Imported(
        graph.symbol, arrays, request.input_shape or card.input_shape, "saved", card.preprocess, card=card
    )


def _import_named(name: str, request: Request, num_classes: int | None) -> Imported:
    if name.startswith(timm.HUB_PREFIXES):
        return timm.import_timm(timm.from_hub(name), request)
    if name not in list_models() and (parts := catalog.split_tag(name))[1]:
        return import_published(catalog.find(*parts), request)
    if request.weights and is_safetensors(first_bytes(request.weights)):
        imported = timm.import_timm(request.weights, replace(request, weights=None))
        require_same_model(name, str(request.weights), imported.card.name if imported.card else "")
        return imported
    return _import_architecture(name, request, num_classes)


def require_same_model(wanted: str, source: str, found: str) -> None:
    if wanted != found:
        raise ZooError(f"{source} holds a {found}, not a {wanted}. Name that model instead.")


def _import_architecture(name: str, request: Request, num_classes: int | None) -> Imported:
    """A zoo or GluonCV architecture, with arrays under the zoo's names or Gluon's."""
    saved = read_named_arrays(request.weights) if request.weights else None
    classes = _classes_in(saved) if saved and not request.backbone_only else num_classes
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
    if _is_in_gluon(name):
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
    """Gluon writes the classifier last; the zoo writes it last among the trainable arrays."""
    heads = [array for name, array in saved.items() if name.startswith(("output.", "fc.", "fc_"))]
    return len((heads or [array for array in saved.values() if array.ndim > 1] or list(saved.values()))[-1])
