"""Runs a quantised ONNX graph, for which there is no symbol, on the CPU."""

from typing import Any

from zoo.backends import Runner
from zoo.formats.onnx.running import Session
from zoo.graph import INPUT


def prepare(model: Any) -> Runner:
    """Set up one of the zoo's exports. Any preprocessing that it holds is passed over."""
    has_preprocessing = model.graph.input[0].name != INPUT
    session = Session(model, [model.graph.output[0].name], INPUT) if has_preprocessing else Session(model)
    return lambda batch: session.run(batch)[0]
