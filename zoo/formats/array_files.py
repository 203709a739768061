"""Weights alone, in a ``.safetensors`` or ``.npz`` file. The zoo's own exports also carry a model card."""

import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors.numpy

from zoo.card import CARD_KEY, Card
from zoo.card.state import STATE_KEY, state_dict
from zoo.errors import ZooError
from zoo.formats.files import first_bytes, is_npz, is_safetensors
from zoo.formats.params import read_named_arrays
from zoo.graph import Arrays
from zoo.system.storage import read_file

# An .npz has its card in the zip's comment, since NumPy would list any member among the arrays.
_COMMENT_MARK, _LONGEST_COMMENT = CARD_KEY.encode() + b" ", 0xFFFF
_DTYPES = {"F32": "<f4", "F16": "<f2", "F64": "<f8", "BF16": "<u2"}


def write_arrays(arrays: Arrays, card: Card, file: BinaryIO, suffix: str, half: bool) -> None:
    """Write the weights under the names of ``state_dict()``."""
    if half:
        arrays = {name: array.astype(np.float16) for name, array in arrays.items()}
    state = state_dict(arrays, card.origin.get(STATE_KEY))
    origin = {key: value for key, value in card.origin.items() if key != STATE_KEY}
    stated = json.dumps(replace(card, origin=origin).to_json())
    if suffix == ".safetensors":
        file.write(safetensors.numpy.save(state, {"format": "pt", CARD_KEY: stated}))
        return
    comment = _COMMENT_MARK + zlib.compress(stated.encode())
    if len(comment) > _LONGEST_COMMENT:
        raise ZooError(
            "The class names and the preprocessing do not fit an .npz, and the weights would import wrongly "
            "without them. End the name in .safetensors."
        )
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        for name, array in state.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def read_arrays(path: Path) -> Arrays:
    """Read the floats of a ``.safetensors``, ``.npz`` or ``.params`` file."""
    if is_safetensors(first_bytes(path)):
        return read_safetensors(path)
    if is_npz(path):
        return {name: array for name, array in read_npz(path).items() if array.dtype.kind == "f"}
    return read_named_arrays(path)


def array_names(path: Path) -> list[str]:
    with safetensors.safe_open(path, "numpy") as file:
        return file.keys()


def read_safetensors(path: Path) -> Arrays:
    """Read the floats, leaving out BatchNorm's count of batches."""
    with _damage_explained(path):
        tensors = safetensors.deserialize(read_file(path))
    arrays = {}
    for name, tensor in tensors:
        if name.endswith("num_batches_tracked"):
            continue
        if tensor["dtype"] not in _DTYPES:
            raise ZooError(f"{name} in {path} is {tensor['dtype']}. Save the model with float weights.")
        values = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        if tensor["dtype"] == "BF16":  # NumPy lacks bfloat16, which is the upper half of a float32.
            values = (values.astype("<u4") << 16).view("<f4")
        arrays[name] = values
    return arrays


def read_npz(path: Path) -> Arrays:
    with _damage_explained(path), np.load(path) as archive:
        arrays = dict(archive)
        if not all(isinstance(one, np.ndarray) and one.dtype.kind in "fiub" for one in arrays.values()):
            raise ValueError("it holds more than arrays of numbers")
    return arrays


def card_in(path: Path) -> Card | None:
    """Return the model card of a file that ``write_arrays`` has written."""
    stated: str | bytes | None = None
    with _damage_explained(path):
        if is_safetensors(first_bytes(path)):
            with safetensors.safe_open(path, "numpy") as file:
                stated = (file.metadata() or {}).get(CARD_KEY)
        elif is_npz(path):
            with zipfile.ZipFile(path) as archive:
                if archive.comment.startswith(_COMMENT_MARK):
                    stated = zlib.decompress(archive.comment.removeprefix(_COMMENT_MARK))
    return Card.parse(stated, f"The model card in {path}") if stated else None


@contextmanager
def _damage_explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        kind = ".npz" if is_npz(path) else "safetensors"
        raise ZooError(f"{path} is not a whole {kind} file ({error}). Copy it again.") from error
