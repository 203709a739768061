"""Hands a parsed source to its importer, for the commands, the library and ``model=`` alike."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from zoo.backends.placement import ONNXRUNTIME
from zoo.errors import ZooError
from zoo.formats.caffe.importer import import_caffe
from zoo.formats.darknet.importer import import_darknet
from zoo.formats.files import first_bytes, is_hdf5, is_keras_archive, read_definition
from zoo.formats.imported import Imported, Program, Request
from zoo.formats.mxnet.gluon import import_block
from zoo.formats.mxnet.importer import import_checkpoint, symbol_beside
from zoo.formats.params import read_named_arrays
from zoo.graph import Graph
from zoo.importing.named import import_exported_weights, import_named, warn_of_unused_options
from zoo.importing.pretrained import published_weights
from zoo.importing.spec import (
    GLUONCV,
    KERAS_FORMATS,
    ZOO,
    Format,
    HubRepository,
    ModelFile,
    ModelName,
    Spec,
    weights_in_first_place,
)
from zoo.model import Model
from zoo.model.folder import find_model, read_model
from zoo.pretrained import catalog, hub
from zoo.pretrained.loading import import_published
from zoo.pretrained.repositories import import_any_module, import_from_hub, import_repository
from zoo.system import extras

log = logging.getLogger(__name__)

SAVED = "saved"


def resolve(spec: Spec, request: Request) -> Imported:
    """Import any source."""
    if request.weights and not (isinstance(spec, ModelFile) and spec.format in KERAS_FORMATS):
        _refuse_keras_weights(request.weights)
    if isinstance(spec, ModelName):
        if spec.tag and spec.library in (ZOO, GLUONCV):
            return resolve(published_weights(spec), request)
        return import_named(spec, request)
    if isinstance(spec, catalog.Weights):
        return import_published(spec, request)
    if isinstance(spec, HubRepository):
        saved_model = hub.download_saved_model(spec.repo_id, spec.revision)
        if saved_model:
            return _import_saved(saved_model, request)
        return import_from_hub(spec.repo_id, spec.revision, request)
    if isinstance(spec, ModelFile):
        return _IMPORTERS[spec.format](spec.path, request)
    if spec.is_pytorch:
        return import_any_module(spec.network, request)
    saved = read_named_arrays(request.weights) if request.weights else None
    return import_block(spec.network, saved, request)


def _refuse_keras_weights(weights: Path) -> None:
    if is_hdf5(first_bytes(weights)) or is_keras_archive(weights):
        raise ZooError(
            f"{weights} is an HDF5 or a Keras file, and such weights go only with a Keras model. If they are "
            "Caffe's, save them as a binary .caffemodel."
        )


def _open_int8_onnx(path: Path, request: Request) -> Imported:
    extras.require("onnx", f"Reading {path}")
    from zoo.backends.on_onnxruntime import prepare_export
    from zoo.formats.onnx.importer import read_export

    _require_as_it_is(path, request)
    graph, card = read_export(path)
    program = Program(ONNXRUNTIME, partial(prepare_export, graph), len(card.classes))
    return Imported(None, {}, card.input_shape, "onnx", card.preprocess, card=card, program=program)


def _require_as_it_is(path: Path, request: Request) -> None:
    if request.weights or request.input_shape or request.num_classes or request.output is not None:
        raise ZooError(
            f"{path} is INT8, so it only predicts and evaluates, as it is. To train it, or for other "
            "weights, sizes or outputs, use the float model that it came from."
        )


def _import_keras(path: Path, request: Request) -> Imported:
    extras.require("keras", f"Reading {path}")
    from zoo.formats.keras.importer import import_keras

    return import_keras(path, request)


def _import_litert(path: Path, request: Request) -> Imported:
    extras.require("litert", f"Reading {path}")
    from zoo.formats.litert.files import read_litert
    from zoo.formats.litert.importer import import_litert
    from zoo.formats.litert.quantized_files import read_quantized

    file = read_litert(path)
    if not file.is_quantized:
        return import_litert(file, request)
    _require_as_it_is(path, request)
    return read_quantized(file)


def _import_saved(folder: Path, request: Request) -> Imported:
    if request.weights:
        raise ZooError(f"{folder} is a saved model with its own weights. Leave the weights out.")
    found = find_model(folder)
    if found != folder:
        log.info(f"Using {found}.")
    model = Model(*read_model(found))
    graph, card = Graph(model.symbol), model.card
    own_options = card.origin.get("options", {})
    unused = [key for key, value in request.options.items() if own_options.get(key) != value]
    warn_of_unused_options(f"{folder} is a saved model with its own graph", unused)
    if request.output is not None:
        graph = Graph(graph.output(graph.layer(str(request.output))))
    params = {name: model.params[name] for name in graph.symbol.list_inputs() if name in model.params}
    shape = request.input_shape or card.input_shape
    return Imported(graph.symbol, params, shape, SAVED, card.preprocess, card=card)


def _import_params(path: Path, request: Request) -> Imported:
    """Import an MXNet checkpoint by its weights, with the symbol that lies beside them."""
    if request.weights:
        raise weights_in_first_place(path)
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


_IMPORTERS: dict[Format, Callable[[Path, Request], Imported]] = {
    Format.SAVED: _import_saved,
    Format.REPOSITORY: import_repository,
    Format.EXPORTED_WEIGHTS: import_exported_weights,
    Format.MXNET_PARAMS: _import_params,
    Format.MXNET_SYMBOL: import_checkpoint,
    Format.PYTORCH: _import_pytorch_file,
    Format.ONNX: _import_onnx,
    Format.INT8_ONNX: _open_int8_onnx,
    **dict.fromkeys(KERAS_FORMATS, _import_keras),
    Format.LITERT: _import_litert,
    Format.DARKNET: lambda path, request: import_darknet(path, read_definition(path), request),
    Format.CAFFE: lambda path, request: import_caffe(path, read_definition(path), request),
}
