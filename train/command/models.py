"""From the ``model`` group of the config to a Model that fits the data."""

import inspect
import math
from dataclasses import replace
from typing import Any

import zoo
from train.config import Config
from train.plan.job import ModelNeeds
from zoo import Model, ZooError
from zoo.builders.registry import check_options
from zoo.card import PHOTO_CROP_FRACTION, ImageShape, imagenet
from zoo.card.class_names import positions
from zoo.errors import suggest
from zoo.graph.structure import Structure
from zoo.importing.fitting import input_shape_for
from zoo.importing.pretrained import choose_source
from zoo.importing.spec import PREFIXED_LIBRARIES, has_weights, parse, parse_name
from zoo.pretrained.libraries import PYTORCH_LIBRARIES
from zoo.system.storage import user_path

_IMAGENET_CLASSES = 1000
_SMALLEST_FOR_PRETRAINED = 112
_FROM_THE_DATA = (
    "The data sets the model's classes and input. Use data.num_classes, data.size or data.channels."
)


def is_imported(config: dict[str, Any]) -> bool:
    return config.get("name") == "import" or config.get("library") in PREFIXED_LIBRARIES


def model_problems(config: dict[str, Any]) -> list[str]:
    options = dict(config)
    if "name" not in options:
        return ["The model config has no name. Give it one, as in `model: {name: mlp}`."]
    if "num_classes" in options or ("input_shape" in options and not is_imported(config)):
        return [_FROM_THE_DATA]
    if "window" in options:
        return ["The window belongs to the data. Use data.window= in place of model.window."]
    if "seed" in options:
        return ["The model starts from the run's seed. Use seed= in place of model.seed."]
    if is_imported(config):
        return _import_problems(config)
    try:
        check_options(options.pop("name"), options)
    except ZooError as error:
        return [str(error)]
    return []


def pretrained_problems(config: dict[str, Any], pretrained: Any) -> list[str]:
    if not pretrained or model_problems(config):
        return []
    if config["name"] == "import" or config.get("weights"):
        return ["model.path and model.weights name the weights already. Leave pretrained out."]
    try:
        name, options = _pretrained_arguments(config)
        choose_source(parse_name(name), pretrained, options)
    except ZooError as error:
        return [str(error)]
    return []


def build_model(config: Config, needs: ModelNeeds) -> Model:
    """Get the model for the data. One with weights keeps its head where it can, for the plan to adapt."""
    if config.pretrained:
        return _pretrained(config, needs)
    if is_imported(config.model):
        return _imported(config, needs)
    options = dict(config.model)
    name = options.pop("name")
    model = zoo.get_model(
        name, num_classes=needs.num_classes, input_shape=needs.input_shape, seed=config.seed, **options
    )
    model.preprocess = replace(model.preprocess, crop_fraction=PHOTO_CROP_FRACTION)
    return model


def _pretrained(config: Config, needs: ModelNeeds) -> Model:
    name, options = _pretrained_arguments(config.model)
    is_enlarged = config.probe and needs.is_size_of_images and "input_shape" not in options
    if not needs.is_size_open and not is_enlarged:
        options.setdefault("input_shape", (3, *needs.input_shape[1:]))
    shares_classes = any(place is not None for place in positions(needs.class_names or (), _imagenet_names()))
    # A library also resizes the heads that its graph does not use, so that its module takes the weights back.
    if _is_from_pytorch(config.model) and needs.num_classes != _IMAGENET_CLASSES and not shares_classes:
        options |= {"num_classes": needs.num_classes, "seed": config.seed}
    model = zoo.get_model(name, pretrained=config.pretrained, **options)
    return _for_small_images(model, needs.input_shape) if is_enlarged else model


def _for_small_images(model: Model, images: ImageShape) -> Model:
    """Enlarge small images, which a pretrained model's strides would wipe out. A ViT keeps its own size."""
    _, height, width = images
    factor = math.ceil(_SMALLEST_FOR_PRETRAINED / max(height, width))
    shape = model.input_shape[0], height * factor, width * factor
    if Structure(model.symbol, model.input_shape).takes(shape):
        model.card = replace(model.card, input_shape=shape)
    return model


def _imported(config: Config, needs: ModelNeeds) -> Model:
    definition, options = _import_arguments(config.model)
    options["seed"] = config.seed
    spec = parse(str(definition))
    is_trained = bool(options.get("weights")) or has_weights(spec)
    if "input_shape" not in options and not (is_trained and needs.is_size_open):
        options["input_shape"] = input_shape_for(needs.input_shape, spec, options)
    if _is_from_pytorch(config.model):  # Its other options are the library's own.
        weights = options.pop("weights", False)
        return zoo.get_model(definition, pretrained=weights, num_classes=needs.num_classes, **options)
    has_own_head = is_trained and not options.get("backbone_only") and not options.get("classes")
    if not has_own_head:
        options["num_classes"] = needs.num_classes
    options.setdefault("encoding", config.data.encoding)
    return zoo.import_model(spec, **options)


def _imagenet_names() -> list[str]:
    return list(imagenet.names_by_synset().values())


def _pretrained_arguments(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if is_imported(config):
        return _import_arguments(config)
    return config["name"], {key: value for key, value in config.items() if key != "name"}


def _import_arguments(config: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    options = {key: value for key, value in config.items() if value is not None}
    name, path = options.pop("name"), options.pop("path", None)
    library = options.pop("library", None)
    if library:
        return f"{library}:{name}", options
    return path, options


def _is_from_pytorch(config: dict[str, Any]) -> bool:
    return config.get("library") in PYTORCH_LIBRARIES


def _import_problems(config: dict[str, Any]) -> list[str]:
    definition, options = _import_arguments(config)
    problems = []
    if not _is_from_pytorch(config):  # A library checks its own options.
        known = [key for key in inspect.signature(zoo.import_model).parameters if key != "definition"]
        unknown = [key for key in options if key not in known]
        problems += [f"There is no setting model.{key}. {suggest(key, known)}" for key in unknown]
    if definition is None:
        problems.append("model=import needs model.path=, and model.weights= unless it is to start afresh.")
    else:
        try:
            parse(str(definition))
        except ZooError as error:
            problems.append(f"model.path: {error}")
    weights = options.get("weights")
    if weights is not None and not user_path(str(weights)).exists():
        problems.append(f"model.weights is {weights}, which does not exist. Check the path.")
    return problems
