"""Repositories of models: on Hugging Face, or as a folder."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from zoo.errors import ZooError
from zoo.system.storage import read_file
from zoo.system.text import read_text

WEIGHTS_FILE, CONFIG_FILE, PROCESSOR_FILE = "model.safetensors", "config.json", "preprocessor_config.json"
PICKLED_WEIGHTS_FILE = "pytorch_model.bin"
README_FILE = "README.md"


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


def download_repository(repo_id: str, revision: str | None = None) -> Path:
    """Download a repository's configs and weights, and give the weights' path. No code is fetched."""
    config = download_file(repo_id, CONFIG_FILE, revision)
    commit = config.parent.name
    if not is_timms(read_config(config)):
        download_file(repo_id, PROCESSOR_FILE, commit)
    try:
        path = download_file(repo_id, WEIGHTS_FILE, commit)
    except ZooError as error:
        if "EntryNotFound" not in type(error.__cause__).__name__:
            raise
        try:
            path = download_file(repo_id, PICKLED_WEIGHTS_FILE, commit)
        except ZooError:
            raise error from None
    stated = path.resolve().name  # The hub names a large file by its SHA-256, but checks only its size.
    if len(stated) == 64 and hashlib.sha256(read_file(path)).hexdigest() != stated:
        raise ZooError(f"{path} does not match its checksum. Remove {path.resolve()}, and try again.")
    with suppress(ZooError):  # It is read only for the licence, and a repository need not have one.
        download_file(repo_id, README_FILE, commit)
    return path


def licence_in(folder: Path, config: dict[str, Any]) -> str | None:
    """Read a repository's licence from the YAML header of its README, or else from timm's config."""
    header: Any = None
    with suppress(ZooError, yaml.YAMLError, ValueError):
        found = re.match(r"\s*---\n(.*?)\n---", read_text(folder / README_FILE), re.DOTALL)
        header = found and yaml.safe_load(found[1])
    for stated in (header, config.get("pretrained_cfg"), config):
        if isinstance(stated, dict) and stated.get("license"):
            licence = stated.get("license_name") or stated["license"]  # The first spells out "other".
            return ", ".join(map(str, licence)) if isinstance(licence, list) else str(licence)
    return None


def weights_in(folder: Path) -> Path | None:
    """Find the weights of a repository on disk."""
    if (folder / WEIGHTS_FILE).is_file():
        return folder / WEIGHTS_FILE
    pickled = folder / PICKLED_WEIGHTS_FILE
    if pickled.is_file() and (folder / CONFIG_FILE).is_file():
        return pickled
    return None


def download_file(repo_id: str, file: str, revision: str | None) -> Path:
    """Download one file of a repository into the hub's cache."""
    from huggingface_hub import hf_hub_download  # Imported late: both are slow.

    from zoo.system.download import is_switched_on

    offline = is_switched_on("ZOO_OFFLINE")
    try:
        return Path(hf_hub_download(repo_id, file, revision=revision, local_files_only=offline))
    except Exception as error:  # Which HTTP library's errors it raises depends on its version.
        reason = " ".join(str(error).split())
        if offline:
            reason = "it is not in the cache, and ZOO_OFFLINE is set."
        raise ZooError(
            f"Cannot get {file} of {repo_id} from Hugging Face: {reason[:300]}\n"
            f"Check the name and the connection. It needs a {CONFIG_FILE} and a {WEIGHTS_FILE}."
        ) from error
