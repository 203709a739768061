"""One job of ``python -m train``: check everything, build the model, and train."""

import importlib
import logging
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from train.command import datasets, models
from train.command.loader_speed import measure_loader
from train.config import Config, DataConfig
from train.config.checks import setting_problems
from train.config.settings import typed
from train.engines.choice import device_problems
from train.launch import start
from train.launch.local import launch
from train.launch.membership import Seat, is_in_cluster, joined
from train.reporting.console import logging_to_console
from train.run import Run
from train.run.batch_size import with_batch_size
from train.run.data import Data, training_loader
from train.run.folder import was_multi_label
from zoo import Model
from zoo.card import ImageShape
from zoo.cluster.roles import Role
from zoo.cluster.team import ALONE, Team
from zoo.data.datasets import PHOTO_SIZE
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
    raise_together(
        setting_problems(config)
        + models.model_problems(config.model)
        + models.pretrained_problems(config.model, config.pretrained)
        + ([] if config.data_only else device_problems(of_machine))
        + datasets.data_problems(config.data)
    )


def _train(
    config: Config, as_given: Config, team: Team | Seat, config_folders: list[Path], sweep_dir: str | None
) -> dict[str, Any]:
    _check(config, config_folders)
    teacher = models.open_teacher(config.teacher)
    if config.data.multi_label is None and was_multi_label(config) is False:
        config = replace(config, data=replace(config.data, multi_label=False))
    train, val = datasets.open_data(config.data, config.workers)
    data, shape = datasets.completed(config.data, train, val)
    model = _model_for(config, data, shape, datasets.class_names(data, train))
    sets = Data(train, val, datasets.augmentation(data)).fitted_to(model)
    if config.data_only:
        measured = with_batch_size(model, sets.train, config)
        return measure_loader(training_loader(model, sets, measured, ALONE), measured)
    record = asdict(
        replace(as_given, data=_as_used(data, model), imports=_located(config.imports, config_folders))
    )
    is_trained = models.has_trained_weights(config.model, config.pretrained)
    run = Run(model, sets, config, record, sweep_dir=sweep_dir, starts_trained=is_trained, teacher=teacher)
    summary = start(run, team)
    if data.name == "mnist_sample" and not (isinstance(team, Seat) and team.role and team.role.index):
        log.info("That was a sample of MNIST. Add data=mnist to download all 70,000 digits (11 MB).")
    return summary


def _model_for(config: Config, data: DataConfig, shape: ImageShape, names: Sequence[str] | None) -> Model:
    count, are_photographs = data.num_classes or 0, data.crop_fraction != 1
    if config.pretrained:
        may_keep_size = are_photographs or (data.resize and shape[1:] == (PHOTO_SIZE, PHOTO_SIZE))
        size = None if may_keep_size and not config.data.size else shape[1:]
        model = models.build_pretrained(config.model, config.pretrained, size, count, names, config.seed)
    else:
        model = models.build_model(config.model, shape, count, config.seed)
    # A trained model keeps its own crop for photographs.
    is_trained = config.pretrained or models.is_imported(config.model)
    if not is_trained or config.data.crop_fraction or not are_photographs:
        model.preprocess = replace(model.preprocess, crop_fraction=data.crop_fraction or 1)
    if data.resize:
        model.preprocess = replace(model.preprocess, resize=data.resize)
    return models.for_classes(model, names, config.seed)


def _as_used(data: DataConfig, model: Model) -> DataConfig:
    """State the crop that the model has kept, unless that is 1, which would also replace its own size."""
    crop = model.preprocess.crop_fraction
    return replace(data, crop_fraction=None if crop == 1 != data.crop_fraction else crop)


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
