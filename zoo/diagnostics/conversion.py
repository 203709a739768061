"""Converts a model and proves the result, by running both sides on the same images."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from zoo.diagnostics import runtimes
from zoo.diagnostics.runtimes import READ_BACK, Array, Side
from zoo.errors import ZooError
from zoo.execution import hybridized, upload
from zoo.formats.imported import Request
from zoo.formats.plain.written import Written
from zoo.graph import INPUT, Arrays
from zoo.importing import import_model
from zoo.importing.checking import TOLERANCE, relative_error
from zoo.model import Model, stored
from zoo.model.exporting import SUFFIXES, Options, export, files_of
from zoo.model.folder import save_model
from zoo.runtime import Symbol, mx
from zoo.system.atomic import atomic_files
from zoo.system.partials import partial_folder
from zoo.system.storage import writing_to

if TYPE_CHECKING:
    from zoo.model.quantizing import Quantization

log = logging.getLogger(__name__)

_BATCHES = (1, 3)
# A layer's name, with its output on one side and on the other
_Pairs = Iterable[tuple[str, Array, Array]]


@dataclass(frozen=True)
class ConversionResult:
    files: list[Path]
    # What ran the result, and its error. INT8 has figures of its own instead.
    runner: str = "onnxruntime"
    error: float | None = None
    # Why no other program ran it, where one could have
    unchecked: str | None = None
    outcome: "Written | Quantization | None" = None


def is_file_target(target: Path) -> bool:
    return target.suffix.lower() in SUFFIXES


def convert(model: Model, target: Path, options: Options) -> ConversionResult:
    """Write a model into an existing folder, and check it. A result that differs is not kept."""
    with writing_to(target):
        if not is_file_target(target):
            return _save(model, target)
        with atomic_files(target.parent) as folder:
            trial = folder / target.name
            outcome = export(stored(model), trial, options)
            if options.int8 is not None:
                return ConversionResult([target], outcome=outcome)
            if isinstance(outcome, Written):
                return _check_translation(model, trial, outcome, files_of(target))
            side = runtimes.for_one_file(model, trial, options.preprocess)
            return ConversionResult([target], side.title, _error(model, side))


def _check_translation(model: Model, trial: Path, written: Written, files: list[Path]) -> ConversionResult:
    again = import_model(*files_of(trial)[:2])
    error = _error(model, Side(READ_BACK, written.preprocess.normalize, again))
    try:
        side = runtimes.in_opencv(model, trial, written)
        return ConversionResult(files, side.title, _error(model, side), outcome=written)
    except runtimes.NoRuntimeError as reason:
        return ConversionResult(files, READ_BACK, error, str(reason), written)


def _save(model: Model, target: Path) -> ConversionResult:
    with partial_folder(target) as folder:
        model.save(folder / "trial")
        error = _error(model, Side(READ_BACK, model.preprocess.normalize, import_model(folder / "trial")))
    save_model(stored(model), target, replace_others=True)
    return ConversionResult([target], READ_BACK, error)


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

    error = relative_error(ours(names[-1]), theirs[0])
    if error <= TOLERANCE:
        return error
    layers = Session(found.model, names, found.source.name).run(found.source.laid_out(batch))
    pairs = ((name, ours(name), value) for name, value in zip(names, layers, strict=True))
    raise _mismatch(f"The import of {path} differs from onnxruntime", error, pairs)


def _error(model: Model, side: Side) -> float:
    return max(_compare(model, side, count) for count in _BATCHES)


def _compare(model: Model, side: Side, count: int) -> float:
    channels, height, width = model.input_shape
    pixels = np.random.default_rng(count).integers(0, 256, (count, height, width, channels), np.uint8)
    batch, their_batch = model.preprocess.normalize(pixels), side.prepare(pixels)
    expected = model(batch)
    if not np.isfinite(expected).all():
        raise ZooError(
            f"{model.name} gives NaN or infinity, so nothing can be compared. Check its weights and scale."
        )
    result = side.run(their_batch)
    if result.squeeze().shape == expected.squeeze().shape:  # Darknet has no vectors.
        result = result.reshape(expected.shape)
    error = relative_error(result, expected)
    if error <= TOLERANCE:
        return error
    what = f"In {side.title}, the result differs from MXNet's"
    if not side.layers:
        raise ZooError(
            f"{what} by {error:.1e}, and {TOLERANCE:.0e} is allowed. Nothing was written. Please report it."
        )
    our_layers = runtimes.layer_outputs(model.symbol, model.params, batch)
    pairs = zip(our_layers, side.layers(their_batch), strict=True)
    raise _mismatch(what, error, ((name, theirs, ours) for (name, ours), theirs in pairs))


def _mismatch(what: str, error: float, pairs: _Pairs) -> ZooError:
    where = "No single layer does."
    for name, one, other in pairs:
        layer_error = relative_error(one, other)
        if layer_error > TOLERANCE:
            where = f"The first layer that differs is {name}, by {layer_error:.1e}."
            break
    return ZooError(
        f"{what} by {error:.1e}, and {TOLERANCE:.0e} is allowed. {where} Nothing was written. "
        "End the model before that layer with --output-layer, or report it."
    )


def _run(symbol: Symbol, params: Arrays, batch: Array) -> Array:
    variables = {name: upload((params | {INPUT: batch})[name], mx.cpu()) for name in symbol.list_inputs()}
    return hybridized(symbol, variables)({})[0].asnumpy()
