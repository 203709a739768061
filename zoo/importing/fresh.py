"""Turns one of the zoo's builders into a Model."""

from collections.abc import Sequence
from typing import Any

from zoo.builders.initialize import initial_arrays
from zoo.builders.registry import build_symbol, check_options, class_count, usual_class_count, usual_input
from zoo.card import Card, Preprocess, image_shape, numbered, storable
from zoo.graph.heads import find_heads
from zoo.model import Model


def build_model(
    name: str,
    *,
    num_classes: int | None = None,
    input_shape: Sequence[int] | None = None,
    seed: int | None = None,
    **options: Any,
) -> Model:
    """Build a model with fresh weights. ``options`` go to its builder; ``seed`` seeds MXNet first."""
    check_options(name, options)
    count = class_count(usual_class_count(name, options) if num_classes is None else num_classes)
    shape = usual_input(name, options) if input_shape is None else image_shape(input_shape)
    symbol = build_symbol(name, shape, count, options)
    card = Card(
        name=name,
        input_shape=shape,
        classes=numbered(count),
        heads=find_heads(symbol, shape),
        preprocess=Preprocess.usual(shape),
        origin={"builder": name, "options": storable(options)},
    )
    return Model(symbol, initial_arrays(symbol, shape, seed), card)
