"""Converts a model and proves the result, by running both sides on the same images."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.errors import ZooError
from zoo.execution import hybridized, node_by_node, upload
from zoo.formats.imported import Request
from zoo.graph import INPUT, Arrays, Graph
from zoo.graph.translation import value_names
from zoo.importing import import_model
from zoo.importing.checking import TOLERANCE, relative_error
from zoo.model import Model, stored
from zoo.model.exporting import ONNX, TORCH, check_target
from zoo.model.folder import save_model
from zoo.runtime import Symbol, mx
from zoo.system.atomic import keep_permissions
from zoo.system.partials import partial_folder
from zoo.system.storage import writing_to

log = logging.getLogger(__name__)

_BATCHES = (1, 3)
Array = NDArray[Any]
# A layer's name, with its output on one side and on the other
_Pairs = Iterable[tuple[str, Array, Array]]


@dataclass(frozen=True)
class _Side:
    title: str
    run: Callable[[Array], Array]
    # Each layer's output for the same input, in running order.
    layers: Callable[[Array], list[Array]]


def is_file_target(target: Path) -> bool:
    return target.suffix.lower() in ONNX + TORCH


def convert(model: Model, target: Path, preprocess: bool = False) -> tuple[str, float]:
    """Write and check a model, and give what ran the result, and its error.

    A result that differs never gets the target's name.
    """
    if preprocess or is_file_target(target):
        check_target(target, preprocess)
    with writing_to(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial_folder(target) as folder:
            trial = folder / f"trial{target.suffix.lower()}"
            if is_file_target(target):
                model.export(trial, preprocess=preprocess)
            else:
                model.save(trial)
            side = _side_of(model, trial, preprocess)
            error = max(_compare(model, side, _pixels(model, count)) for count in _BATCHES)
            if is_file_target(target):
                keep_permissions(target, trial)
                trial.replace(target)
            else:
                save_model(stored(model), target, replace_others=True)
    return side.title, error


def check_onnx_source(path: Path, request: Request) -> float | None:
    """Give the import's error against onnxruntime, or None if that cannot run the file."""
    from zoo.formats.onnx.importer import translate
    from zoo.formats.onnx.running import Session

    found = translate(path, request)
    shape, names = found.imported.input_shape, list(found.tensors)
    batch = np.random.default_rng(0).standard_normal((found.source.sizes[0] or 2, *shape), np.float32)
    try:
        theirs = Session(found.model, names[-1:], found.source.name).run(found.source.laid_out(batch))
    except ZooError as failure:
        log.warning(f"The import of {path} is not compared with its source. {failure}")
        return None

    def ours(name: str) -> Array:
        return _run(found.tensors[name].symbol, found.imported.arrays or {}, batch)

    if (error := relative_error(ours(names[-1]), theirs[0])) <= TOLERANCE:
        return error
    layers = Session(found.model, names, found.source.name).run(found.source.laid_out(batch))
    pairs = ((name, ours(name), value) for name, value in zip(names, layers, strict=True))
    raise _mismatch(f"The import of {path} differs from onnxruntime", error, pairs)


def _pixels(model: Model, count: int) -> Array:
    channels, height, width = model.input_shape
    return np.random.default_rng(count).integers(0, 256, (count, height, width, channels), np.uint8)


def _compare(model: Model, side: _Side, pixels: Array) -> float:
    batch = model.preprocess.normalize(pixels)
    if not np.isfinite(expected := model(batch)).all():
        raise ZooError(
            f"{model.name} gives NaN or infinity, so nothing can be compared. Check its weights and scale."
        )
    if (error := relative_error(side.run(pixels), expected)) <= TOLERANCE:
        return error
    pairs = zip(_layers(model.symbol, model.params, batch), side.layers(pixels), strict=True)
    layers = ((name, theirs, ours) for (name, ours), theirs in pairs)
    raise _mismatch(f"In {side.title}, the result differs from MXNet's", error, layers)


def _mismatch(what: str, error: float, pairs: _Pairs) -> ZooError:
    errors = ((name, relative_error(one, other)) for name, one, other in pairs)
    first = next(((name, one) for name, one in errors if one > TOLERANCE), None)
    where = (
        "The first layer that differs is {}, by {:.1e}.".format(*first) if first else "No single layer does."
    )
    return ZooError(
        f"{what} by {error:.1e}, and {TOLERANCE:.0e} is allowed. {where} Nothing was written. "
        "End the model before that layer with --output-layer, or report it."
    )


def _layers(symbol: Symbol, arrays: Arrays, batch: Array) -> Iterator[tuple[str, Array]]:
    variables = {name: upload(array, mx.cpu()) for name, array in (arrays | {INPUT: batch}).items()}
    for node, outputs in node_by_node(Graph(symbol), variables):
        if not node.is_variable:
            yield f"{node.name} ({node.op})", outputs[0].asnumpy()


def _run(symbol: Symbol, arrays: Arrays, batch: Array) -> Array:
    variables = {name: upload((arrays | {INPUT: batch})[name], mx.cpu()) for name in symbol.list_inputs()}
    return hybridized(symbol, variables)({})[0].asnumpy()


def _side_of(model: Model, written: Path, preprocess: bool) -> _Side:
    if written.suffix in ONNX:
        return _in_onnxruntime(model, written, preprocess)
    if written.suffix in TORCH:
        return _in_pytorch(model, written)
    saved = import_model(written)
    return _Side(
        "the saved model",
        lambda pixels: saved(saved.preprocess.normalize(pixels)),
        lambda pixels: [
            one for _, one in _layers(saved.symbol, saved.params, saved.preprocess.normalize(pixels))
        ],
    )


def _in_onnxruntime(model: Model, written: Path, preprocess: bool) -> _Side:
    from zoo.formats.onnx.running import Session

    session = Session(written)
    names = [own[0] for node, own in value_names(Graph(model.symbol)).items() if not node.is_variable]

    def fed(pixels: Array) -> Array:
        return pixels if preprocess else model.preprocess.normalize(pixels)

    return _Side(
        "onnxruntime",
        lambda pixels: session.run(fed(pixels))[0],
        lambda pixels: Session(written, names).run(fed(pixels)),
    )


def _in_pytorch(model: Model, written: Path) -> _Side:
    import torch

    from zoo.formats.torch.files import read_torch

    loaded = read_torch(written, written.suffix)

    @torch.no_grad()
    def layers(pixels: Array) -> list[Array]:
        found: list[Array] = []
        model.to_torch().run(
            (torch.tensor(model.preprocess.normalize(pixels)),),
            lambda _, one: found.append(one.numpy().copy()),
        )
        return found

    return _Side(
        "PyTorch",
        torch.no_grad()(lambda pixels: loaded(torch.tensor(model.preprocess.normalize(pixels))).numpy()),
        layers,
    )
