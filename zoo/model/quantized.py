"""An INT8 file as a model that predicts and evaluates, so that users can score what they ship."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from zoo.backends.placement import FASTEST, FLOAT32, Placement
from zoo.backends.runner import Runner
from zoo.card import Card
from zoo.errors import ZooError
from zoo.formats.imported import Program
from zoo.model import Model
from zoo.model.migration import upgraded_int8
from zoo.model.outputs import Output, Wanted


class QuantizedModel(Model):
    """It runs in onnxruntime or in LiteRT, and has neither a symbol nor weights."""

    def __init__(self, program: Program, card: Card) -> None:
        self.card, self._program = upgraded_int8(card), program
        self._run = program.set_up()

    def __reduce__(self) -> tuple[type, tuple[Program, Card]]:
        return QuantizedModel, (self._program, self.card)

    def __repr__(self) -> str:
        return f"<Model {self.name}: {'x'.join(map(str, self.input_shape))} -> {len(self.classes)}, INT8>"

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("symbol", "_watched"):
            raise self._only_runs()
        raise AttributeError(f"A model has no attribute {name!r}.")

    def to(self, device: str, precision: str = FLOAT32) -> Model:
        if device not in (FASTEST, self._program.runtime):
            raise ZooError(
                f"{self.name} is INT8, which runs on the device 'cpu' alone. Leave {device!r} out."
            )
        if precision not in (FLOAT32, "auto"):
            raise ZooError(f"{self.name} is INT8, and cannot run in {precision}. Leave the precision out.")
        return self

    def _settle(self, batch: NDArray[np.float32]) -> Placement:
        return Placement(self._program.runtime, precision="int8")

    def _runner(self, outputs: Sequence[Wanted]) -> Runner:
        if list(outputs) != [Output.OWN]:
            raise self._only_runs()
        return self._forward

    def _explainer_if_any(self) -> None:
        return None

    def _forward(self, batch: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        if batch.shape[1:] != self.input_shape:
            raise ZooError(
                f"{self.name} was exported for {self.input_shape}, not {batch.shape[1:]}. Resize the batch."
            )
        return [self._run(batch)]

    def _only_runs(self) -> ZooError:
        return ZooError(
            f"This {self.name} is INT8, so it only predicts and evaluates. Use the float model for that."
        )
