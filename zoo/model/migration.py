"""Gives a model card of versions 1 to 3 the facts that version 4 stores."""

from dataclasses import replace

import numpy as np

from zoo.card import Card
from zoo.card.class_names import are_just_numbers
from zoo.graph import Arrays, Graph
from zoo.graph.heads import ends_in_embedding, find_heads
from zoo.runtime import Symbol


def upgraded(card: Card, symbol: Symbol, weights: Arrays) -> Card:
    """Work out an older model card's head, licence and whether it is trained. A newer one stays as it is."""
    if card.trained is not None:
        return card
    came_with_weights = card.origin.get("weights") or "pretrained" in card.origin
    # Those releases numbered an embedding's values as classes. Without a head, a new one goes on top of it.
    has_head = card.classes and not (are_just_numbers(card.classes) and ends_in_embedding(symbol))
    return replace(
        _with_licence(card),
        heads=find_heads(symbol, card.input_shape) if has_head else (),
        trained=bool(came_with_weights) or _show_training(symbol, weights),
    )


def upgraded_int8(card: Card) -> Card:
    """Do the same for an INT8 export, which has no head to train."""
    if card.trained is not None:
        return card
    return replace(_with_licence(card), trained=True)


def _with_licence(card: Card) -> Card:
    origin = {key: value for key, value in card.origin.items() if key not in ("weights", "licence")}
    return replace(card, licence=card.origin.get("licence"), origin=origin)


def has_moved_statistics(symbol: Symbol, weights: Arrays) -> bool:
    """Say whether a BatchNorm has seen data. Its running variance starts at one."""
    layers = (node for node in Graph(symbol).operators if node.op == "BatchNorm")
    return any(np.any(weights.get(layer.input(4).name, 1) != 1) for layer in layers)


def _show_training(symbol: Symbol, weights: Arrays) -> bool:
    """Tell by the weights, since those releases did not note a training run in the model card."""
    if symbol.list_auxiliary_states():
        return has_moved_statistics(symbol, weights)
    # A builder starts each bias and each scale at one value.
    return any(np.ptp(vector) > 0 for vector in weights.values() if vector.ndim == 1)
