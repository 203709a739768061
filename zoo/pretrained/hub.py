"""Repositories of models: on Hugging Face, or as a folder."""

import hashlib
import json
from pathlib import Path
from typing import Any

from zoo.errors import ZooError
from zoo.system.storage import read_file
from zoo.system.text import read_text

HUB_PREFIXES = ("hf-hub:", "hf_hub:", "hf:")
WEIGHTS_FILE, CONFIG_FILE, PROCESSOR_FILE = "model.safetensors", "config.json", "preprocessor_config.json"
PICKLED_WEIGHTS_FILE = "pytorch_model.bin"


def read_config(path: Path) -> dict[str, Any]:
    """Read the config of a timm or transformers model."""
    try:
        config = json.loads(read_text(path))
    except ValueError:
        config = None
    if not isinstance(config, dict) or not config.keys() & {"architecture", "model_type"}:
        raise ZooError(f"{path} is not the config of a timm or transformers model. Correct or remove it.")
    return config


def is_timms(config: dict[str, Any]) -> bool:
    return "architecture" in config


def config_of(name: str) -> Path:
    """Download the config of ``hf-hub:OWNER/REPO[@REVISION]`` into the hub's cache."""
    repository, _, revision = name.partition(":")[2].partition("@")
    return _hub_file(repository, CONFIG_FILE, revision or None)


def from_hub(name: str) -> Path:
    """Download a repository's configs and weights, and give the weights' path. No code is fetched."""
    config, repository = config_of(name), name.partition(":")[2].partition("@")[0]
    revision = config.parent.name
    if not is_timms(read_config(config)):
        _hub_file(repository, PROCESSOR_FILE, revision)
    try:
        path = _hub_file(repository, WEIGHTS_FILE, revision)
    except ZooError as error:
        if "EntryNotFound" not in type(error.__cause__).__name__:
            raise
        try:
            path = _hub_file(repository, PICKLED_WEIGHTS_FILE, revision)
        except ZooError:
            raise error from None
    stated = path.resolve().name  # The hub names a large file by its SHA-256, but checks only its size.
    if len(stated) == 64 and hashlib.sha256(read_file(path)).hexdigest() != stated:
        raise ZooError(f"{path} does not match its checksum. Remove {path.resolve()}, and try again.")
    return path


def weights_in(folder: Path) -> Path | None:
    """Find the weights of a repository on disk."""
    if (folder / WEIGHTS_FILE).is_file():
        return folder / WEIGHTS_FILE
    pickled = folder / PICKLED_WEIGHTS_FILE
    return pickled if pickled.is_file() and (folder / CONFIG_FILE).is_file() else None


def _hub_file(repository: str, file: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download  # Imported late: both are slow.

    from zoo.system.download import is_switched_on

    offline = is_switched_on("ZOO_OFFLINE")
    try:
        return Path(hf_hub_download(repository, file, revision=revision, local_files_only=offline))
    except Exception as error:  # Which HTTP library's errors it raises depends on its version.
        reason = (
            "it is not in the cache, and ZOO_OFFLINE is set." if offline else " ".join(str(error).split())
        )
        raise ZooError(
            f"Cannot get {file} of {repository} from Hugging Face: {reason[:300]}\n"
            f"Check the name and the connection. It needs a {CONFIG_FILE} and a {WEIGHTS_FILE}."
        ) from error
