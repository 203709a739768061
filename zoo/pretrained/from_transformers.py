"""The image classifiers and backbones of transformers. A repository's own code is never run."""

import copy
import inspect
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from zoo.card import MULTI_LABEL, ImageShape, Preprocess, imagenet
from zoo.card.class_names import in_numbered_order
from zoo.errors import ZooError
from zoo.formats.imported import Imported, Request
from zoo.pretrained import hub
from zoo.pretrained.loading import with_licence
from zoo.pretrained.modules import building, import_with_card
from zoo.pretrained.probing import unequal_error
from zoo.pretrained.processor import matching_input

log = logging.getLogger(__name__)

# The families whose processor has its publisher's settings as defaults. That of ResNet or Swin has not.
_PUBLISHED_WITH_DEFAULTS = ("vit", "clip", "siglip", "mobilenet_v1", "mobilenet_v2")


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
    return _import_module(module, request, processor)


def import_loaded(module: Any, request: Request) -> Imported:
    """Import a module, with the image processor and the licence of the folder that it came from."""
    folder = hub.folder_on_disk(module.name_or_path)
    if not folder:
        return _import_module(module, request, None)
    with building(f"transformers:{module.config.model_type}", None):
        processor = _processor_in(folder)
    imported = _import_module(module, request, processor)
    if request.weights:
        return imported
    return with_licence(imported, hub.licence_in(folder, {}))


def _import_module(module: Any, request: Request, processor: Any) -> Imported:
    config = module.config
    name = f"transformers:{config.model_type}"
    channels, side = getattr(config, "num_channels", 3), getattr(config, "image_size", 224)
    height, width = (side, side) if isinstance(side, int) else side[:2]
    own_shape = channels, height, width
    shape, preprocess = own_shape, Preprocess.usual(own_shape)
    if processor:
        matched = matching_input(processor, channels)
        if not matched and not request.has_mean:
            raise unequal_error(f"The {type(processor).__name__} of {name}")
        shape, preprocess = matched or (shape, preprocess)
    else:
        preprocess = _assumed(config.model_type, shape)
        if not request.has_mean:
            log.warning(
                f"{name} comes without its image processor, so images are prepared as is usual for its "
                "family. If that is wrong, save the processor beside it, or pass mean= and std=."
            )
    shape = request.input_shape or shape
    can_interpolate = "interpolate_pos_encoding" in inspect.signature(module.forward).parameters
    if shape != own_shape and can_interpolate:
        module = copy.copy(module)
        module.forward = partial(type(module).forward, module, interpolate_pos_encoding=True)
    classes = _classes_of(module)
    imported = import_with_card(module, request, name, shape, preprocess, classes, has_weights=True)
    if classes != [] and hub.has_sigmoid_in_pipeline(config.problem_type, config.num_labels):
        return replace(imported, task=MULTI_LABEL)
    return imported


def _assumed(model_type: str, shape: ImageShape) -> Preprocess:
    """Guess the preprocessing of a model that has lost its processor."""
    if model_type in _PUBLISHED_WITH_DEFAULTS and shape[0] == 3:
        matched = matching_input(default_processor(model_type), shape[0])
        if matched:
            return matched[1]
    return Preprocess.usual(shape)


def default_processor(model_type: str) -> Any:
    """Make a family's processor with its defaults. Like AutoImageProcessor, prefer torchvision to Pillow."""
    classes: Any = transformers.IMAGE_PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[model_type]]
    if isinstance(classes, dict):  # Earlier versions have this pair.
        classes = classes.get("pil"), classes.get("torchvision")
    with_pillow, with_torchvision = classes
    return (with_torchvision or with_pillow)()


def _classes_of(module: Any) -> list[str] | None:
    """Give the class names: none for a backbone, and None if they are only transformers' placeholders."""
    if "ForImageClassification" not in type(module).__name__:
        return []
    labels = in_numbered_order(module.config.id2label)
    if all(label.startswith("LABEL_") for label in labels):
        return None
    return [imagenet.readable(label) for label in labels]


def _processor_in(folder: Path) -> Any:
    """Load a folder's image processor. That of a timm model is stated in its config."""
    has_file = any((folder / name).is_file() for name in hub.PROCESSOR_FILES)
    if not has_file and not hub.is_timms(hub.read_config(folder / hub.CONFIG_FILE)):
        return None
    return transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
