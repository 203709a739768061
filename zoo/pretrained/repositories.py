"""Chooses who builds the network of a repository or a module: the zoo, timm or transformers."""

import logging
from pathlib import Path
from typing import Any

from zoo.errors import ZooError
from zoo.formats.imported import Imported, Request
from zoo.pretrained import hub, timm
from zoo.system import extras

log = logging.getLogger(__name__)


def import_from_hub(name: str, request: Request) -> Imported:
    _require_library(hub.config_of(name))  # Before the large download
    return import_repository(hub.from_hub(name), request)


def import_repository(weights: Path, request: Request, name: str = "") -> Imported:
    """Import a file of weights by the config beside it, or without one as the model ``name``."""
    beside = weights.with_name(hub.CONFIG_FILE)
    if not beside.is_file():
        return timm.import_timm(weights, None, request, name)
    config, library = hub.read_config(beside), _require_library(beside)
    if library is None and weights.name != hub.PICKLED_WEIGHTS_FILE:
        return timm.import_timm(weights, config, request)
    if request.weights:
        raise ZooError(f"{weights.parent} brings its own weights. Leave the other weights out.")
    if library == "transformers":
        from zoo.pretrained import from_transformers

        return from_transformers.import_repository(weights.parent, config, request)
    extras.require("timm", str(weights))
    from zoo.pretrained import from_timm

    return from_timm.import_repository(weights, config, request)


def needs_library(config_file: Path) -> str | None:
    config = hub.read_config(config_file)
    if not hub.is_timms(config):
        return "transformers"
    return None if timm.builder_for(config) else "timm"


def is_module(source: Any) -> bool:
    """Say whether it is a ``torch.nn.Module``, without loading PyTorch for that."""
    return any(kind.__module__ == "torch.nn.modules.module" for kind in type(source).__mro__)


def import_any_module(module: Any, request: Request) -> Imported:
    from zoo.formats.aten import checkpoints, importer, tracing

    name = type(module).__name__
    if request.weights:
        module = tracing.plain_copy(module)
        checkpoints.load_weights(module, request.weights, request.backbone_only)
    if isinstance(getattr(module, "pretrained_cfg", None), dict) and module.pretrained_cfg:
        from zoo.pretrained import from_timm

        name = f"timm:{module.pretrained_cfg.get('architecture', name)}"
        return from_timm.import_timm_module(module, request, name, has_weights=True)
    if type(module).__module__.startswith("transformers."):
        from zoo.pretrained import from_transformers

        return from_transformers.import_transformers_module(
            module, request, f"transformers:{module.config.model_type}"
        )
    if not request.input_shape:
        log.warning(f"A {name} does not state its input. Assuming (3, 224, 224); input_shape= sets another.")
    return importer.import_module(module, request.input_shape or (3, 224, 224), request, name)


def _require_library(config_file: Path) -> str | None:
    library = needs_library(config_file)
    if library:
        config = hub.read_config(config_file)
        described = config.get("architecture") or config["model_type"]
        extras.require(
            library, f"{config_file} describes {described}, which the zoo does not build as such. It"
        )
    return library
