"""The forward and backward pass on one of MXNet's devices, for the trainer and for the benchmark."""

from collections.abc import Callable, Mapping
from typing import Any

from zoo.execution import Runner, upload
from zoo.execution.buckets import Buckets, in_groups, laid_out, needing_own_memory
from zoo.execution.tuning.wide_weights import Widened
from zoo.graph import Arrays, Graph
from zoo.runtime import Context, NDArray, mx


class DeviceModel:
    """A model's tensors on one device, with the trainable weights, gradients and statistics in buckets.

    The buckets follow the order in which the backward pass fills them. Within a bucket, ``key`` sorts the
    weights by their names.
    """

    def __init__(
        self, graph: Graph, params: Arrays, wide: Widened, context: Context, key: Callable[[str], Any] = str
    ) -> None:
        self.context = context
        params = wide.widen_all(params)
        shapes = {name: values.shape for name, values in params.items()}
        trainable = dict.fromkeys(node.name for node in reversed(graph.trainable()))
        groups = in_groups(trainable, shapes, needing_own_memory(graph))
        layout = laid_out([sorted(names, key=key) for names in groups], shapes)
        self.weights, self.gradients = Buckets(layout, context), Buckets(layout, context)
        self.statistics = Buckets(laid_out([graph.symbol.list_auxiliary_states()], shapes), context)
        self.tensors = self.weights.named | self.statistics.named
        for name, values in params.items():
            if name in self.tensors:
                upload(values, context).copyto(self.tensors[name])
            else:
                self.tensors[name] = upload(values, context)
        mx.autograd.mark_variables(list(self.weights.named.values()), list(self.gradients.named.values()))
        self.tensors |= wide.views(self.tensors)

    def compile(self, compiler: Callable[[dict[str, NDArray]], Runner]) -> None:
        """Bind the graph to train, whose first output is the loss, to the tensors."""
        self._run = compiler(self.tensors)

    def forward_backward(self, inputs: Mapping[str, NDArray], factor: NDArray | None = None) -> list[NDArray]:
        """Queue the gradients of ``factor`` times the loss, and give the graph's outputs."""
        with mx.autograd.record():
            outputs = self._run(inputs)
        outputs[0].backward(factor)
        return outputs
