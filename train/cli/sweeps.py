"""What a sweep leaves behind: a note in the folder of each job that fails, and a table of all."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from zoo.cli.runs import echo_runs
from zoo.diagnostics.runs import find_runs
from zoo.errors import ZooError
from zoo.system.outputs import FAILURE_FILE, RUN_VERSION, SUMMARY_FILE
from zoo.system.storage import write_json


class Sweep:
    def __init__(self) -> None:
        self._usual = f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S-%f}_sweep"
        self._folder: Path | None = None

    def choose_folder(self, run_dir: str | None) -> str:
        """Resolve the config's ``${sweep_dir:...}``."""
        self._folder = Path(run_dir or self._usual)
        return run_dir or self._usual

    def note_job(self) -> None:
        """Learn the folder from a job, since hydra.sweep.dir= may have named another."""
        self._folder = Path(HydraConfig.get().sweep.dir)

    def echo_table(self) -> None:
        runs = find_runs([self._folder]) if self._folder and self._folder.is_dir() else []
        if runs:
            print(f"\nThe runs in {self._folder}:")
            echo_runs(runs, self._folder)


def note_failure(composed: DictConfig, error: ZooError) -> None:
    """Record a job's error with the keys that it was given. A run that had ended before keeps its result."""
    state = HydraConfig.get()
    folder = Path(state.runtime.output_dir)
    keys = [override.partition("=")[0].lstrip("+") for override in state.overrides.task]
    settings = {key: _value_of(composed, key) for key in keys if not key.startswith("~")}
    failure = {"format_version": RUN_VERSION, "error": str(error), "settings": settings}
    if not (folder / SUMMARY_FILE).exists():
        with suppress(OSError, ZooError):  # The job's own error says more.
            write_json(folder / FAILURE_FILE, failure)


def _value_of(composed: DictConfig, key: str) -> Any:
    value = OmegaConf.select(composed, key, throw_on_resolution_failure=False)
    if isinstance(value, DictConfig) and "name" in value:
        return {"name": value.name}
    return OmegaConf.to_container(value) if OmegaConf.is_config(value) else value
