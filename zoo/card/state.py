"""How a model's arrays make up the state dict of the module that they came from.

The record lies in the model card's origin. ``arrays`` gives our name and the shape for each of the module's.
``others`` holds what the graph has no array for: counters, unused heads, and buffers that became constants.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.card.class_names import listed
from zoo.card.packing import packed, unpacked
from zoo.card.pixels import as_array
from zoo.errors import ZooError, raise_together

STATE_KEY = "state_dict"
# The start of the names of arrays that an importer or a builder has added, and that never train
CONSTANT = "constant/"
_COUNTER = "num_batches_tracked"

Record = dict[str, Any]
_Arrays = dict[str, NDArray[Any]]


def state_record(
    arrays: Mapping[str, tuple[str, tuple[int, ...]]], others: Mapping[str, NDArray[Any]], fixed: list[str]
) -> Record:
    """Make the record. ``fixed`` names those of the others that are built into the graph."""
    return {
        "arrays": {name: [ours, list(shape)] for name, (ours, shape) in arrays.items()},
        "others": {name: packed(array) for name, array in others.items()},
        "fixed": fixed,
    }


def state_dict(params: _Arrays, record: Record | None) -> _Arrays:
    arrays = {
        name: params[ours].reshape(shape).copy() for name, (ours, shape) in _places(params, record).items()
    }
    return arrays | {name: unpacked(one) for name, one in (record or {}).get("others", {}).items()}


def with_state(
    given: Mapping[str, Any], params: _Arrays, record: Record | None
) -> tuple[_Arrays, Record | None]:
    """Give the arrays and the record that a state dict amounts to, which must fit exactly."""
    if not isinstance(given, Mapping):
        raise ZooError(f"load_state_dict takes a dict of arrays, not a {type(given).__name__}.")
    state, present = {name: as_array(one) for name, one in given.items()}, state_dict(params, record)
    missing = [name for name in present if name not in state and not name.endswith(_COUNTER)]
    surplus = [name for name in state if name not in present and not str(name).endswith(_COUNTER)]
    shared = [name for name in present if name in state]
    fixed = [name for name in (record or {}).get("fixed", ()) if name in state]
    problems = {
        "lacks": missing,
        "has arrays that the model lacks:": surplus,
        "has other shapes for": [name for name in shared if state[name].shape != present[name].shape],
        "changes constants that are built into the graph:": [
            name for name in fixed if not np.array_equal(state[name], present[name])
        ],
    }
    raise_together([f"The state dict {what} {listed(names)}." for what, names in problems.items() if names])
    places = _places(params, record)
    arrays = {
        ours: state[name].astype(np.float32).reshape(params[ours].shape) for name, (ours, _) in places.items()
    }
    if not record:
        return arrays, None
    others = {name: packed(state[name]) for name in record["others"] if name in state}
    return arrays, record | {"others": record["others"] | others}


def _places(params: _Arrays, record: Record | None) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Give our name and the shape for each name of the state dict. A new head goes by its own."""
    places = {}
    for name, (ours, shape) in (record or {}).get("arrays", {}).items():
        if ours in params:
            is_same_size = np.prod(shape) == params[ours].size
            places[name] = ours, tuple(shape) if is_same_size else params[ours].shape
    recorded = {ours for ours, _ in places.values()}
    own = (name for name in params if name not in recorded and not name.startswith(CONSTANT))
    return places | {name: (name, params[name].shape) for name in own}
