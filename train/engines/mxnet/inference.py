"""Inference on a GPU, through the graph and the copies that training on MXNet uses."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from train.config.settings import Settings
from train.engines.memory import advice_on_memory
from train.engines.mxnet.graphs import IMAGES
from train.objective.teacher import QueuedOutputs
from zoo import Model
from zoo.execution import hybridized, upload_all, uploader_to
from zoo.execution.passes import Target, for_inference
from zoo.graph import INPUT, Graph
from zoo.graph.normalization import normalization
from zoo.runtime import explained, mx
from zoo.runtime.devices import gpu_contexts


class MXNetInference:
    def __init__(self, model: Model, settings: Settings, preprocessed: bool) -> None:
        self._name, self._settings = model.name, settings
        target = Target(on_cpu=False, float16=settings.precision == "float16")
        symbol, params = for_inference(Graph(model.symbol, (1, *model.input_shape)), model.params, target)
        model_input = mx.sym.var(IMAGES)
        if not preprocessed:
            graph, constants = normalization(model.card, IMAGES)
            model_input, params = graph.symbol, params | constants
        (context,) = gpu_contexts(settings.gpu_ids[:1])
        with self._explained():
            self._run = hybridized(symbol(**{INPUT: model_input}), upload_all(params, context))
        self._upload = uploader_to(context)

    def __call__(self, images: NDArray[Any]) -> QueuedOutputs:
        with self._explained():
            (outputs,) = self._run({IMAGES: self._upload(images)})

        def fetch() -> NDArray[np.float32]:
            with self._explained():
                return outputs.asnumpy()

        return fetch

    def _explained(self) -> AbstractContextManager[None]:
        remedy = "`python -m zoo doctor` checks the installation."
        return explained(f"Running {self._name} failed", remedy, advice_on_memory(self._settings))
