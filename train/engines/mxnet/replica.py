"""One device's copy of the weights, gradients and optimizer state."""

import numpy as np

from train.config.settings import Recipe
from train.engines.base import Outputs
from train.engines.mxnet import graphs
from train.engines.mxnet.optimizers import MXNetOptimizer
from train.engines.updating import rule_for
from zoo.data import Batch
from zoo.execution import node_by_node, upload, uploader_to
from zoo.execution.training import DeviceModel
from zoo.execution.tuning.wide_weights import Widened
from zoo.graph import Arrays, Graph
from zoo.runtime import Context, NDArray, Symbol, mx


class MXNetReplica(DeviceModel):
    def __init__(self, graph: Graph, params: Arrays, wide: Widened, context: Context, recipe: Recipe) -> None:
        rules = {node.name: rule_for(recipe, node, params[node.name].ndim) for node in graph.trainable()}
        # Weights of one rule are neighbours in their bucket, so that one call updates them.
        super().__init__(graph, params, wide, context, key=rules.__getitem__)
        self.optimizer = MXNetOptimizer(recipe, self, rules)
        self.optimizer_state = self.optimizer.state
        # The running statistics that MXNet does not update by itself
        self.skipped_statistics: list[graphs.RunningStatistic] = []
        self._upload = uploader_to(context)

    def inputs(self, batch: Batch) -> dict[str, NDArray]:
        return {graphs.IMAGES: self._upload(batch.images), graphs.LABELS: self._upload(batch.labels)}

    def compute_gradients(self, passes: list[Batch], factor: NDArray | None) -> list[Outputs]:
        """Queue the gradients of ``factor`` times the summed loss. Returns each pass's logits and loss."""
        if not passes:  # A dummy sample would reach the BatchNorm statistics.
            for gradient in self.gradients.flat:
                gradient[:] = 0
            return []
        if factor is not None:
            factor = factor.as_in_context(self.context)
        outputs = [self._pass(passes[0], factor)]
        if len(passes) == 1:
            return outputs
        sums = [gradient.copy() for gradient in self.gradients.flat]
        for batch in passes[1:]:
            outputs.append(self._pass(batch, factor))
            for total, gradient in zip(sums, self.gradients.flat, strict=True):
                mx.nd.elemwise_add(total, gradient, out=gradient if batch is passes[-1] else total)
        return outputs

    def first_non_finite(self, logits: Symbol, batch: Batch) -> tuple[str, str | None] | None:
        """Name the first node whose output is not finite, and its first weight that is not either."""
        variables = {**self.tensors, graphs.IMAGES: upload(batch.images, self.context)}
        weights = set(logits.list_arguments())
        with mx.autograd.train_mode():
            for node, outputs in node_by_node(Graph(logits), variables):
                if node.is_variable or _is_finite(outputs[0]):
                    continue
                own = [one.name for one, _ in node.inputs if one.is_variable and one.name in weights]
                return node.name, next((name for name in own if not _is_finite(variables[name])), None)
        return None

    def _pass(self, batch: Batch, factor: NDArray | None) -> Outputs:
        loss, logits, *of_batch = self.forward_backward(self.inputs(batch), factor)
        for statistic, value in zip(self.skipped_statistics, of_batch, strict=True):
            running = self.tensors[statistic.name]
            # running += (1 - momentum) * (value - running), in one operator
            mx.nd.sgd_update(running, value, lr=statistic.momentum - 1, wd=-1, out=running)
        return logits.asnumpy, loss.asnumpy


def _is_finite(tensor: NDArray) -> bool:
    return bool(np.isfinite(tensor.asnumpy()).all())
