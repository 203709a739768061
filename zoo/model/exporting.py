"""Writes a model for another runtime, as one file."""

from pathlib import Path
from typing import Any, BinaryIO

from zoo.card import Card
from zoo.errors import ZooError
from zoo.graph import Arrays, Graph
from zoo.runtime import Symbol
from zoo.system import extras

ONNX, TORCH = (".onnx",), (".pt", ".pth", ".pt2")


def torch_module(symbol: Symbol, arrays: Arrays, card: Card) -> Any:
    extras.require("torch", "A PyTorch module")
    from zoo.formats.torch.module import SymbolModule

    return SymbolModule(Graph(symbol, (2, *card.input_shape)), arrays).eval()


def check_target(path: Path, preprocess: bool) -> None:
    suffix = path.suffix.lower()
    if suffix not in ONNX + TORCH:
        raise ZooError(
            f"Cannot tell what to write from the name {path}. End it in {' or '.join(ONNX + TORCH)}."
        )
    if preprocess and suffix not in ONNX:
        raise ZooError("Only an ONNX file can hold the preprocessing. Leave that out.")
    extras.require("onnx" if suffix in ONNX else "torch", f"A {suffix} file")


def write_export(
    symbol: Symbol, arrays: Arrays, card: Card, file: BinaryIO, suffix: str, preprocess: bool
) -> None:
    if suffix.lower() in ONNX:
        from zoo.formats.onnx.exporter import to_onnx

        file.write(to_onnx(symbol, arrays, card, preprocess).SerializeToString())
    else:
        from zoo.formats.torch.files import write_torch

        write_torch(torch_module(symbol, arrays, card), card, file, suffix.lower())
