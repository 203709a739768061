"""Turns the command line into the one that Hydra is to see."""

import argparse
import logging
import re
from pathlib import Path

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString

from train.command.recorded_config import recorded_settings
from train.config.recipes import CONFIG_FOLDER
from zoo.errors import ZooError
from zoo.model.folder import holds_model
from zoo.system.outputs import SWEEP_FILE, is_run
from zoo.system.storage import user_path

log = logging.getLogger(__name__)

_GROUPS = ("data", "recipe", "model", "dist")
_PATH_OVERRIDE = re.compile(
    r"(\+{0,2}(?:run_dir|pretrained|teacher|data\.(?:root|train|val)|model\.(?:prototxt|path|weights|classes)))=(.+)",
    re.DOTALL,
)


def is_sweep(arguments: list[str]) -> bool:
    return bool({"-m", "--multirun"} & set(arguments))


def for_hydra(given: list[str]) -> list[str]:
    arguments = [_quote_path(argument, is_sweep(given)) for argument in given]
    arguments = _for_earlier_run(arguments) or arguments + _implied_recipe(arguments)
    # argparse refuses a flag between two overrides, so the overrides go last.
    return sorted(arguments, key=lambda argument: bool(re.match(r"[+~]*[\w.@]+=|~", argument)))


def _for_earlier_run(arguments: list[str]) -> list[str] | None:
    """Put a run's settings in the place of the shipped ones, if the config folder is a run's.

    Hydra takes the first config of a name, which is always the shipped one.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", dest="folder")
    parser.add_argument("--config-name", "-cn", dest="name")
    known, others = parser.parse_known_args(arguments)
    if not known.folder or known.name not in (None, "config", "config.yaml"):
        return None
    folder = user_path(known.folder)
    settings = recorded_settings(folder)
    if settings is None:
        is_output = (
            holds_model(folder) or (folder / SWEEP_FILE).exists() or any(map(is_run, folder.glob("*")))
        )
        if is_output and not any(any(folder.glob(f"{group}/*.yaml")) for group in (*_GROUPS, "experiment")):
            raise ZooError(
                f"{folder} holds no configs. To repeat a run, pass the folder with its config.yaml."
            )
        if not any(one.startswith(("--config-path", "-cp")) for one in arguments):
            _question_shadowed(folder, is_config_wanted=bool(known.name))
        return None
    keys = [one.partition("=")[0] for one in others]
    if {"data.root", "data.train"} & set(keys):  # The run has filled these in from its own data.
        settings["data"] |= {"num_classes": None, "channels": None, "multi_label": None}
    chosen = [key for key in keys if key in (*_GROUPS, "experiment", "model.name")]
    if chosen:
        raise ZooError(
            f"The run in {folder} is repeated as it was, so {chosen[0]}= cannot apply. "
            "Change single keys, or write the whole command."
        )
    log.info(f"Repeating the run in {folder}.")
    ConfigStore.instance().store("run", settings, group="repeated")
    return [*(f"~{group}" for group in _GROUPS), "+repeated@_global_=run", *others]


def _question_shadowed(folder: Path, is_config_wanted: bool) -> None:
    for shipped in sorted(CONFIG_FOLDER.rglob("*.yaml")):
        own = folder / shipped.relative_to(CONFIG_FOLDER)
        if not own.is_file() or own.read_bytes() == shipped.read_bytes():
            continue
        problem = f"{own} is not read, since a shipped config has the same name. Rename it."
        if is_config_wanted and own == folder / "config.yaml":
            raise ZooError(problem)
        log.warning(problem)


def _implied_recipe(arguments: list[str]) -> list[str]:
    """Add the fine-tuning recipe for ``pretrained=``. Hydra cannot choose a group by a key's value."""
    values = {key.lstrip("+"): value for key, _, value in (argument.partition("=") for argument in arguments)}
    is_pretrained = values.get("pretrained", "").lower() not in ("", "false", "null")
    return ["recipe=finetune"] if is_pretrained and "recipe" not in values else []


def _quote_path(argument: str, sweeping: bool) -> str:
    """Quote a path, since Hydra's grammar rejects a bare one with =, parentheses or non-ASCII letters."""
    override = _PATH_OVERRIDE.fullmatch(argument)
    if not override or override[2][0] in "'\"[":
        return argument
    if set(override[2].lower().split(",")) <= {"null", "true", "false"}:
        return argument
    paths = override[2].split(",") if sweeping else [override[2]]
    return f"{override[1]}={','.join(QuotedString(path, Quote.single).with_quotes() for path in paths)}"
