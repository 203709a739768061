"""From the ``model`` group of the config to a Model that fits the data."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

import zoo
from zoo import Model, ZooError
from zoo.builders.registry import check_options
from zoo.card import ImageShape
from zoo.card.class_names import are_just_numbers, listed, positions
from zoo.errors import suggest
from zoo.importing.fitting import input_shape_for
from zoo.importing.heads import reorder_classes, with_new_head
from zoo.importing.names import is_model_name
from zoo.importing.resolver import holds_weights
from zoo.importing.sources import pretrained_source
from zoo.importing.trained import import_trained
from zoo.model import stored
from zoo.system.storage import user_path

log = logging.getLogger(__name__)

_IMAGENET_CLASSES = 1000
_LIBRARIES = ("gluoncv", "timm", "torchvision")
_FROM_THE_DATA = (
    "The data sets the model's classes and input. Use data.num_classes, data.size or data.channels."
)


def is_imported(config: dict[str, Any]) -> bool:
    return config.get("name") == "import" or config.get("library") in _LIBRARIES


def has_trained_weights(config: dict[str, Any], pretrained: Any) -> bool:
    if pretrained or not is_imported(config):
        return bool(pretrained)
    return bool(config.get("weights")) or holds_weights(_import_arguments(config)[0])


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
        pretrained_source(name, pretrained, options)
    except ZooError as error:
        return [str(error)]
    return []


def open_teacher(teacher: Any) -> Model | None:
    """Open the model to distil from, if any: a Model, or whatever ``import_model`` takes."""
    if teacher is None:
        return None
    if isinstance(teacher, Model):
        return Model(*stored(teacher))  # It may be the student, whose head is about to change.
    try:
        return Model(*stored(import_trained(teacher)))  # This refuses an INT8 file.
    except ZooError as error:
        raise ZooError(
            f"The teacher cannot be opened: {error}\nOne that needs options becomes a single folder with "
            "`python -m zoo convert`."
        ) from error


def build_pretrained(
    config: dict[str, Any],
    pretrained: Any,
    size: tuple[int, ...] | None,
    count: int,
    names: Sequence[str] | None,
    seed: int,
) -> Model:
    """Get the pretrained model, by default at its own size.

    The head stays only if the classes are the model's own.
    """
    name, options = _pretrained_arguments(config)
    options.setdefault("input_shape", size and (3, *size))
    # The library knows which layers are its head.
    if _is_from_pytorch(config) and count != _IMAGENET_CLASSES:
        options |= {"num_classes": count, "seed": seed}
    model = zoo.get_model(name, pretrained=pretrained, **options)
    if "num_classes" in options:
        return model
    is_same = count == len(model.classes) and (not names or _order_among(model, names))
    return model if is_same else with_new_head(model, count, seed)


def for_classes(model: Model, names: Sequence[str] | None, seed: int) -> Model:
    """Give the model the data's class names, and a new head if its own would stand for the wrong ones."""
    if not names:
        if not are_just_numbers(model.classes):
            log.warning(f"The data has no class names. Its labels are taken to mean {listed(model.classes)}.")
        return model
    is_displaced = any(place not in (None, own) for own, place in enumerate(positions(names, model.classes)))
    if is_displaced and not are_just_numbers(model.classes) and not _order_among(model, names):
        model = with_new_head(model, len(names), seed)
    adopt_classes(model, names)
    return model


def adopt_classes(model: Model, names: Sequence[str]) -> None:
    """Give a model these class names.

    If the model knows these classes in another order, its head is rearranged to match.
    """
    order = _order_among(model, names)
    if not order and not are_just_numbers(model.classes):
        log.warning(f"The outputs for {listed(model.classes, 3)} now stand for {listed(names, 3)}.")
    if order and order != sorted(order) and model.card.class_axes:
        reorder_classes(model, order)
    model.classes = names


def _order_among(model: Model, names: Sequence[str]) -> list[int] | None:
    order = [place for place in positions(names, model.classes) if place is not None]
    return order if len(set(order)) == len(model.classes) else None


def _pretrained_arguments(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if is_imported(config):
        return _import_arguments(config)
    return config["name"], {key: value for key, value in config.items() if key != "name"}


def build_model(config: dict[str, Any], shape: ImageShape, classes: int, seed: int) -> Model:
    if not is_imported(config):
        options = dict(config)
        return zoo.get_model(
            options.pop("name"), num_classes=classes, input_shape=shape, seed=seed, **options
        )
    definition, options = _import_arguments(config)
    options["seed"] = seed
    if _is_from_pytorch(config):  # Its other options are the library's own.
        options = {"input_shape": input_shape_for(shape, definition, options), **options}
        return zoo.get_model(
            definition, pretrained=options.pop("weights", False), num_classes=classes, **options
        )
    if "input_shape" not in options:
        options["input_shape"] = input_shape_for(shape, definition, options)
    return zoo.import_model(definition, num_classes=classes, **options)


def _import_arguments(config: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    options = {key: value for key, value in config.items() if value is not None}
    name, path = options.pop("name"), options.pop("path", None)
    library = options.pop("library", None)
    return f"{library}:{name}" if library else path, options


def _is_from_pytorch(config: dict[str, Any]) -> bool:
    return config.get("library") in ("timm", "torchvision")


def _import_problems(config: dict[str, Any]) -> list[str]:
    definition, options = _import_arguments(config)
    known = list(options if _is_from_pytorch(config) else inspect.signature(zoo.import_model).parameters)
    known = [key for key in known if key != "definition"]
    problems = [
        f"There is no setting model.{key}. {suggest(key, known)}" for key in options if key not in known
    ]
    if definition is None:
        problems.append("model=import needs model.path=, and model.weights= unless it is to start afresh.")
    for key in ("path", "weights"):
        given = config.get(key)
        is_name = key == "path" and given is not None and is_model_name(str(given))
        if given is not None and not is_name and not user_path(str(given)).exists():
            problems.append(f"model.{key} is {given}, which does not exist. Check the path.")
    return problems
