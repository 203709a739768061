"""Chooses who builds the network of a repository or a module: the zoo, timm or transformers."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.card import MULTI_LABEL
from zoo.errors import ZooError
from zoo.formats.imported import Imported, Request
from zoo.pretrained import hub, timm
from zoo.pretrained.loading import with_licence
from zoo.system import extras

log = logging.getLogger(__name__)


def import_from_hub(repo_id: str, revision: str | None, request: Request) -> Imported:
    _required_library(hub.download_file(repo_id, hub.CONFIG_FILE, revision))  # Before the large download
    return import_repository(hub.download_repository(repo_id, revision), request)


def import_repository(weights: Path, request: Request, name: str = "") -> Imported:
    """Import a file of weights by the config beside it, or without one as the model ``name``."""
    beside = weights.with_name(hub.CONFIG_FILE)
    if not beside.is_file():
        return timm.import_timm(weights, None, request, name)
    if request.weights:
        raise ZooError(f"{weights.parent} brings its own weights. Leave the other weights out.")
    config, library = hub.read_config(beside), _required_library(beside)
    if library is None and weights.name != hub.PICKLED_WEIGHTS_FILE:
        imported = timm.import_timm(weights, config, request)
    elif library == "transformers":
        from zoo.pretrained import from_transformers

        imported = from_transformers.import_repository(weights.parent, config, request)
    else:
        extras.require("timm", str(weights))
        from zoo.pretrained import from_timm

        imported = from_timm.import_repository(weights, config, request)
    has_sigmoid = hub.has_sigmoid_in_pipeline(config.get("problem_type"), config.get("num_classes", 0))
    if hub.is_saved_by_transformers(config) and has_sigmoid:
        imported = replace(imported, task=MULTI_LABEL)
    return with_licence(imported, hub.licence_in(weights.parent, config))


def import_any_module(module: Any, request: Request) -> Imported:
    from zoo.formats.aten import checkpoints, importer, tracing

    name = type(module).__name__
    if request.weights:
        module = tracing.plain_copy(module)
        checkpoints.load_weights(module, request.weights, request.backbone_only)
    if isinstance(getattr(module, "pretrained_cfg", None), dict) and module.pretrained_cfg:
        from zoo.pretrained import from_timm

        name = f"timm:{module.pretrained_cfg.get('architecture', name)}"
        imported = from_timm.import_timm_module(module, request, name, has_weights=True)
        if request.weights:
            return imported
        return with_licence(imported, module.pretrained_cfg.get("license"))
    if type(module).__module__.startswith("transformers."):
        from zoo.pretrained import from_transformers

        return from_transformers.import_loaded(module, request)
    if not request.input_shape:
        log.warning(f"A {name} does not state its input. Assuming (3, 224, 224); input_shape= sets another.")
    return importer.import_module(module, request.input_shape or (3, 224, 224), request, name)


def _required_library(config_file: Path) -> str | None:
    """Name the library that must build a config's network, and check that it is installed."""
    config = hub.read_config(config_file)
    if timm.has_builder(config):
        return None
    library = "timm" if hub.is_timms(config) else "transformers"
    described = config.get("architecture") or config["model_type"]
    extras.require(library, f"{config_file} describes {described}, which the zoo does not build as such. It")
    return library
