"""Writes a model for another runtime, in the format that the file's name asks for."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from zoo.backends import Backend
from zoo.backends.placement import ON_CPU
from zoo.card import Card, ImageShape
from zoo.errors import ZooError
from zoo.formats.array_files import write_arrays
from zoo.formats.plain.written import Written
from zoo.graph import Arrays, Graph
from zoo.model.folder import Stored
from zoo.runtime import Symbol
from zoo.system import extras
from zoo.system.atomic import atomic_file, atomic_files, synced_file
from zoo.system.storage import writing_to

if TYPE_CHECKING:
    from zoo.model.quantizing import Quantization

ONNX, TORCH, ARRAYS = (".onnx",), (".pt", ".pth", ".pt2"), (".safetensors", ".npz")
CAFFE, DARKNET = ".prototxt", ".cfg"
SUFFIXES = (*ONNX, *TORCH, CAFFE, DARKNET, *ARRAYS)
# The files that are written beside a definition
_COMPANIONS = {CAFFE: (".caffemodel",), DARKNET: (".weights", ".names")}
PROBE_KEY = "probe"
_OUTPUTS_KEPT = 16


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of ``Model.export``."""

    preprocess: bool = False
    stock_layers: bool = False
    int8: Any = None
    int8_budget: float | None = None


def torch_module(symbol: Symbol, arrays: Arrays, card: Card) -> Any:
    extras.require("torch", "A PyTorch module")
    from zoo.formats.torch.module import SymbolModule

    return SymbolModule(Graph(symbol, (2, *card.input_shape)), arrays).eval()


def probe(symbol: Symbol, arrays: Arrays, shape: ImageShape) -> list[float]:
    """Give a few outputs, by which a file of arrays notices that it has gone into another network."""
    image = np.random.RandomState(0).standard_normal((1, *shape)).astype(np.float32)
    return np.nan_to_num(Backend(symbol, ON_CPU)(image, arrays)).ravel()[:_OUTPUTS_KEPT].tolist()


def files_of(target: Path) -> list[Path]:
    return [target, *map(target.with_suffix, _COMPANIONS.get(target.suffix.lower(), ()))]


def advice_on_name(target: Path) -> str:
    for definition, companions in _COMPANIONS.items():
        if target.suffix.lower() in companions:
            return f"Name {target.with_suffix(definition)}, and {target.name} is written beside it"
    return f"End the name in {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}"


def check_target(target: Path, options: Options) -> None:
    suffix = target.suffix.lower()
    if options.preprocess and suffix not in ONNX:
        raise ZooError("Only an ONNX file can hold the preprocessing. Leave that out.")
    if options.int8 is not None and suffix not in ONNX:
        raise ZooError("Only an ONNX file can be INT8. End the name in .onnx.")
    if options.int8_budget is not None and options.int8 is None:
        raise ZooError("A budget is for INT8. Pass the images to calibrate that on, or leave it out.")
    if options.stock_layers and suffix != CAFFE:
        raise ZooError("Stock layers are a choice for Caffe. End the name in .prototxt, or leave that out.")
    if suffix not in SUFFIXES:
        raise ZooError(f"Cannot tell what to write from the name {target}. {advice_on_name(target)}.")
    if suffix in ONNX + TORCH:
        extras.require("onnx" if suffix in ONNX else "torch", f"A {suffix} file")
    for path in filter(Path.is_dir, files_of(target)[1:]):
        raise ZooError(f"{path} is a folder. Choose another name.")


def export(model: Stored, target: Path, options: Options) -> "Written | Quantization | None":
    """Write all of a format's files or none, and give what there is to know about them."""
    check_target(target, options)
    suffix = target.suffix.lower()
    with writing_to(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        if suffix in _COMPANIONS:
            return _write_translation(model, target, suffix, options)
        with atomic_file(target) as file:
            return _write_file(model, file, suffix, options)


def _write_translation(model: Stored, target: Path, suffix: str, options: Options) -> Written:
    from zoo.formats.caffe.exporter import to_caffe
    from zoo.formats.darknet.exporter import to_darknet

    model = model._replace(card=replace(model.card, heads=()))  # These formats name the weights anew.
    written = to_caffe(*model, options.stock_layers) if suffix == CAFFE else to_darknet(*model)
    with atomic_files(target.parent) as folder:
        for path in files_of(target):
            with synced_file(folder / path.name) as file:
                file.write(written.files[path.suffix.lower()])
    return written


def _write_file(model: Stored, file: BinaryIO, suffix: str, options: Options) -> "Quantization | None":
    symbol, arrays, card = model
    if options.int8 is not None:
        from zoo.model.quantizing import write_int8

        return write_int8(model, file, options.int8, options.int8_budget, options.preprocess)
    if suffix in ONNX:
        from zoo.formats.onnx.exporter import to_onnx

        file.write(to_onnx(symbol, arrays, card, options.preprocess).SerializeToString())
    elif suffix in TORCH:
        from zoo.formats.torch.files import write_torch

        write_torch(torch_module(symbol, arrays, card), card, file, suffix)
    else:
        origin = card.origin | {PROBE_KEY: probe(symbol, arrays, card.input_shape)}
        write_arrays(arrays, replace(card, origin=origin), file, suffix)
    return None
