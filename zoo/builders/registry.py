"""Builders by name, and the call that makes a symbol with one."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from zoo.card import ImageShape, image_shape
from zoo.errors import RefusedError, ZooError, suggest
from zoo.graph import INPUT, Graph, array_shapes, without_input_shape
from zoo.runtime import Symbol, explained, mx

Builder = Callable[..., Symbol]
# A builder's options -> its usual input shape and class count
Defaults = Callable[[dict[str, Any]], tuple[Sequence[int], int]]
_DROP_RATES = ("drop_rate", "drop_path_rate")
# These options change no published weight, so they may be combined with pretrained weights.
HARMLESS_OPTIONS = (*_DROP_RATES, "pooled_blocks")
_SIDES_TO_TRY = (32, 64, 224, 256, 512)


@dataclass(frozen=True)
class _Entry:
    builder: Builder
    defaults: Defaults


_entries: dict[str, _Entry] = {}


def register_model(
    builder: Builder | None = None,
    /,
    *,
    name: str | None = None,
    input_shape: Sequence[int] = (3, 224, 224),
    num_classes: int = 1000,
) -> Any:
    """Add your own architecture to the zoo. Use it as a decorator, with or without arguments.

    Args:
        builder: A function ``builder(data, num_classes, **options)`` that returns the symbol of the logits.
        name: The model's name. The default is the function's.
        input_shape: The model's default (channels, height, width).
        num_classes: The model's default number of classes.

    Returns:
        The builder, or without one a decorator that registers it.

    Raises:
        ZooError: If another module has registered that name.
    """

    if builder is not None and not callable(builder):
        raise ZooError(f"register_model takes a builder function. To name it, pass name={builder!r}.")
    defaults = image_shape(input_shape), num_classes

    def register(function: Builder) -> Builder:
        register_with_defaults(name or function.__name__, function, lambda _options: defaults)
        return function

    return register(builder) if builder else register


def register_with_defaults(name: str, builder: Builder, defaults: Defaults) -> None:
    # A notebook cell that runs again may replace its own builder, but no one else's.
    if name in _entries and _module_of(_entries[name].builder) != _module_of(builder):
        raise ZooError(f"A model named {name} is already registered. Pass another name=.")
    _entries[name] = _Entry(builder, defaults)


def usual_input(name: str, options: dict[str, Any]) -> ImageShape:
    return image_shape(_find(name).defaults(options)[0])


def usual_class_count(name: str, options: dict[str, Any]) -> int:
    return _find(name).defaults(options)[1]


def registered_names() -> list[str]:
    return list(_entries)


def class_count(value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ZooError(
            f"num_classes must be a whole number above 0, or 0 for a model without a head, not {value!r}."
        )
    return int(value)


def _find(name: str) -> _Entry:
    if name not in _entries:
        raise ZooError(f"There is no model named {name!r}. {suggest(str(name), _entries)}")
    return _entries[name]


def check_options(name: str, options: dict[str, Any]) -> None:
    parameters = list(inspect.signature(_find(name).builder).parameters.values())[2:]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    known = [parameter.name for parameter in parameters]
    for option in options:
        if option not in known:
            raise ZooError(f"{name} has no option {option!r}. {suggest(option, known)}")
    for parameter in parameters:
        if parameter.name not in options and parameter.default is parameter.empty:
            raise ZooError(f"{name} needs a value for its option {parameter.name!r}.")
        value = options.get(parameter.name, parameter.default)
        if isinstance(parameter.default, bool) and not isinstance(value, bool | np.bool_):
            raise ZooError(f"{name}'s option {parameter.name} is true or false, not {value!r}.")
        if parameter.name in _DROP_RATES and parameter.default == 0 and not isinstance(value, Real):
            raise ZooError(f"{name}'s option {parameter.name} is a number from 0 to below 1, not {value!r}.")


def changed_options(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Give the options that differ from the builder's defaults."""
    check_options(name, options)
    parameters = inspect.signature(_find(name).builder).parameters
    return {
        key: value
        for key, value in options.items()
        if key not in parameters or _comparable(value) != _comparable(parameters[key].default)
    }


def _comparable(value: Any) -> Any:
    """Make a config's list equal to a default's tuple."""
    return tuple(value) if isinstance(value, list) else value


def _module_of(builder: Builder) -> str | None:
    return getattr(builder, "__module__", None)


def build_symbol(name: str, shape: ImageShape, classes: int, options: dict[str, Any]) -> Symbol:
    """Build a network. ``classes`` is 0 only for one whose published weights have no classifier."""
    try:
        return _built(name, shape, classes, options)
    except RefusedError as error:
        raise ZooError(f"{error.problem} {_remedy_for(name, shape, classes, options)}") from error


def _remedy_for(name: str, shape: ImageShape, classes: int, options: dict[str, Any]) -> str:
    """Advise another input only if one is known to work."""
    others = [(shape[0], side, side) for side in _SIDES_TO_TRY if side > min(shape[1:])]
    for other in [usual_input(name, options), *others]:
        with suppress(ZooError):
            _built(name, other, classes, options)
            kind = "a larger" if other[0] == shape[0] and other[1] > shape[1] else "another"
            return f"Use {kind} input, such as {other}, or correct that layer."
    return "Larger inputs fail too, so correct that layer in the builder: check its channels and strides."


def _built(name: str, shape: ImageShape, classes: int, options: dict[str, Any]) -> Symbol:
    # A fresh NameManager numbers unnamed operators from 0, so the same call gives the same graph.
    with explained(f"{name} cannot be built for an input of {shape}", ""), mx.name.NameManager():
        symbol = _find(name).builder(mx.sym.var(INPUT, shape=(1, *shape)), classes, **options)
    if not isinstance(symbol, mx.sym.Symbol) or INPUT not in symbol.list_inputs():
        raise ZooError(f"The builder of {name} must return a symbol computed from its first argument.")
    symbol = without_input_shape(symbol)
    _check_classifier(name, symbol, shape, classes)
    return symbol


def _check_classifier(name: str, symbol: Symbol, shape: ImageShape, classes: int) -> None:
    repeated = [variable for variable, uses in Counter(symbol.list_inputs()).items() if uses > 1]
    if repeated:
        raise ZooError(f"{name} has several variables named {repeated[0]}. Give each layer its own name.")
    last = Graph(symbol).heads[0][0]
    if last.op.lower().startswith("softmax"):
        raise ZooError(f"{name} ends in {last.op}. Return the logits; the trainer adds softmax and loss.")
    outputs = array_shapes(symbol, (2, *shape))[1]
    if classes and outputs != [(2, classes)]:
        raise ZooError(
            f"For 2 images {name} gives {', '.join(map(str, outputs))}. "
            f"It must end in one output of logits, (2, {classes})."
        )
