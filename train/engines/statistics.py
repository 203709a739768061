"""BatchNorm's running statistics, which each device has for itself: ``replicaN:name`` in a state."""

import numpy as np
from numpy.typing import NDArray

from zoo.cluster.team import Team
from zoo.graph import Arrays


def of_each_replica(state: Arrays, name: str) -> list[NDArray[np.float32]]:
    found: list[NDArray[np.float32]] = []
    while f"replica{len(found)}:{name}" in state:
        found.append(state[f"replica{len(found)}:{name}"])
    return found


def mean_of(tensors: list[NDArray[np.float32]]) -> NDArray[np.float32]:
    return np.mean(tensors, axis=0, dtype=np.float64).astype(np.float32)


def pooled(team: Team, weights: Arrays, state: Arrays, averaged: bool) -> tuple[Arrays, Arrays]:
    """Work out what one process would have if it drove all the workers' devices."""
    own = {key: tensor for key, tensor in state.items() if key.startswith("replica")}
    if team.size == 1 or not own:
        return weights, state
    for of_worker in team.gather_arrays(own):
        state = state | of_worker
    names = dict.fromkeys(key.partition(":")[2] for key in own)
    if averaged:  # The EMA follows the first device.
        return weights | team.arrays_from_chief({name: weights[name] for name in names}), state
    return weights | {name: mean_of(of_each_replica(state, name)) for name in names}, state
