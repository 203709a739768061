"""What must stay the same for a run to continue, and for workers to train together.

A later release may add a setting, or spell a graph differently. So a checkpoint's model is judged from
its own files by today's code, and a setting that it does not state counts as having had its default.
"""

import ast
import hashlib
import json
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from train.config.settings import Recipe
from train.objective import Objective
from zoo import Model
from zoo.card import Card, ImageShape, MeanImage
from zoo.data import Augment
from zoo.data.augment import SETTINGS
from zoo.data.augment.effects import changed_by
from zoo.data.samples import Dataset
from zoo.graph import Graph
from zoo.graph.node import Node
from zoo.runtime import Symbol

Facts = dict[str, Any]
UNSEEDED = "unseeded"
_TRIALS = 16


@dataclass(frozen=True)
class Identity:
    # What a saved model says by itself
    of_model: Facts
    # The data, the loss and the recipe. A checkpoint stores these.
    of_training: Facts

    def facts(self) -> Facts:
        return self.of_model | self.of_training

    def changes_since(self, symbol: Symbol, card: Card, of_training: Facts) -> list[str]:
        """Describe each difference from a checkpoint's model and stored facts."""
        saved = (
            _setting_facts(Augment(), Recipe())
            | {"function": None}
            | of_training
            | _model_facts(symbol, card)
        )
        return [
            f"{key}: was {saved[key]}, now {now}" for key, now in self.facts().items() if saved[key] != now
        ]


def run_identity(
    model: Model, data: Dataset, augment: Augment, recipe: Recipe, objective: Objective
) -> Identity:
    of_training = {
        "data": data.fingerprint(),
        "loss": objective.identity(),
        "function": function_fact(augment, model.input_shape),
        **_setting_facts(augment, recipe),
    }
    return Identity(_model_facts(model.symbol, model.card), of_training)


def function_fact(augment: Augment, shape: ImageShape) -> str | None:
    """Tell the user's functions apart by what they make of one picture, whatever their names and code."""
    function = augment.function
    if function is None or shape[0] not in (1, 3):
        return None
    picture = np.random.RandomState(0).randint(0, 256, (*shape[1:], shape[0])).astype(np.uint8)
    first, second = (
        b"".join(changed_by(function, picture, seed).tobytes() for seed in range(_TRIALS)) for _ in range(2)
    )
    return hashlib.sha256(first).hexdigest()[:12] if first == second else UNSEEDED


def _setting_facts(augment: Augment, recipe: Recipe) -> Facts:
    of_recipe = {one.name: getattr(recipe, one.name) for one in fields(Recipe) if one.name != "epochs"}
    return _as_stored({key: getattr(augment, key) for key in SETTINGS} | of_recipe)


def _model_facts(symbol: Symbol, card: Card) -> Facts:
    facts = {"model": f"{card.name}, graph {_graph_digest(symbol)}", "input_shape": card.input_shape}
    for name, value in vars(card.preprocess).items():
        is_image = isinstance(value, MeanImage)
        facts[f"preprocess.{name}"] = f"image {_digest(value.values)}" if is_image else value
    return _as_stored(facts)


def _graph_digest(symbol: Symbol) -> str:
    """Hash what the graph computes and how it trains, leaving out its operators' names and its notes."""
    graph = Graph(symbol)
    places = {node: place for place, node in enumerate(graph.nodes)}
    nodes = [(_meaning(node), [(places[one], slot) for one, slot in node.inputs]) for node in graph.nodes]
    heads = [(places[node], slot) for node, slot in graph.heads]
    return _digest(json.dumps([nodes, heads], sort_keys=True))


def _meaning(node: Node) -> list[Any]:
    if node.is_variable:
        return [node.name, node.multiplier("lr_mult"), node.multiplier("wd_mult")]
    return [node.op, {key: _value(text) for key, text in node.settings().items()}]


def _value(text: str) -> Any:
    """Parse a setting, so that "(3, 3)" equals "[3,3]", and "True" equals "1"."""
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
    return float(value) if isinstance(value, int) else value


def _as_stored(facts: Facts) -> Facts:
    """Turn tuples into the lists that they become in JSON."""
    return json.loads(json.dumps(facts))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
