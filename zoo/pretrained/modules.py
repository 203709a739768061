"""What the imports from PyTorch's libraries share: building a module, and giving its import a model card."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from zoo.card import ImageShape, Preprocess, numbered, storable
from zoo.errors import ZooError
from zoo.formats.aten.importer import import_module
from zoo.formats.aten.tracing import first_line, quietly
from zoo.formats.imported import Imported, Request
from zoo.graph import array_shapes
from zoo.pretrained.loading import with_new_card


@contextmanager
def building(name: str, seed: int | None) -> Iterator[None]:
    """Explain a library's errors, and leave PyTorch's generator as it was if a seed is given."""
    try:
        with torch.random.fork_rng([], enabled=seed is not None), quietly():
            if seed is not None:
                torch.default_generator.manual_seed(seed)
            yield
    except ZooError:
        raise
    except Exception as error:
        raise ZooError(
            f"Cannot get {name}: {first_line(error)}. Check the name, the options and the connection."
        ) from error


def import_with_card(
    module: nn.Module,
    request: Request,
    name: str,
    shape: ImageShape,
    preprocess: Preprocess,
    classes: Sequence[str] | None,
    has_weights: bool,
) -> Imported:
    """Import a module. ``classes`` is empty for a backbone, and None if they have no names."""
    imported = import_module(module, shape, request, name)
    _, width, *others = array_shapes(imported.symbol, (1, *shape))[1][0]
    if classes is None or (classes and len(classes) != width):
        classes = () if others else numbered(width)
    origin: dict[str, Any] = {"format": name.partition(":")[0]}
    if request.options:
        origin["options"] = storable(request.options)
    return with_new_card(imported, preprocess, name=name, classes=classes, trained=has_weights, origin=origin)
