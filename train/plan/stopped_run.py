"""What a run that is to be resumed has decided already."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from train.config.settings import Settings
from zoo import ZooError
from zoo.card import Card
from zoo.system import outputs
from zoo.system.outputs import CARD_FILE, CHECKPOINTS, PROGRESS_FILE, RUN_FILE, RUN_VERSION
from zoo.system.storage import read_file, read_versioned_json, user_path

_CONTENTS = (
    RUN_FILE,
    outputs.CONFIG_FILE,
    "train.log",
    outputs.HISTORY_FILE,
    outputs.SUMMARY_FILE,
    CHECKPOINTS,
)


@dataclass(frozen=True)
class StoppedRun:
    folder: Path
    # Its run.json, which says what each setting of "auto" became
    decisions: dict[str, Any]
    # Its newest checkpoint that can be read, with that one's model card and training.json
    checkpoint: Path
    card: Card
    progress: dict[str, Any]


def find_stopped_run(settings: Settings) -> StoppedRun | None:
    """Read the run to resume. There is none until it has a checkpoint."""
    if not settings.run_dir:
        return None
    folder = user_path(settings.run_dir)
    refuse_to_overwrite(folder, settings.resume)
    decisions = read_versioned_json(folder / RUN_FILE, RUN_VERSION) if (folder / RUN_FILE).exists() else {}
    checkpoints = folder / CHECKPOINTS
    older = sorted(checkpoints.glob("step-*"), reverse=True)
    # A save that was killed may have left its checkpoint under a hidden name.
    for path in (checkpoints / "last", *older, checkpoints / "best", *checkpoints.glob(".*")):
        with suppress(ZooError, ValueError):  # The run reports a damaged checkpoint.
            card = Card.parse(read_file(path / CARD_FILE), path)
            progress = json.loads(read_file(path / PROGRESS_FILE))
            if isinstance(progress, dict) and isinstance(progress.get("identity"), dict):
                return StoppedRun(folder, decisions, path, card, progress)
    return None


def refuse_to_overwrite(folder: Path, resume: bool) -> None:
    if (folder / RUN_FILE).exists():
        if not resume:
            raise ZooError(f"{folder} holds a run. Continue it with resume=true, or choose another run_dir.")
        return
    taken = [name for name in _CONTENTS if (folder / name).exists()]
    if taken and not (resume and (folder / CHECKPOINTS / "last").is_dir()):
        raise ZooError(f"A run in {folder} would overwrite its {', '.join(taken)}. Choose another run_dir.")
