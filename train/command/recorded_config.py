"""``--config-dir RUN``: the settings of an earlier run, to train it again."""

import os
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from train.plan.migration import upgrade_config
from zoo.errors import ZooError
from zoo.system.outputs import CONFIG_FILE, RUN_FILE, RUN_VERSION, is_run
from zoo.system.storage import read_versioned_json, user_path
from zoo.system.text import read_text

_MODEL_PATHS = ("path", "weights", "classes", "mean", "prototxt")


def recorded_settings(folder: Path) -> dict[str, Any] | None:
    """Read a run's config.yaml, or a copy of one, for a new run. Any other folder gives None."""
    path = folder / CONFIG_FILE
    if not path.is_file() and not is_run(folder):
        return None
    try:
        config = OmegaConf.to_container(OmegaConf.create(read_text(path)))
    except yaml.YAMLError as error:
        raise ZooError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(config, dict) or "defaults" in config or not {"model", "run_dir"} <= config.keys():
        return None
    if "data" not in config:
        raise ZooError(f"train.fit made the run in {folder}, from a script's model and data. Run that again.")
    settings: dict[str, Any] = {**config, "run_dir": None, "resume": False}  # type: ignore[dict-item]
    upgrade_config(folder, settings)
    if is_run(folder):
        _start_paths_in(read_versioned_json(folder / RUN_FILE, RUN_VERSION).get("started_in"), settings)
    return settings


def _start_paths_in(started_in: str | None, settings: dict[str, Any]) -> None:
    """Make relative paths mean what they meant in the run's working folder, if that is still there."""
    if not started_in or not Path(started_in).is_dir() or Path(started_in).samefile("."):
        return

    def whole(path: Any) -> Any:
        if isinstance(path, list):
            return list(map(whole, path))
        return path and str(Path(started_in, user_path(path)))

    def whole_if_there(name: Any) -> Any:
        """Leave a model's name, a tag or a module as it is."""
        return whole(name) if isinstance(name, str) and os.path.exists(whole(name)) else name  # noqa: PTH110

    data, model = settings["data"], settings["model"]
    data.update({key: whole(data[key]) for key in (["root"] if data["root"] else ["train", "val"])})
    data["corrections"] = whole(data.get("corrections"))
    if data["name"] == "folder":
        data["val"] = whole(data["val"])
    model.update({key: whole_if_there(model[key]) for key in _MODEL_PATHS if key in model})
    settings["pretrained"] = whole_if_there(settings["pretrained"])
    settings["teacher"] = whole_if_there(settings.get("teacher"))
    settings["imports"] = list(map(whole_if_there, settings["imports"]))
