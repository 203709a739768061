"""What the engine runs: a model's symbol, with preprocessing before it and the loss after."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from train.objective import Loss, Objective
from zoo import Model
from zoo.formats.torch.module import SymbolModule
from zoo.graph import Shape
from zoo.runtime import mx

SummedLoss = Callable[[Tensor, Tensor], Tensor]
_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class Network(nn.Module):
    """From a loader's batch to float32 logits."""

    mean: Tensor
    scale: Tensor

    def __init__(self, model: Model, preprocessed: bool, precision: str) -> None:
        super().__init__()
        self.model = model.to_torch()
        for weight in self.model.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.to(memory_format=torch.channels_last)
        self._preprocessed, self._is_bgr = preprocessed, model.preprocess.channel_order == "bgr"
        self._type = _TYPES.get(precision)
        mean, std = model.preprocess.mean_and_std()
        self._has_mean = bool(mean.any())
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("scale", torch.tensor(1 / std))

    def forward(self, images: Tensor, watch: Callable[[int, Tensor], None] | None = None) -> Tensor:
        if self._preprocessed:
            x = images.contiguous(memory_format=torch.channels_last)
        else:  # The loader's NHWC is channels-last already.
            x = (images.flip(3) if self._is_bgr else images).permute(0, 3, 1, 2)
            x = x.float().sub_(self.mean).mul_(self.scale) if self._has_mean else x.float().mul_(self.scale)
        if not self._type:
            return self.model.run((x,), watch)
        with torch.autocast(x.device.type, self._type):
            return self.model.run((x,), watch).float()


def summed(loss: Loss, label_shape: Shape, objective: Objective, device: torch.device) -> SummedLoss:
    """Translate one of the objective's losses."""
    symbol = loss(mx.sym.var("logits"), mx.sym.var("labels"))
    shapes = {"logits": (2, objective.classes), "labels": (2, *label_shape)}
    module = SymbolModule(symbol, objective.constants(), shapes).to(device)
    return lambda logits, labels: module.run((logits, labels.float()), None).sum()
