"""Loads a file of weights into a module, wherever in a training checkpoint those lie."""

import argparse
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from zoo.card.class_names import listed
from zoo.errors import ZooError
from zoo.formats.array_files import read_npz
from zoo.formats.aten import tracing
from zoo.formats.files import first_bytes, is_npz, is_safetensors

log = logging.getLogger(__name__)

_State = dict[str, torch.Tensor]
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa)|averag", re.IGNORECASE)
_DEEPEST = 3
# The function with which NumPy unpickles a scalar. NumPy 1 and 2 keep it in different modules.
_SCALAR = np.float32(0).__reduce__()[0]
# What training scripts save beside their weights. Unpickling these runs no code of the file's choice.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bhilBefd"},
    (_SCALAR, "numpy.core.multiarray.scalar"),
    (_SCALAR, "numpy._core.multiarray.scalar"),
]


def load_weights(module: nn.Module, path: Path, may_lack_head: bool = False) -> None:
    """Load a safetensors or .npz file, or a PyTorch checkpoint, which is unpickled with weights_only."""
    own = module.state_dict()
    state = _best_fit(_read(path), own, path)
    if may_lack_head:
        fitting = [name for name in state if name in own and state[name].shape == own[name].shape]
        if not any(state[name].ndim > 1 for name in fitting):
            raise ZooError(f"No layer in {path} has the shape that the module needs. Name the right model.")
        state = own | {name: state[name] for name in fitting}
    state = {name: one for name, one in own.items() if name.endswith("num_batches_tracked")} | state
    own.clear()  # It keeps its layers' versions, without which torchvision's MNASNet loads nothing.
    own.update(state)
    try:
        module.load_state_dict(own)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:400]
        raise ZooError(
            f"{path} does not fit the module. {reason} Pass the num_classes that it was trained with."
        ) from error


def _read(path: Path) -> Any:
    if is_npz(path):
        return {name: torch.tensor(array) for name, array in read_npz(path).items()}
    try:
        if is_safetensors(first_bytes(path)):
            return load_file(path)
        with torch.serialization.safe_globals(_HARMLESS):
            return torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        unsafe = re.search(r"GLOBAL (\S+)", str(error))
        reason = f"it holds a {unsafe[1]}, which could run code" if unsafe else tracing.first_line(error)
        raise ZooError(
            f"{path} is not a file of tensors alone: {reason}. Save the module's state_dict()."
        ) from error


def _best_fit(saved: Any, wanted: Collection[str], path: Path) -> _State:
    """Find the dict and the prefix under which most of the names occur. Of equals, averaged weights win."""
    states = dict(_states_in(saved, ""))
    found = Counter[tuple[str, str]]()
    for place, state in states.items():
        for name in state:
            starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
            found.update((place, name[:start]) for start in starts if name[start:] in wanted)
    if not found:
        names = listed([name for state in states.values() for name in state], 3) or "no tensors"
        raise ZooError(
            f"{path} has {names}, and the module needs {listed(list(wanted), 3)}. "
            "Name the model that it was trained as, or save that module's state_dict()."
        )
    most = max(found.values())
    best = [candidate for candidate, count in found.items() if count == most]
    averaged = [(place, prefix) for place, prefix in best if _AVERAGED.search(place + prefix)]
    place, prefix = (averaged or best)[0]
    if place or prefix:
        log.info(f"Taking the weights {place}{prefix}* of {path}.")
    return {name.removeprefix(prefix): one for name, one in states[place].items() if name.startswith(prefix)}


def _states_in(saved: Any, place: str) -> Iterator[tuple[str, _State]]:
    """Give each dict's tensors, with the keys that lead to it."""
    if not isinstance(saved, Mapping) or place.count("/") > _DEEPEST:
        return
    yield place, {str(name): one for name, one in saved.items() if isinstance(one, torch.Tensor)}
    for key, inner in saved.items():
        yield from _states_in(inner, f"{place}{key}/")
