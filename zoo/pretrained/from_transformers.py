"""The image classifiers and backbones of transformers. A repository's own code is never run."""

import copy
import inspect
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from zoo.card import MULTI_LABEL, Preprocess, imagenet
from zoo.errors import ZooError
from zoo.formats.imported import Imported, Request
from zoo.pretrained.hub import PROCESSOR_FILE
from zoo.pretrained.modules import building, import_with_card
from zoo.pretrained.processor import matching_input

log = logging.getLogger(__name__)


def import_repository(folder: Path, config: dict[str, Any], request: Request) -> Imported:
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        raise ZooError(
            f"{folder} holds a {config['model_type']}, which transformers {transformers.__version__} lacks. "
            "A repository's own code is never run. Upgrade transformers, or import the module itself."
        )
    has_head = any("ForImageClassification" in one for one in config.get("architectures") or ())
    kind = transformers.AutoModelForImageClassification if has_head else transformers.AutoModel
    with building(f"transformers:{config['model_type']}", request.seed):
        module, found = kind.from_pretrained(
            folder, trust_remote_code=False, weights_only=True, output_loading_info=True, **request.options
        )
        processor = _processor_in(folder)
    missing = sorted(key for key in found["missing_keys"] if "mask_token" not in key)
    if missing and all(key.startswith("pooler.") for key in missing):
        module.pooler = None  # Its weights would be random.
    elif missing:
        raise ZooError(f"The weights in {folder} lack {', '.join(missing[:5])}. Download or save them again.")
    return import_transformers_module(module, request, processor)


def import_transformers_module(module: Any, request: Request, processor: Any = None) -> Imported:
    config = module.config
    name = f"transformers:{config.model_type}"
    channels, side = getattr(config, "num_channels", 3), getattr(config, "image_size", 224)
    height, width = (side, side) if isinstance(side, int) else side[:2]
    own_shape = channels, height, width
    shape, preprocess = own_shape, Preprocess.usual(own_shape)
    if processor:
        matched = matching_input(processor, channels)
        if not matched and not request.has_mean:
            raise ZooError(
                f"The {type(processor).__name__} of {name} prepares images in a way that a model card cannot "
                "state. To resize and crop them in the usual way instead, pass mean=, std= and input_shape=."
            )
        shape, preprocess = matched or (shape, preprocess)
    elif not request.has_mean:
        log.warning(f"{name} comes without its image processor. Assuming ImageNet's mean and std.")
    shape = request.input_shape or shape
    can_interpolate = "interpolate_pos_encoding" in inspect.signature(module.forward).parameters
    if shape != own_shape and can_interpolate:
        module = copy.copy(module)
        module.forward = partial(type(module).forward, module, interpolate_pos_encoding=True)
    classes = _classes_of(module)
    imported = import_with_card(module, request, name, shape, preprocess, classes, has_weights=True)
    if _has_sigmoid_in_pipeline(config):
        return replace(imported, task=MULTI_LABEL)
    return imported


def _has_sigmoid_in_pipeline(config: Any) -> bool:
    """Say whether each output is a yes or a no. transformers takes a single output for one, too."""
    if config.problem_type == "multi_label_classification":
        return True
    return config.num_labels == 1 and config.problem_type != "regression"


def _classes_of(module: Any) -> list[str] | None:
    """Give the class names: none for a backbone, and None if they are only transformers' placeholders."""
    if "ForImageClassification" not in type(module).__name__:
        return []
    labels = [module.config.id2label[number] for number in range(module.config.num_labels)]
    if all(label.startswith("LABEL_") for label in labels):
        return None
    return [imagenet.readable(label) for label in labels]


def _processor_in(folder: Path) -> Any:
    if not (folder / PROCESSOR_FILE).is_file():
        return None
    return transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
