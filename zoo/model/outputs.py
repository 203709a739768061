"""Gives a model other outputs than its logits: its embedding, its stages, or also its novelty."""

from collections.abc import Sequence
from enum import Enum, auto

from zoo.card import Card
from zoo.errors import ZooError
from zoo.graph import INPUT, Arrays, Graph
from zoo.graph.embedding import embedding_of
from zoo.graph.novelty import novelty_of
from zoo.graph.structure import Structure
from zoo.model.folder import Stored
from zoo.runtime import Symbol, mx
from zoo.scoring.novelty import summary_in


class Output(Enum):
    """What a model can give besides a named layer."""

    OWN = auto()
    EMBEDDING = auto()


def symbol_for(symbol: Symbol, card: Card, outputs: Sequence[Output | str]) -> Symbol:
    """Give a graph with these outputs. A text is the name of a layer."""
    graph = Graph(symbol)

    def one(output: Output | str) -> Symbol:
        if output is Output.OWN:
            return symbol
        if output is Output.EMBEDDING:
            return embedding_of(symbol, card)
        return graph.output(graph.layer(output))

    return mx.sym.Group(list(map(one, outputs)))


def ending_in_embedding(model: Stored) -> Stored:
    return _ending_in(embedding_of(model.symbol, model.card), model.arrays, model.card.with_outputs(()))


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
    novelty, constants = novelty_of(embedding_of(symbol, card), summary_in(card))
    return Stored(mx.sym.Group([symbol, novelty]), weights | constants, card)


def _ending_in(symbol: Symbol, weights: Arrays, card: Card) -> Stored:
    return Stored(symbol, {name: weights[name] for name in symbol.list_inputs() if name != INPUT}, card)
