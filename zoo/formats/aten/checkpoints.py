"""Loads a file of weights into a module."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from zoo.errors import ZooError
from zoo.formats.array_files import read_npz
from zoo.formats.aten import tracing
from zoo.formats.files import first_bytes, is_npz, is_safetensors


def load_weights(module: nn.Module, path: Path, may_lack_head: bool = False) -> None:
    """Load a safetensors or .npz file, or a PyTorch checkpoint, of which only the tensors are unpickled."""
    state = _read_state(path)
    own = module.state_dict()
    state = {name: one for name, one in own.items() if name.endswith("num_batches_tracked")} | state
    if may_lack_head:
        fitting = [name for name in state if name in own and state[name].shape == own[name].shape]
        state = own | {name: state[name] for name in fitting}
    own.clear()  # It keeps its layers' versions, without which torchvision's MNASNet loads nothing.
    own.update(state)
    try:
        module.load_state_dict(own)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:400]
        raise ZooError(
            f"{path} does not fit the module. {reason} Pass the num_classes that it was trained with."
        ) from error


def _read_state(path: Path) -> dict[str, torch.Tensor]:
    if is_npz(path):
        return {name: torch.tensor(array) for name, array in read_npz(path).items()}
    try:
        if is_safetensors(first_bytes(path)):
            saved: Any = load_file(path)
        else:
            saved = torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        raise ZooError(
            f"{path} is not a file of tensors alone: {tracing.first_line(error)}. "
            "Save the module's state_dict()."
        ) from error
    for key in ("state_dict_ema", "state_dict", "model"):
        if isinstance(saved, Mapping) and isinstance(saved.get(key), Mapping):
            saved = saved[key]
    if not isinstance(saved, Mapping):
        raise ZooError(f"{path} holds a {type(saved).__name__}. Save the module's state_dict().")
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(name)): one for name, one in saved.items()}
