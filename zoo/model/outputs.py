"""Gives a model other outputs than its logits: its embedding, its stages, or also its novelty."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from zoo.card import Card
from zoo.errors import ZooError
from zoo.graph import INPUT, Arrays, Graph
from zoo.graph.embedding import embedding_of
from zoo.graph.novelty import features_for_novelty, novelty_of
from zoo.graph.structure import Structure
from zoo.model.folder import Stored
from zoo.runtime import Symbol, mx
from zoo.scoring.novelty import summary_in


class Output(Enum):
    """What a model can give besides a named layer."""

    OWN = auto()
    EMBEDDING = auto()


class ForNovelty(NamedTuple):
    """The features that novelty is scored on: the embedding, and the pooled output of the layer, if any."""

    layer: str | None


# A text is the name of a layer.
Wanted = Output | ForNovelty | str


def symbol_for(symbol: Symbol, card: Card, outputs: Sequence[Wanted]) -> Symbol:
    """Give a graph with these outputs."""
    graph = Graph(symbol)

    def one(output: Wanted) -> Symbol:
        if output is Output.OWN:
            return symbol
        if output is Output.EMBEDDING:
            return embedding_of(symbol, card)
        if isinstance(output, ForNovelty):
            return features_for_novelty(symbol, card, output.layer)
        return graph.output(graph.layer(output))

    return mx.sym.Group(list(map(one, outputs)))


def ending_in_embedding(model: Stored) -> Stored:
    return _ending_in(embedding_of(model.symbol, model.card), model.arrays, model.card.with_outputs(()))


def ending_in_features_for_novelty(model: Stored, layer: str | None) -> Stored:
    features = features_for_novelty(model.symbol, model.card, layer)
    return _ending_in(features, model.arrays, model.card.with_outputs(()))


def with_stages(model: Stored) -> Stored:
    """End a model in its feature map at each stride, all in NCHW."""
    structure = Structure(model.symbol, model.card.input_shape)
    stages = structure.stages(model.card.origin)
    if not stages:
        raise ZooError(f"{model.card.name} has no feature maps. Leave stages out.")
    outputs = structure.graph.outputs()
    maps = [stage.in_nchw(outputs[stage.node][0]) for stage in stages]
    return _ending_in(mx.sym.Group(maps), model.arrays, model.card.with_outputs(()))


def with_novelty(model: Stored) -> Stored:
    """Add each image's novelty as a second output."""
    symbol, weights, card = model
    if not card.classes:
        raise ZooError(f"{card.name} has no head. Export the classifier with its novelty instead.")
    summary = summary_in(card)
    novelty, constants = novelty_of(features_for_novelty(symbol, card, summary.layer), summary)
    return Stored(mx.sym.Group([symbol, novelty]), weights | constants, card)


def _ending_in(symbol: Symbol, weights: Arrays, card: Card) -> Stored:
    return Stored(symbol, {name: weights[name] for name in symbol.list_inputs() if name != INPUT}, card)
