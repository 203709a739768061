"""A model's class names, from the forms in which people hold them."""

import logging
import os
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from zoo.card.class_names import listed, read_class_names
from zoo.errors import ZooError
from zoo.formats import limits
from zoo.formats.files import model_file
from zoo.system.storage import PathLike

log = logging.getLogger(__name__)


def class_names_from(given: Any, count: int) -> list[str]:
    """List the names in the order of the outputs, of which there are ``count``."""
    if isinstance(given, str | os.PathLike):
        return _from_file(given, count)
    if isinstance(given, Mapping):
        return _from_mapping(given)
    if isinstance(given, set | frozenset):
        raise ZooError("A set of classes has no order. Pass a list, in the order of the model's outputs.")
    if not isinstance(given, Iterable) or isinstance(given, bytes):
        raise ZooError(
            f"classes takes a list of names or a file, not {given!r}. For a count, use num_classes."
        )
    return [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in given]


def _from_file(given: PathLike, count: int) -> list[str]:
    path = model_file(given, limits.DEFINITION_BYTES)
    names = list(read_class_names(path))
    is_darknets_imagenet = (count, len(names)) == (1000, 21_842)  # Its first 1,000 are the usual classes.
    if len(names) != count and not is_darknets_imagenet:
        raise ZooError(
            f"{path} has {len(names):,} names and the model {count:,} classes. List one on each line."
        )
    return names[:count]


def _from_mapping(given: Mapping[Any, Any]) -> list[str]:
    """Read {number: name}, also as JSON has it, or {name: number}, as torchvision's class_to_idx."""
    has_numbers_last = all(isinstance(value, Integral) for value in given.values())
    if has_numbers_last and not all(isinstance(key, Integral) for key in given):
        pairs = [(int(number), name) for name, number in given.items()]
    elif all(str(key).isdecimal() for key in given):
        pairs = [(int(number), name) for number, name in given.items()]
    else:
        log.warning("The dict of classes holds no class numbers, so its keys are taken in their order.")
        pairs = list(enumerate(given))
    names = dict(pairs)
    if sorted(names) != list(range(len(pairs))):
        numbers = sorted(number for number, _ in pairs)
        raise ZooError(f"The classes are numbered {listed(numbers)}. Number them from 0, each once.")
    # Keras's imagenet_class_index.json has the synset and then the name.
    return [
        str(name[-1] if isinstance(name, list | tuple) and name else name)
        for _, name in sorted(names.items())
    ]
