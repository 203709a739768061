"""Inference through the network and the copies that training on PyTorch uses."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from train.config.settings import Settings
from train.engines.memory import advice_on_memory
from train.engines.torch.network import Network
from train.objective.teacher import QueuedOutputs
from zoo import Model
from zoo.runtime.pytorch import Device, explained


class TorchInference:
    def __init__(self, model: Model, settings: Settings, preprocessed: bool) -> None:
        self._card, self._settings, self._preprocessed = model.card, settings, preprocessed
        with self._explained():
            self._device = Device(*settings.gpu_ids[:1])
            self._network = Network(model, preprocessed, settings.precision).to(self._device.torch).eval()

    def __call__(self, images: NDArray[Any]) -> QueuedOutputs:
        with self._explained(), torch.no_grad():
            download = self._device.download(self._network(self._at_own_size(self._device.upload(images))))

        def fetch() -> NDArray[np.float32]:
            with self._explained():
                return download()

        return fetch

    def _at_own_size(self, images: Tensor) -> Tensor:
        """With ``antialias``, PyTorch's filters are Pillow's."""
        size = self._card.input_shape[1:]
        if self._preprocessed or images.shape[1:3] == size:
            return images
        planes = images.permute(0, 3, 1, 2).float()
        planes = functional.interpolate(
            planes, size, mode=self._card.preprocess.interpolation, antialias=True
        )
        return planes.clamp(0, 255).permute(0, 2, 3, 1)

    def _explained(self) -> AbstractContextManager[None]:
        return explained(f"Running {self._card.name} failed", advice_on_memory(self._settings))
