"""A PyTorch state dict in a ``.safetensors`` file, as NumPy arrays."""

from pathlib import Path

import numpy as np
import safetensors

from zoo.errors import ZooError
from zoo.graph import Arrays
from zoo.system.storage import read_file

_DTYPES = {"F32": "<f4", "F16": "<f2", "F64": "<f8", "BF16": "<u2"}


def is_safetensors(start: bytes) -> bool:
    """Say whether a file starts with the length of a JSON header, and the header."""
    return start[5:9] == b"\0\0\0{"


def array_names(path: Path) -> list[str]:
    with safetensors.safe_open(path, "numpy") as file:
        return file.keys()


def read_safetensors(path: Path) -> Arrays:
    """Read the floats, leaving out BatchNorm's count of batches."""
    try:
        tensors = safetensors.deserialize(read_file(path))
    except safetensors.SafetensorError as error:
        raise ZooError(f"{path} is not a whole safetensors file ({error}). Copy it again.") from error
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
