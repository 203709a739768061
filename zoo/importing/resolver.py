"""The one place that recognises a source of a model, for the commands, the library and ``model=`` alike.

A kind of source is one row of ``_SOURCES``, and a kind of file one of ``_BINARY_FILES`` or ``_TEXT_FILES``.
"""

import logging
import os
import re
import struct
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.errors import ZooError, suggest
from zoo.formats import limits
from zoo.formats.array_files import card_in
from zoo.formats.caffe.importer import import_caffe
from zoo.formats.darknet.cfg import is_cfg
from zoo.formats.darknet.importer import import_darknet
from zoo.formats.files import first_bytes, is_int8_export, is_npz, is_pytorch_file, model_file
from zoo.formats.imported import Imported, Request
from zoo.formats.mxnet.gluon import import_block
from zoo.formats.mxnet.importer import import_checkpoint, symbol_beside
from zoo.formats.params import read_named_arrays
from zoo.formats.safetensors_file import is_safetensors
from zoo.graph import Graph
from zoo.importing.named import import_exported_arrays, import_named
from zoo.importing.names import is_model_name, list_models
from zoo.model import Model
from zoo.model.folder import find_model, holds_model, read_model
from zoo.pretrained import catalog, hub, libraries
from zoo.pretrained.loading import import_published
from zoo.pretrained.repositories import import_any_module, import_repository, is_module
from zoo.system import extras
from zoo.system.outputs import CARD_FILE, is_run
from zoo.system.storage import PathLike, user_path
from zoo.system.text import read_text

log = logging.getLogger(__name__)

SAVED = "saved"
_PARAMS_MAGIC = struct.pack("<Q", 0x112)
_WEIGHTS_ENDINGS = (".caffemodel", ".weights", ".params", ".binaryproto")


def resolve(definition: Any, request: Request) -> Imported:
    """Import a source as the first kind that recognises it."""
    for recognises, importer in _SOURCES:
        if recognises(definition):
            return importer(definition, request)
    name = os.fspath(definition)
    hint = f"{suggest(name, list_models())} For GluonCV's, write gluoncv:NAME."
    if Path(name).suffix or "/" in name:
        hint = "Check the path. For a Hugging Face repository, write hf-hub:OWNER/REPO."
    raise ZooError(f"There is no file, folder or model named {name}. {hint}")


def names_a_model(definition: PathLike) -> bool:
    """Say whether it is a model's name. A file or a model's folder comes before a model of the same name."""
    path = user_path(definition)
    is_on_disk = (
        any(map(os.path.isfile, (path, path / hub.WEIGHTS_FILE))) or holds_model(path) or is_run(path)
    )
    return not is_on_disk and is_model_name(os.fspath(definition))


def holds_weights(definition: PathLike) -> bool:
    """Say whether a source that imports brings weights of its own, unlike a definition or a bare name."""
    path, name = user_path(definition), os.fspath(definition)
    if name.startswith(libraries.PREFIXES):
        return bool(libraries.LibraryModel.of(name).tag)
    if names_a_model(name):
        return name.startswith(hub.HUB_PREFIXES) or (
            name not in list_models() and bool(catalog.split_tag(name)[1])
        )
    return (
        path.is_dir()
        or _is_card(path)
        or any(recognises(path, first_bytes(path)) for recognises, _ in _BINARY_FILES)
    )


def is_quantized(definition: Any) -> bool:
    """Say whether it is an INT8 export, the one source that does not become a symbol."""
    is_path = isinstance(definition, str | os.PathLike) and os.path.isfile(user_path(definition))  # noqa: PTH113
    return is_path and is_int8_export(user_path(definition))


def open_quantized(definition: PathLike, request: Request) -> Model:
    extras.require("onnx", f"Reading {definition}")
    from zoo.formats.onnx.importer import read_export
    from zoo.model.quantized import QuantizedModel

    if request.weights or request.input_shape or request.num_classes or request.output is not None:
        raise ZooError(
            f"{definition} is INT8, so it only predicts and evaluates, as it is. To train it, or for other "
            "weights, sizes or outputs, use the float model that it came from."
        )
    return QuantizedModel(*read_export(model_file(definition, limits.WEIGHTS_BYTES)))


def is_onnx(path: Path) -> bool:
    """Say whether it starts as an ONNX file does: with its IR version, as protobuf's field 1."""
    return path.is_file() and (
        path.suffix.lower() == ".onnx" or bool(re.match(rb"\x08[\x01-\x1f]", first_bytes(path)))
    )


def _import_gluon_block(block: Any, request: Request) -> Imported:
    return import_block(block, read_named_arrays(request.weights) if request.weights else None, request)


