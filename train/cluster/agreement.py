"""Proof that all workers run the same job."""

import json
from importlib import metadata
from typing import Any

from train.config.settings import Settings
from zoo import ZooError
from zoo.cluster.team import Team

# Besides the recipe, these decide what the workers exchange, and when.
_SHARED_KEYS = ("epochs", "max_steps", "patience", "best_by", "checkpoint_interval", "precision", "devices")


def check_agreement(
    team: Team, identity: dict[str, Any], val_data: str | None, settings: Settings, metrics: list[str]
) -> None:
    """Refuse workers that differ. They would train a wrong model without a word, or wait for ever."""
    if team.size == 1:
        return
    own = identity | {key: getattr(settings, key) for key in _SHARED_KEYS}
    own |= {"validation data": val_data, "metrics": metrics}
    own["symbol-zoo"] = next((one.version for one in metadata.distributions(name="symbol-zoo")), None)
    chief, *others = team.gather(own)
    differences: dict[str, str] = {}
    for rank, theirs in enumerate(others, 1):
        for key in chief | theirs:
            if chief.get(key) != theirs.get(key):
                values = json.dumps(chief.get(key)), json.dumps(theirs.get(key))
                differences.setdefault(
                    key, f"\n  {key}: {values[0]} on worker 0, {values[1]} on worker {rank}"
                )
    if differences:
        raise ZooError(
            f"The workers do not agree on the job:{''.join(differences.values())}\n"
            "Give each the same command and the same files."
        )
