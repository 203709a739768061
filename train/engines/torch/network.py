"""What the engine runs: a model's symbol, with preprocessing before it and the loss after."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from train.objective import Loss, Objective
from zoo import Model
from zoo.formats.torch.module import SymbolModule
from zoo.graph import Graph, Shape
from zoo.graph.normalization import normalization
from zoo.runtime import mx

SummedLoss = Callable[[Tensor, Tensor], Tensor]
_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
# PyTorch has one call for these, which spares a small model a tenth of its step.
_CROSS_ENTROPY = [("log_softmax", {}), ("pick", {"keepdims": "True"}), ("negative", {})]


class Network(nn.Module):
    """From a loader's batch to float32 logits."""

    def __init__(self, model: Model, preprocessed: bool, precision: str) -> None:
        super().__init__()
        self.model = SymbolModule(Graph(model.symbol, (2, *model.input_shape)), model.params).eval()
        for weight in self.model.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.to(memory_format=torch.channels_last)
        self.normalize = None if preprocessed else SymbolModule(*normalization(model.card, "images"))
        self._type = _TYPES.get(precision)

    def forward(self, images: Tensor, watch: Callable[[int, Tensor], None] | None = None) -> Tensor:
        if self.normalize:
            images = self.normalize.run((images,), None)[0]
        x = images.contiguous(memory_format=torch.channels_last)  # The loader's NHWC is that already.
        if not self._type:
            return self.model.run((x,), watch)[0]
        with torch.autocast(x.device.type, self._type):
            return self.model.run((x,), watch)[0].float()


def summed(loss: Loss, label_shape: Shape, objective: Objective, device: torch.device) -> SummedLoss:
    """Translate one of the objective's losses into a function that sums it over a batch."""
    symbol = loss(mx.sym.var("logits"), mx.sym.var("labels"))
    graph = Graph(symbol, {"logits": (2, objective.classes), "labels": (2, *label_shape)})
    if [(node.op, node.settings()) for node in graph.operators] == _CROSS_ENTROPY:
        return lambda logits, labels: functional.cross_entropy(logits, labels.long(), reduction="sum")
    module = SymbolModule(graph, objective.constants()).to(device)
    return lambda logits, labels: module.run((logits, labels.float()), None)[0].sum()
