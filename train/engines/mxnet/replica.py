"""One device's copy of the weights, gradients and optimizer state."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from train.config.settings import Recipe
from train.engines.mxnet import graphs
from train.engines.mxnet.buckets import Buckets, Layout, in_groups, laid_out
from train.engines.mxnet.optimizers import Optimizer, Parameters
from train.engines.recipe import Rule, rule_for
from zoo.data import Batch
from zoo.execution import Runner, node_by_node, upload, uploader_to
from zoo.execution.tuning.wide_arrays import Widened
from zoo.graph import Arrays, Graph
from zoo.graph.node import Node
from zoo.runtime import Context, NDArray, Symbol, mx

Compiler = Callable[[dict[str, NDArray]], Runner]


@dataclass(frozen=True)
class Plan:
    """What all replicas have in common."""

    recipe: Recipe
    arrays: Arrays
    wide: Widened
    # The order in which their gradients become ready
    trainable: list[Node]
    # Those of them that need a bucket to themselves
    alone: set[str]
    statistics: list[str]
    # Those of the statistics that the engine must update itself
    skipped_statistics: list[graphs.RunningStatistic]
    compile_graph: Compiler

    def rules(self) -> dict[str, Rule]:
        return {one.name: rule_for(self.recipe, one, self.arrays[one.name].ndim) for one in self.trainable}

    def layouts(self) -> tuple[Layout, Layout]:
        """Place the trainable arrays and the statistics. In a bucket, arrays of one rule are neighbours."""
        shapes = {name: array.shape for name, array in self.arrays.items()}
        rules = self.rules()
        groups = [sorted(names, key=rules.__getitem__) for names in in_groups(rules, shapes, self.alone)]
        return laid_out(groups, shapes), laid_out([self.statistics], shapes)


class Replica:
    def __init__(self, context: Context, plan: Plan) -> None:
        self.context, self._statistics = context, plan.skipped_statistics
        self._upload = uploader_to(context)
        layout, statistics_layout = plan.layouts()
        weights, self.gradients = Buckets(layout, context), Buckets(layout, context)
        statistics = Buckets(statistics_layout, context)
        # The arrays that a step changes, other than the optimizer's
        self.buckets = [weights, statistics]
        in_buckets = weights.named | statistics.named
        self.arrays: dict[str, NDArray] = {}
        for name, values in plan.arrays.items():
            array = upload(values, context)
            self.arrays[name] = array.copyto(in_buckets[name]) if name in in_buckets else array
        mx.autograd.mark_variables(list(weights.named.values()), list(self.gradients.named.values()))
        rules = plan.rules()
        in_order = {name: rules[name] for name in layout}
        self.parameters = Parameters(context, layout, in_order, weights, self.gradients)
        self.optimizer = Optimizer(plan.recipe, self.parameters)
        self.arrays |= plan.wide.views(self.arrays)
        self.compile(plan.compile_graph)

    def compile(self, compile_graph: Compiler) -> None:
        self._run = compile_graph(self.arrays)

    def inputs(self, batch: Batch) -> dict[str, NDArray]:
        return {graphs.IMAGES: self._upload(batch.images), graphs.LABELS: self._upload(batch.labels)}

    def compute_gradients(self, passes: list[Batch], factor: NDArray | None) -> list[tuple[NDArray, NDArray]]:
        """Queue the gradients of ``factor`` times the summed loss. Returns each pass's loss and logits."""
        outputs, sums = [], list[NDArray]()
        for number, batch in enumerate(passes, 1):
            outputs.append(self._pass(batch, factor))
            if len(passes) > 1 and number == 1:
                sums = [gradient.copy() for gradient in self.gradients.flat]
            elif number > 1:
                for total, gradient in zip(sums, self.gradients.flat, strict=True):
                    mx.nd.elemwise_add(total, gradient, out=gradient if number == len(passes) else total)
        if not passes:  # A dummy sample would reach the BatchNorm statistics.
            for gradient in self.gradients.flat:
                gradient[:] = 0
        return outputs

    def first_non_finite(self, logits: Symbol, batch: Batch) -> tuple[str, str | None] | None:
        """Name the first node whose output is not finite, and its first weight that is not either."""
        variables = {**self.arrays, graphs.IMAGES: upload(batch.images, self.context)}
        statistics = set(logits.list_auxiliary_states())
        with mx.autograd.train_mode():
            for node, outputs in node_by_node(Graph(logits), variables):
                if not node.is_variable and not _is_finite(outputs[0]):
                    own = [
                        one.name for one, _ in node.inputs if one.is_variable and one.name not in statistics
                    ]
                    return node.name, next((name for name in own if not _is_finite(variables[name])), None)
        return None

    def _pass(self, batch: Batch, factor: NDArray | None) -> tuple[NDArray, NDArray]:
        inputs = self.inputs(batch)
        with mx.autograd.record():
            loss, logits, *of_batch = self._run(inputs)
        loss.backward(None if factor is None else factor.as_in_context(self.context))
        for statistic, value in zip(self._statistics, of_batch, strict=True):
            running = self.arrays[statistic.name]
            # running += (1 - momentum) * (value - running), in one operator
            mx.nd.sgd_update(running, value, lr=statistic.momentum - 1, wd=-1, out=running)
        return loss, logits


def on_device(arrays: Arrays, context: Context) -> dict[str, NDArray]:
    return {name: upload(array, context) for name, array in arrays.items()}


def _is_finite(array: NDArray) -> bool:
    return bool(np.isfinite(array.asnumpy()).all())
