"""torchvision's classifiers."""

from pathlib import Path
from typing import Any

import torch
from torchvision import models

from zoo.card import ImageShape, Preprocess
from zoo.errors import ZooError, suggest
from zoo.formats.aten.checkpoints import load_weights
from zoo.formats.imported import Imported, Request
from zoo.pretrained.libraries import DEFAULT_TAG
from zoo.pretrained.loading import with_licence
from zoo.pretrained.modules import building, import_with_card
from zoo.pretrained.probing import require_equal
from zoo.pretrained.timm_config import by_channel
from zoo.system.download import is_switched_on


def names(_pretrained: bool) -> list[str]:
    return models.list_models(models)


def import_named(name: str, tag: str | None, request: Request) -> Imported:
    if name not in names(False):
        raise ZooError(f"torchvision has no classifier named {name!r}. {suggest(name, names(False))}")
    title, choices = f"torchvision:{name}", models.get_model_weights(name).__members__
    weights = choices.get((tag or DEFAULT_TAG).upper())
    if weights is None:
        raise ZooError(f"{title} has no weights tagged {tag!r}. {suggest(str(tag), choices)}")
    has_weights = bool(tag or request.weights)
    own_shape, preprocess = input_of(weights.transforms())
    if has_weights and not request.has_mean:
        require_equal(preprocess, own_shape, weights.transforms(), title)
    shape = request.input_shape or own_shape
    if shape[0] != 3:
        raise ZooError(
            f"{title} takes 3 channels. Pass input_shape={(3, *shape[1:])}; images are converted to fit."
        )
    licence = None
    with building(title, request.seed):
        if tag and not request.weights:
            module, licence = _with_weights(name, weights, shape, request), weights.meta.get("license")
        else:
            module = _fresh(name, shape, request)
    if request.weights:
        load_weights(module, request.weights, request.backbone_only)
    classes = weights.meta["categories"] if has_weights else None
    imported = import_with_card(module, request, title, shape, preprocess, classes, has_weights)
    return with_licence(imported, licence)


def _fresh(name: str, shape: ImageShape, request: Request) -> Any:
    options: dict[str, Any] = {}
    if name.startswith("vit_"):
        options["image_size"] = shape[1]
    if name == "maxvit_t":
        options["input_size"] = shape[1:]
    if request.num_classes:
        options["num_classes"] = request.num_classes
    return models.get_model(name, **options | request.options)


def _with_weights(name: str, weights: Any, shape: ImageShape, request: Request) -> Any:
    cached = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
    if is_switched_on("ZOO_OFFLINE") and not cached.is_file():
        raise ZooError(f"ZOO_OFFLINE is set, so {weights.url} is not downloaded.")
    module = models.get_model(name, weights=weights, **request.options)
    if not name.startswith("vit_") or shape[1] == module.image_size:
        return module
    state = models.vision_transformer.interpolate_embeddings(shape[1], module.patch_size, module.state_dict())
    resized = models.get_model(name, image_size=shape[1], **request.options)
    resized.load_state_dict(state)
    return resized


def input_of(transforms: Any) -> tuple[ImageShape, Preprocess]:
    side = transforms.crop_size[0]
    return (3, side, side), Preprocess(
        mean=by_channel(transforms.mean, 3),
        std=by_channel(transforms.std, 3),
        crop_fraction=side / transforms.resize_size[0],
        interpolation=transforms.interpolation.value,
    )
