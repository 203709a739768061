"""One job of ``python -m train``: check everything, build the model, and train."""

import importlib
import logging
import sys
from dataclasses import asdict, replace
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from train.command import auto, datasets, models
from train.command.loader_speed import measure_loader
from train.config import Config
from train.config.checks import setting_problems
from train.config.settings import typed
from train.engines.choice import device_problems
from train.launch import start
from train.launch.local import launch
from train.launch.membership import Seat, is_in_cluster, joined
from train.plan.job import Job
from train.reporting.console import logging_to_console
from zoo.cluster.roles import Role
from zoo.cluster.team import ALONE, Team
from zoo.data.decode.pillow_images import silence_pillows_size_warning
from zoo.errors import ZooError, raise_together
from zoo.system.storage import user_path

log = logging.getLogger(__name__)


def run_job(config: Config, config_folders: list[Path], sweep_dir: str | None = None) -> dict[str, Any]:
    if config.data_only:
        return _train(config, config, ALONE, config_folders, sweep_dir)
    if config.dist.name == "local":
        _check(config, config_folders, workers=config.dist.workers or 1)
        return launch(config, run_local_worker, list(map(str, config_folders)), sweep_dir)
    if is_in_cluster(config):  # The rest is checked in the team, so that all hear of a fault.
        raise_together(setting_problems(config))
    with joined(config) as (team, own):
        return _train(own, config, team, config_folders, sweep_dir)


def run_local_worker(
    values: dict[str, Any], role: dict[str, Any], config_folders: list[str], sweep_dir: str | None
) -> dict[str, Any]:
    silence_pillows_size_warning()
    config = typed(Config, values)
    with logging_to_console(), joined(config, Role(**role)) as (team, own):
        return _train(own, config, team, list(map(Path, config_folders)), sweep_dir)


def _check(config: Config, config_folders: list[Path], workers: int = 1) -> None:
    """Report all that is wrong with a config at once. ``workers`` is how many need GPUs of this machine."""
    for name in config.imports:
        _import_builders(name, [Path.cwd(), *config_folders])
    of_machine = replace(config, gpus=config.gpus * workers) if type(config.gpus) is int else config
    of_model = auto.auto_problems(config)
    if not auto.is_auto(config):
        of_model += models.model_problems(config.model)
        of_model += models.pretrained_problems(config.model, config.pretrained)
    raise_together(
        setting_problems(config)
        + of_model
        + ([] if config.data_only else device_problems(of_machine))
        + datasets.data_problems(config.data)
    )


def _train(
    config: Config, as_given: Config, team: Team | Seat, config_folders: list[Path], sweep_dir: str | None
) -> dict[str, Any]:
    _check(config, config_folders)
    train_data, val_data = datasets.sets_named_by(config.data)
    job = Job(
        model=partial(models.build_model, config),
        train_data=train_data,
        val_data=val_data,
        data=config.data,
        settings=config,
        config=asdict(replace(as_given, imports=_located(config.imports, config_folders))),
        class_names=datasets.known_class_names(config.data),
        teacher=config.teacher,
        sweep_dir=sweep_dir,
    )
    if config.data_only:
        return measure_loader(job)
    if auto.is_auto(config):
        return start(partial(auto.with_chosen_model, job, config), team)
    summary = start(job, team)
    is_first_worker = not (isinstance(team, Seat) and team.role and team.role.index)
    if config.data.name == "mnist_sample" and is_first_worker:
        log.info("That was a sample of MNIST. Add data=mnist to download all 70,000 digits (11 MB).")
    return summary


def _located(imports: list[str], config_folders: list[Path]) -> list[str]:
    """Give the whole path of each file that lies beside the configs, where a repetition would not look."""
    paths = {name: _find_file(name, [Path(), *config_folders]) for name in imports if name.endswith(".py")}
    return [str(paths.get(name) or name) for name in imports]


def _find_file(name: str, folders: list[Path]) -> Path | None:
    candidates = (folder / user_path(name) for folder in folders)
    return next(filter(Path.is_file, candidates), None)


def _import_builders(name: str, folders: list[Path]) -> None:
    """Import a module, or a file from the working folder or beside the configs."""
    if not name.endswith(".py"):
        if "" not in sys.path and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))  # As under `python -m train`
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise ZooError(
                f"Cannot import {name}: {error}. Install it, or list a .py file in imports."
            ) from error
        return
    path = _find_file(name, folders)
    if path is None:
        raise ZooError(
            f"imports names {name}, which is not in {' or '.join(map(str, folders))}. Check the path."
        )
    sys.path.append(str(path.parent))  # It may import the files beside it.
    loader = SourceFileLoader(f"_zoo_import_{path.stem}", str(path))
    sys.modules[loader.name] = module = ModuleType(loader.name)
    module.__file__ = loader.path
    loader.exec_module(module)
