"""The folder of a run: it has one writer, and a new run never overwrites an old one."""

import itertools
import logging
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from train.config.settings import Settings, literal
from zoo import ZooError
from zoo.card import Card
from zoo.system.atomic import atomic_file
from zoo.system.outputs import (
    CARD_FILE,
    CHECKPOINTS,
    CONFIG_FILE,
    FAILURE_FILE,
    HISTORY_FILE,
    RUN_FILE,
    RUN_LOCK,
    RUN_VERSION,
    SUMMARY_FILE,
    USUAL_RUNS,
)
from zoo.system.storage import read_file, read_versioned_json, user_path, write_json, writing_to

log = logging.getLogger(__name__)

_CONTENTS = (RUN_FILE, CONFIG_FILE, "train.log", HISTORY_FILE, SUMMARY_FILE, CHECKPOINTS)


@contextmanager
def claim_run_folder(settings: Settings, model_name: str) -> Iterator[Path]:
    """Hold the run's folder, making one under ``runs/`` if the settings name none."""
    folder = user_path(settings.run_dir or USUAL_RUNS)
    with writing_to(folder, "choose another run_dir"):
        folder.mkdir(parents=True, exist_ok=True)
        folder = folder if settings.run_dir else _new_folder(folder, model_name)
        lock = FileLock(folder / RUN_LOCK)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise ZooError(f"Another run is using {folder}. Stop it, or choose another run_dir.") from None
    try:
        _refuse_to_overwrite(folder, settings.resume)
        yield folder
    finally:
        lock.release()


def drop_if_unused(folder: Path) -> None:
    with suppress(OSError):
        if {path.name for path in folder.iterdir()} <= {RUN_LOCK}:
            shutil.rmtree(folder)


def earlier_decision(settings: Settings, key: str, unstated: Any = None) -> Any:
    """Read what "auto" became in the run to resume, or give None if that has no checkpoint yet."""
    folder = _folder_to_resume(settings)
    return read_versioned_json(folder / RUN_FILE, RUN_VERSION).get(key, unstated) if folder else None


def earlier_precision(settings: Settings) -> str | None:
    """Read that of the run to resume. The run itself needs no ``config.yaml``, so that may be gone."""
    folder = _folder_to_resume(settings)
    with suppress(OSError, ValueError, yaml.YAMLError):
        return OmegaConf.select(OmegaConf.load(folder / CONFIG_FILE), "precision") if folder else None
    return None


def was_multi_label(settings: Settings) -> bool | None:
    """Say how the run to resume has read its labels, if there is one."""
    if settings.resume and settings.run_dir:
        card = user_path(settings.run_dir) / CHECKPOINTS / "last" / CARD_FILE
        with suppress(ZooError):  # The run reports a damaged checkpoint.
            return bool(Card.parse(read_file(card), card).thresholds)
    return None


def begin_run(
    folder: Path, settings: Settings, config: dict[str, Any], step: int, validation: dict[str, Any] | None
) -> None:
    if not step and (folder / RUN_FILE).exists():
        log.warning(f"{folder} has no checkpoint, so its run starts from the beginning.")
    (folder / SUMMARY_FILE).unlink(missing_ok=True)  # After a crash, it would still say "finished".
    (folder / FAILURE_FILE).unlink(missing_ok=True)
    decisions = {key: getattr(settings, key) for key in ("batch_size", "engine", "kept_views")}
    facts = {**decisions, "started_in": str(Path.cwd()), "validation": validation}
    write_json(folder / RUN_FILE, {"format_version": RUN_VERSION, **facts})
    with atomic_file(folder / CONFIG_FILE) as file:
        file.write(OmegaConf.to_yaml(literal(config)).encode())


def _folder_to_resume(settings: Settings) -> Path | None:
    if not settings.run_dir:
        return None
    folder = user_path(settings.run_dir)
    _refuse_to_overwrite(folder, settings.resume)
    has_checkpoint = (folder / RUN_FILE).exists() and any(folder.glob("checkpoints/[!.]*"))
    return folder if has_checkpoint else None


def _new_folder(parent: Path, model_name: str) -> Path:
    stem = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{re.sub(r'[^A-Za-z0-9_.-]', '_', model_name)}"
    attempts = itertools.count(2)
    folder = parent / stem
    while True:
        try:
            folder.mkdir()
        except FileExistsError:
            folder = parent / f"{stem}_{next(attempts)}"
        else:
            return folder


def _refuse_to_overwrite(folder: Path, resume: bool) -> None:
    if (folder / RUN_FILE).exists():
        if not resume:
            raise ZooError(f"{folder} holds a run. Continue it with resume=true, or choose another run_dir.")
        read_versioned_json(folder / RUN_FILE, RUN_VERSION)
        return
    taken = [name for name in _CONTENTS if (folder / name).exists()]
    if taken and not (resume and (folder / CHECKPOINTS / "last").is_dir()):
        raise ZooError(f"A run in {folder} would overwrite its {', '.join(taken)}. Choose another run_dir.")
