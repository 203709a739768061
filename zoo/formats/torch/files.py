"""PyTorch files that hold the graph too, and so load without this package or MXNet."""

import io
import json
import warnings
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

from zoo.card import Card
from zoo.errors import ZooError
from zoo.formats.torch.module import SymbolModule

CARD_FILE = "model.json"


def write_torch(
    module: SymbolModule, card: Card, file: BinaryIO, suffix: str, batch_size: int | None
) -> None:
    """Write a TorchScript or torch.export file: one inference pass at the model's size."""
    if suffix != ".pt2" and not hasattr(torch.jit, "save"):
        raise ZooError(
            f"PyTorch {torch.__version__} no longer writes TorchScript. End the name in .pt2, or install "
            "PyTorch 2.14 for a .pt file."
        )
    buffer = io.BytesIO()  # PyTorch's writer would abort on a full disk.
    example, extra = torch.zeros(batch_size or 2, *card.input_shape), {CARD_FILE: json.dumps(card.to_json())}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The tracer's, of sizes that are indeed fixed
        if suffix == ".pt2":
            any_batch = None if batch_size else (({0: torch.export.Dim.DYNAMIC},),)
            program = torch.export.export(module, (example,), dynamic_shapes=any_batch)
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)  # It holds the paths of the caller's files.
            torch.export.save(program, buffer, extra_files=extra)
        else:
            torch.jit.save(torch.jit.trace(module, example, check_trace=False), buffer, extra)
            buffer = _without_source_lines(buffer)
    file.write(buffer.getbuffer())


def _without_source_lines(archive: io.BytesIO) -> io.BytesIO:
    """Drop TorchScript's record of where each line was traced, which holds the caller's paths."""
    result = io.BytesIO()
    with zipfile.ZipFile(archive) as old, zipfile.ZipFile(result, "w") as new:
        for member in old.infolist():
            if not member.filename.endswith(".debug_pkl"):
                new.writestr(zipfile.ZipInfo(member.filename), old.read(member), member.compress_type)
    return result


def read_torch(path: Path, suffix: str) -> Any:
    with warnings.catch_warnings(), path.open("rb") as file:
        warnings.simplefilter("ignore")
        if suffix == ".pt2":
            return torch.export.load(file).module()
        return torch.jit.load(file)