def _is_repository(definition: PathLike) -> bool:
    folder = user_path(definition)
    return bool(hub.weights_in(folder)) and not holds_model(folder)


def _import_repository(definition: PathLike, request: Request) -> Imported:
    return import_repository(hub.weights_in(user_path(definition)) or Path(), request)


def _import_saved(definition: PathLike, request: Request) -> Imported:
    folder = user_path(definition)
    if request.weights:
        raise ZooError(f"{folder} is a saved model with its own weights. Leave the weights out.")
    found = find_model(folder)
    if found != folder:
        log.info(f"Using {found}.")
    model = Model(*read_model(found))
    graph, card = Graph(model.symbol), model.card
    if request.output is not None:
        graph = Graph(graph.output(graph.layer(str(request.output))))
    arrays = {name: model.params[name] for name in graph.symbol.list_inputs() if name in model.params}
    return Imported(
        graph.symbol, arrays, request.input_shape or card.input_shape, SAVED, card.preprocess, card=card
    )


def _is_card(definition: PathLike) -> bool:
    path = user_path(definition)
    return path.name == CARD_FILE and path.is_file() and b'"format_version"' in first_bytes(path)


def _import_file(definition: PathLike, request: Request) -> Imported:
    path = user_path(definition)
    start = first_bytes(model_file(path, limits.WEIGHTS_BYTES))
    for recognises, importer in _BINARY_FILES:
        if recognises(path, start):
            return importer(path, request)
    if path.suffix.lower() in _WEIGHTS_ENDINGS:
        raise _weights_in_first_place(path)
    limits.check_file_size(path, limits.DEFINITION_BYTES)
    text = read_text(path)
    if "\0" in text:
        raise ZooError(f"{path} is not text. Pass a Caffe prototxt, a Darknet cfg, a symbol JSON or ONNX.")
    import_text = next(importer for recognises, importer in _TEXT_FILES if recognises(text))
    return import_text(path, text, request)


def _import_params(path: Path, request: Request) -> Imported:
    """Import an MXNet checkpoint by its arrays, with the symbol that lies beside them."""
    if request.weights:
        raise _weights_in_first_place(path)
    return import_checkpoint(symbol_beside(path), replace(request, weights=path))


def _import_onnx(path: Path, request: Request) -> Imported:
    extras.require("onnx", f"Reading {path}")
    from zoo.formats.onnx.importer import import_onnx

    return import_onnx(path, request)


def _import_pytorch_file(path: Path, request: Request) -> Imported:
    if path.suffix.lower() != ".pt2":
        raise ZooError(
            f"{path} is a PyTorch file of weights or TorchScript. Name its model first, as timm:NAME or "
            "torchvision:NAME, and pass it as the weights; or import the module itself, or a .pt2 file."
        )
    extras.require("torch", f"Reading {path}")
    from zoo.formats.aten.importer import import_program

    return import_program(path, request)


def _weights_in_first_place(path: Path) -> ZooError:
    return ZooError(f"{path} holds weights. Pass the definition first, and this file as the weights.")


# In each table, a row is a test and an importer, and the first test that passes decides.
_SOURCES: list[tuple[Callable[[Any], bool], Callable[[Any, Request], Imported]]] = [
    (lambda source: isinstance(source, catalog.Weights), import_published),
    (is_module, import_any_module),
    (lambda source: not isinstance(source, str | os.PathLike), _import_gluon_block),
    (names_a_model, lambda name, request: import_named(os.fspath(name), request)),
    (_is_repository, _import_repository),
    (lambda path: user_path(path).is_dir(), _import_saved),
    (_is_card, lambda path, request: _import_saved(user_path(path).parent, request)),
    (lambda path: user_path(path).exists(), _import_file),
]
_BINARY_FILES: list[tuple[Callable[[Path, bytes], bool], Callable[[Path, Request], Imported]]] = [
    (lambda _, start: start.startswith(_PARAMS_MAGIC), _import_params),
    (lambda path, _: is_npz(path) or card_in(path) is not None, import_exported_arrays),
    (lambda path, start: is_safetensors(start) or path.suffix.lower() == ".safetensors", import_repository),
    (lambda path, _: is_pytorch_file(path), _import_pytorch_file),
    (lambda path, _: is_onnx(path), _import_onnx),
]
_TEXT_FILES: list[tuple[Callable[[str], bool], Callable[[Path, str, Request], Imported]]] = [
    (lambda text: text.lstrip().startswith("{"), lambda path, _, request: import_checkpoint(path, request)),
    (is_cfg, import_darknet),
    (lambda _: True, import_caffe),
]
