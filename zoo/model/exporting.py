"""Writes a model for another runtime, in the format that the file's name asks for, and checks the result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from zoo.backends import Backend
from zoo.backends.placement import ON_MXNET
from zoo.card import Card, ImageShape
from zoo.formats.array_files import write_arrays
from zoo.formats.plain.written import Written
from zoo.graph import Arrays, Graph
from zoo.model import runtimes
from zoo.model.checking import (
    IMAGES_TO_COMPARE,
    Comparison,
    require_outputs_in_half_range,
    require_weights_in_half_range,
)
from zoo.model.folder import Stored
from zoo.model.int8_budget import Quantization
from zoo.model.outputs import with_novelty, with_stages
from zoo.model.targets import (
    ARRAYS,
    CAFFE,
    DARKNET,
    LITERT,
    NCNN,
    ONNX,
    TORCH,
    Options,
    check_target,
    files_of,
)
from zoo.runtime import Symbol
from zoo.system import extras
from zoo.system.atomic import atomic_file, atomic_files, synced_file
from zoo.system.storage import writing_to

PROBE_KEY = "probe"
_OUTPUTS_KEPT = 16


@dataclass(frozen=True)
class Exported:
    files: list[Path]
    # What ran the result, and its error. INT8 has figures of its own instead.
    runner: str = "onnxruntime"
    error: float | None = None
    # Why no other program ran it, where one could have
    unchecked: str | None = None
    outcome: Written | Quantization | None = None

    def notes(self) -> list[str]:
        notes = []
        if self.unchecked:
            notes.append(f"It was only read back by the zoo itself: {self.unchecked}.")
        if self.outcome:
            notes.append(self.outcome.description())
        return notes


_Exporter = Callable[[Stored, Path, Options], Exported]
# For a format of one file, both take the model, the file, its suffix and the options.
_Writer = Callable[[Stored, BinaryIO, str, Options], None]
_Runtime = Callable[[Stored, Path, str, Options], runtimes.Side]


def torch_module(symbol: Symbol, arrays: Arrays, card: Card) -> Any:
    extras.require("torch", "A PyTorch module")
    from zoo.formats.torch.module import SymbolModule

    return SymbolModule(Graph(symbol, (2, *card.input_shape)), arrays).eval()


def probe(symbol: Symbol, arrays: Arrays, shape: ImageShape) -> list[float]:
    """Give a few outputs, by which a file of arrays notices that it has gone into another network."""
    image = np.random.RandomState(0).standard_normal((1, *shape)).astype(np.float32)
    return np.nan_to_num(Backend(symbol, ON_MXNET)(image, arrays)[0]).ravel()[:_OUTPUTS_KEPT].tolist()


def export(model: Stored, target: Path, options: Options) -> Exported:
    """Write all of a format's files, or none if the result differs from the model."""
    check_target(target, options)
    if options.stages:
        model = with_stages(model)
    if options.novelty:
        model = with_novelty(model)
    if options.has("int8"):
        model = model._replace(card=model.card.for_other_weights())
    if options.half:
        require_weights_in_half_range(model)
    with writing_to(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        exporters = _INT8_EXPORTERS if options.has("int8") else _EXPORTERS
        return exporters[target.suffix.lower()](model, target, options)


def _export_translation(model: Stored, target: Path, options: Options) -> Exported:
    from zoo.formats.caffe.exporter import to_caffe
    from zoo.formats.darknet.exporter import to_darknet

    # These formats name the weights anew, and their definitions are for people to read.
    model = model._replace(card=replace(model.card, heads=(), novelty=None))
    if target.suffix.lower() == CAFFE:
        written = to_caffe(*model, options.stock_layers, options.batch_size or 1)
    else:
        written = to_darknet(*model)
    files, comparison = files_of(target), Comparison(model, options)
    with _written_together(target, written.files) as folder:
        error = comparison.error_of(runtimes.read_back(folder / target.name, written))
        try:
            side = runtimes.in_opencv(model, target, written)
            return Exported(files, side.title, comparison.error_of(side), outcome=written)
        except runtimes.NoRuntimeError as reason:
            return Exported(files, runtimes.READ_BACK, error, str(reason), written)


def _export_ncnn(model: Stored, target: Path, options: Options) -> Exported:
    from zoo.formats.ncnn import to_ncnn

    written, files = to_ncnn(*model, options.half), files_of(target)
    with _written_together(target, written.files) as folder:
        side = runtimes.in_ncnn(model, *(folder / path.name for path in files))
        in_one_process = Comparison(model, replace(options, batch_size=IMAGES_TO_COMPARE))
        return Exported(files, side.title, in_one_process.error_of(side), outcome=written)


@contextmanager
def _written_together(target: Path, contents: dict[str, bytes]) -> Iterator[Path]:
    """Write a format's files into a folder, from which they are moved into place if the block succeeds."""
    with atomic_files(target.parent) as folder:
        for path in files_of(target):
            with synced_file(folder / path.name) as file:
                file.write(contents[path.suffix.lower()])
        yield folder


def _one_file(write: _Writer, runtime: _Runtime) -> _Exporter:
    def export_file(model: Stored, target: Path, options: Options) -> Exported:
        suffix = target.suffix.lower()
        with atomic_file(target) as file:
            write(model, file, suffix, options)
            file.flush()
            side = runtime(model, Path(file.name), suffix, options)
            return Exported([target], side.title, Comparison(model, options).error_of(side))

    return export_file


def _write_onnx(model: Stored, file: BinaryIO, _suffix: str, options: Options) -> None:
    from zoo.formats.onnx.exporter import add_preprocessing, to_onnx

    if options.half:
        require_outputs_in_half_range(model)
    graph = to_onnx(*model, opset=options.opset, batch_size=options.batch_size, half=options.half)
    if options.preprocess:
        add_preprocessing(graph, model.card)
    file.write(graph.SerializeToString())


def _write_torch(model: Stored, file: BinaryIO, suffix: str, options: Options) -> None:
    from zoo.formats.torch.files import write_torch

    write_torch(torch_module(*model), model.card, file, suffix, options.batch_size)


def _write_litert(model: Stored, file: BinaryIO, _suffix: str, options: Options) -> None:
    from zoo.model.for_litert import write_float

    # Read back, the file has its layers folded and reordered, so its embeddings would not fit the summary.
    write_float(model._replace(card=replace(model.card, novelty=None)), file, options)


def _write_weights(model: Stored, file: BinaryIO, suffix: str, options: Options) -> None:
    symbol, arrays, card = model
    if options.half:  # The probe must be that of the rounded weights.
        arrays = {name: one.astype("f2").astype("f4") for name, one in arrays.items()}
    if suffix == ".npz":  # Its comment has no room for the summary.
        card = replace(card, novelty=None)
    origin = card.origin | {PROBE_KEY: probe(symbol, arrays, card.input_shape)}
    write_arrays(arrays, replace(card, origin=origin), file, suffix, options.half)


def _export_int8_onnx(model: Stored, target: Path, options: Options) -> Exported:
    from zoo.model.int8_onnx import write_int8

    with atomic_file(target) as file:
        return Exported([target], outcome=write_int8(model, file, options))


def _export_int8_litert(model: Stored, target: Path, options: Options) -> Exported:
    from zoo.model.for_litert import write_int8

    with atomic_file(target) as file:
        return Exported([target], "LiteRT", outcome=write_int8(model, file, options))


# By the suffix. Each imports its format's libraries only when it is called.
_EXPORTERS: dict[str, _Exporter] = {
    **dict.fromkeys(ONNX, _one_file(_write_onnx, runtimes.in_onnxruntime)),
    **dict.fromkeys(TORCH, _one_file(_write_torch, runtimes.in_pytorch)),
    LITERT: _one_file(_write_litert, runtimes.in_litert),
    NCNN: _export_ncnn,
    **dict.fromkeys((CAFFE, DARKNET), _export_translation),
    **dict.fromkeys(ARRAYS, _one_file(_write_weights, runtimes.with_read_weights)),
}
_INT8_EXPORTERS: dict[str, _Exporter] = {
    **dict.fromkeys(ONNX, _export_int8_onnx),
    LITERT: _export_int8_litert,
}
