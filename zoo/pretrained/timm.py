"""ResNets that timm or torchvision saved as safetensors, on Hugging Face or on disk."""

import hashlib
import json
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from zoo.builders.registry import build_symbol
from zoo.builders.resnet import DEPTHS, resnet_units
from zoo.card import Card, ImageShape, Preprocess, image_shape, imagenet
from zoo.errors import ZooError
from zoo.formats.imported import Imported, Request
from zoo.formats.safetensors_file import read_safetensors
from zoo.graph import Arrays
from zoo.pretrained.loading import checked_shape, import_renamed
from zoo.system.storage import read_file
from zoo.system.text import read_text

log = logging.getLogger(__name__)

HUB_PREFIXES = ("hf-hub:", "hf_hub:", "hf:")
WEIGHTS_FILE, _CONFIG_FILE = "model.safetensors", "config.json"
_ARCHITECTURE = re.compile(r"(tv_|ssl_|swsl_)?resnet\d+|gluon_resnet\d+_v1b")
_HARMLESS_ARGUMENTS = {"num_classes", "in_chans", "drop_rate", "drop_path_rate", "zero_init_last"}
_SUPPORTED = "Only the plain resnet18, 34, 50, 101 and 152 are supported."
_TIMM_DEFAULTS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "crop_pct": 0.875}


def from_hub(name: str) -> Path:
    """Download ``hf-hub:OWNER/REPO[@REVISION]`` into the hub's cache, and give the weights' path."""
    repository, _, revision = name.partition(":")[2].partition("@")
    config = _hub_file(repository, _CONFIG_FILE, revision or None)
    _read_config(config)  # Refuses another network before the large download.
    path = _hub_file(repository, WEIGHTS_FILE, revision=config.parent.name)
    stated = path.resolve().name  # The hub names a large file by its SHA-256, but checks only its size.
    if len(stated) == 64 and hashlib.sha256(read_file(path)).hexdigest() != stated:
        raise ZooError(f"{path} does not match its checksum. Remove {path.resolve()}, and try again.")
    return path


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
            f"Check the name and the connection. It needs timm's {_CONFIG_FILE} and {WEIGHTS_FILE}."
        ) from error


def import_timm(path: Path, request: Request) -> Imported:
    saved, beside = read_safetensors(path), path.with_name(_CONFIG_FILE)
    config = _read_config(beside) if beside.is_file() else None
    saved = {name.removeprefix("module."): array for name, array in saved.items()}
    model, count = _model_name(path, saved), len(saved["fc.weight"])
    if config is None:
        log.warning(
            f"There is no {_CONFIG_FILE} beside {path}. Assuming {model} and ImageNet's preprocessing."
        )
    try:
        own_shape, preprocess = _input(config or {}, saved["conv1.weight"].shape[1])
        classes = _class_names(config or {}, count)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise ZooError(f"{beside} is not a timm config ({error!r}). Correct or remove it.") from error
    shape = checked_shape(str(path), own_shape, request)
    imported = import_renamed(
        model, build_symbol(model, shape, count, {}), saved, replace(request, weights=path, input_shape=shape)
    )
    card = Card(
        name=model,
        input_shape=shape,
        classes=classes,
        preprocess=preprocess,
        origin={"format": "timm", "weights": True},
    )
    return replace(imported, preprocess=preprocess, card=card)


def _read_config(path: Path) -> dict[str, Any]:
    """Read timm's config, and refuse an architecture that it does not name.

    Other networks have arrays of the same shapes, and would load and give wrong results.
    """
    try:
        config = json.loads(read_text(path))
        architecture, arguments = str(config["architecture"]), set(config.get("model_args", ()))
    except (ValueError, KeyError, TypeError) as error:
        raise ZooError(f"{path} is not the config of a timm model. {_SUPPORTED}") from error
    changes = sorted(arguments - _HARMLESS_ARGUMENTS)
    if config.get("global_pool", "avg") != "avg":
        changes.append("global_pool")
    if changes or not _ARCHITECTURE.fullmatch(architecture):
        details = "".join(f", with its own {one}" for one in changes)
        raise ZooError(f"{path} describes {architecture}{details}. {_SUPPORTED}")
    return config


def _model_name(path: Path, saved: Arrays) -> str:
    convolutions = sum(bool(re.fullmatch(r"layer\d\.\d+\.conv\d\.weight", name)) for name in saved)
    for depth in DEPTHS:
        fits = convolutions == sum(len(branch) for _, branch, _ in resnet_units(depth))
        if fits and np.ndim(saved.get("fc.weight", 0)) == 2 and np.ndim(saved.get("conv1.weight", 0)) == 4:
            return f"resnet{depth}_v1b"
    raise ZooError(f"{path} does not hold a ResNet with its classifier, as timm names them. {_SUPPORTED}")


def _input(config: dict[str, Any], channels: int) -> tuple[ImageShape, Preprocess]:
    stated = {**_TIMM_DEFAULTS, **config.get("pretrained_cfg", config)}
    resize = {"center": "cover", "squash": "stretch"}[stated.get("crop_mode", "center")]
    mean, std = (255 * np.array(stated[key], float) for key in ("mean", "std"))
    return image_shape((channels, *stated.get("input_size", (224, 224))[-2:])), Preprocess(
        mean=tuple(mean if len(mean) == channels else [mean.mean()]),
        std=tuple(std if len(std) == channels else [std.mean()]),
        crop_fraction=stated["crop_pct"],
        resize=resize,
        interpolation=stated.get("interpolation", "bilinear"),
    )


def _class_names(config: dict[str, Any], count: int) -> tuple[str, ...]:
    """Read the class names. Like timm, take 1,000 unnamed classes for ImageNet's."""
    stated = (
        config.get("label_names")
        or config.get("labels")
        or config.get("pretrained_cfg", {}).get("label_names")
    )
    names: Any = stated or (list(imagenet.names_by_synset()) if count == 1000 else range(count))
    if len(names) != count:
        raise ValueError(f"it names {len(names)} classes, and the weights have {count}")
    return tuple(
        imagenet.readable(str(names[str(n) if isinstance(names, dict) else n])) for n in range(count)
    )
