"""Reads the folders of training runs: to compare them, and to find a run's validation set."""

import fcntl
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from zoo.card import Card
from zoo.data.datasets import reopen
from zoo.data.samples import Dataset
from zoo.errors import ZooError
from zoo.system import outputs
from zoo.system.outputs import CHECKPOINTS, FAILURE_FILE, RUN_FILE, RUN_VERSION, is_run
from zoo.system.storage import read_versioned_json
from zoo.tasks import TASKS

log = logging.getLogger(__name__)

_NO_SETTINGS = ("run_dir", "resume")
# What tells runs apart best comes first.
_LEADING = ("model.name", "model.path", "pretrained", "teacher", "data.name", "data.root", "data.train")


@dataclass(frozen=True)
class RunRecord:
    folder: Path
    # "finished", "stopped", "running", "failed", or for one that ended without a word, "killed"
    state: str
    # By dotted key. A job that failed before it began has only the keys that its sweep gave it.
    settings: dict[str, Any]
    epoch: int | None
    # "top1" or "map", and its value in the best and the latest validation
    score: str
    best: float | None
    last: float | None
    val_loss: float | None
    samples_per_second: float | None
    error: str | None


def find_runs(folders: Sequence[Path]) -> list[RunRecord]:
    """Read the runs in or below the folders, in the order of their names."""
    for folder in folders:
        if not folder.is_dir():
            raise ZooError(f"{folder} is not a folder. Pass one that holds runs, such as runs/.")
    return [_read_run(run) for run in dict.fromkeys(run for folder in folders for run in _below(folder))]


def differing_keys(runs: Sequence[RunRecord]) -> list[str]:
    """List the settings that have more than one value. Those that only some runs have come last."""
    keys = list(dict.fromkeys(key for run in runs for key in run.settings))
    values = {key: [repr(run.settings[key]) for run in runs if key in run.settings] for key in keys}
    differing = [key for key in keys if len(set(values[key])) > 1]
    return sorted(differing, key=lambda key: (key not in _LEADING, -len(values[key])))


def validation_set_of(model: Path, card: Card, encoding: str | None) -> Dataset:
    """Open the validation set of a run, which is named by its folder or one of its checkpoints."""
    folder = model.resolve().parents[1] if model.resolve().parent.name == CHECKPOINTS else model
    remedy = "Name the labelled images after the model, as in: evaluate MODEL val.rec"
    if not is_run(folder):
        raise ZooError(f"{model} is no run's folder, so it has no validation set of its own. {remedy}")
    stated = read_versioned_json(folder / RUN_FILE, RUN_VERSION).get("validation")
    if not stated:
        raise ZooError(
            f"The run in {folder} names no files as its validation set: it had none, held it in memory, "
            f"or is from the first release. {remedy}"
        )
    if "digest" not in stated:  # Version 1 of a run folder has only its checkpoints' fingerprint.
        progress = _mapping(folder / CHECKPOINTS / "last" / outputs.PROGRESS_FILE, json.loads)
        stated |= {"fingerprint": progress.get("val_data"), "classes": card.classes}
    try:
        return reopen(stated, card.task, encoding)
    except (ZooError, LookupError) as error:
        raise ZooError(f"The validation set of {folder} cannot be opened: {error}\n{remedy}") from error


def _below(top: Path) -> Iterator[Path]:
    for parent, names, files in os.walk(top):
        names.sort(key=lambda name: [part.zfill(20) for part in re.split(r"(\d+)", name)])
        if FAILURE_FILE in files or is_run(Path(parent)):
            names[:] = [name for name in names if name not in (CHECKPOINTS, outputs.CURVES)]
            yield Path(parent)


def _read_run(folder: Path) -> RunRecord:
    summary, failure = (_mapping(folder / name, json.loads) for name in (outputs.SUMMARY_FILE, FAILURE_FILE))
    settings = dict(
        _flattened(_mapping(folder / outputs.CONFIG_FILE, yaml.safe_load) or failure.get("settings", {}))
    )
    rows = list(_history(folder / outputs.HISTORY_FILE))
    validations = [row for row in rows if row.get("split") == "val"]
    latest = validations[-1] if validations else {}
    scores = [task.best_by for task in TASKS.values()]
    score = next((name for name in scores if name in latest), scores[0])
    chosen = [row for row in validations if row.get("is_best")]
    candidates = chosen[-1:] or validations  # Earlier releases took the highest score, and marked none.
    speeds = [row.get("samples_per_second") for row in (*rows, summary) if row.get("samples_per_second")]
    return RunRecord(
        folder=folder,
        state=_state(folder, summary, failure),
        settings={key: value for key, value in settings.items() if key not in _NO_SETTINGS},
        epoch=rows[-1].get("epoch") if rows else None,
        score=score,
        best=max((row[score] for row in candidates if row.get(score) is not None), default=None),
        last=latest.get(score),
        val_loss=latest.get("loss"),
        samples_per_second=speeds[-1] if speeds else None,
        error=failure.get("error"),
    )


def _state(folder: Path, summary: dict[str, Any], failure: dict[str, Any]) -> str:
    if summary:
        return "finished" if summary.get("finished") else "stopped"
    if failure:
        return "failed"
    return "running" if _is_locked(folder / outputs.RUN_LOCK) else "killed"


def _is_locked(path: Path) -> bool:
    """Ask for a run's lock without changing its folder, which may be read-only."""
    with suppress(OSError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _mapping(path: Path, parse: Any) -> dict[str, Any]:
    """Read what is there. One damaged run must not hide the others."""
    try:
        content = parse(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, yaml.YAMLError):
        content = None
    if not isinstance(content, dict):
        log.warning(f"{path} cannot be read, so its run is shown without it.")
        return {}
    return content


def _history(path: Path) -> Iterator[dict[str, Any]]:
    with suppress(OSError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):  # A kill can cut the last line short.
                if isinstance(row := json.loads(line), dict):
                    yield row


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict) and key != "class_weights":
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
