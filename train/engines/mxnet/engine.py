"""Data-parallel training on MXNet: the same steps for one CPU, several CPU contexts, or GPUs."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray as Array

from train.config.settings import Settings
from train.engines import Evaluator, Forward, OperatorTime, Queued, split
from train.engines.base import EngineBase, QueuedNorms, describe_layer
from train.engines.memory import advice_on_memory
from train.engines.mxnet import graphs, profiling
from train.engines.mxnet.buckets import needing_own_memory
from train.engines.mxnet.replica import Compiler, Plan, Replica, on_device
from train.engines.mxnet.summing import GradientSum
from train.engines.mxnet.updating import Updater
from train.engines.recipe import Update
from train.objective import Objective
from zoo import Model
from zoo.card import ImageShape
from zoo.cluster.team import ALONE, Team
from zoo.data import Batch
from zoo.execution import hybridized, imperative
from zoo.execution.passes import Target, for_inference, for_training
from zoo.graph import INPUT, Arrays, Graph
from zoo.graph.normalization import normalization
from zoo.runtime import Context, NDArray, Symbol, explained, mx
from zoo.runtime.devices import gpu_contexts, onednn_block, threads_for
from zoo.runtime.threads import cpu_contexts, dismiss_idle_threads
from zoo.system.text import counted


class MXNetEngine(EngineBase):
    _replicas: list[Replica]

    def __init__(
        self, model: Model, settings: Settings, preprocessed: bool, objective: Objective, team: Team = ALONE
    ) -> None:
        super().__init__(model, settings, objective, team)
        self._threads = settings.threads or threads_for(self._work_of_a_pass, settings.devices)
        self._compile = partial(hybridized, bulk=not settings.profile) if settings.hybridize else imperative
        # Without hybridize, the layers stay as they were written, so that an error points at one of them.
        self._is_tuned = self._on_cpu and settings.hybridize
        self._normalizes = self._is_tuned and not preprocessed  # NumPy is three times as fast as MXNet.
        self._input, self._constants = mx.sym.var(graphs.IMAGES), objective.constants()
        if not preprocessed and not self._normalizes:
            graph, arrays = normalization(model.card, graphs.IMAGES)
            self._input, self._constants = graph.symbol, self._constants | arrays
        block = min(team.gather(onednn_block() if self._is_tuned else 0))  # All need arrays of one shape.
        self._target = Target(self._on_cpu, self._float16, block)
        # Reseeding takes a millisecond on the CPU, and would stall a GPU's queue.
        self._reseed_each_step = self._on_cpu and graphs.draws_random_numbers(self._graph)
        self._seeded, self._advice = False, advice_on_memory(settings)
        # Building a model, and copying a large array in or out, each start threads of their own.
        self._has_idle_threads = self._on_cpu
        with self._explained("Setting up the devices"):
            self._replicas = self._create_replicas()
            self._sum = GradientSum([replica.gradients.flat for replica in self._replicas], settings, team)
            self._updater = Updater(self._replicas, settings)
            self._average = self._updater.average

    def describe(self) -> str:
        count = len(self._replicas)
        if self._on_cpu:
            devices = f"{count} CPU replicas of" if count > 1 else "the CPU with"
            devices += f" {counted(self._threads, 'thread')}"
        else:
            devices = f"GPU {', '.join(map(str, self._settings.gpu_ids))}"
        mode = "hybridized" if self._settings.hybridize else "imperative"
        if self._float16:
            mode += ", float16"
        store = f", kvstore {' and '.join(self._sum.stores)}" if self._sum.stores else ""
        return f"MXNet {mx.__version__}, {mode}, on {devices}{store}"

    def compute_gradients(self, batch: Batch, step: int, total: int) -> Forward:
        self._follow_size(batch)
        self._seed(step)
        self._dismiss_idle_threads()
        with self._explained(f"Step {step + 1}"):
            factor = None
            if self._float16:
                if_passed, if_overflowed = self._possible_scales()
                factor = self._updater.choose(if_passed / total, if_overflowed / total)
                self._updater.remember()
            work = zip(self._replicas, self._passes(batch), strict=True)
            outputs = [one for replica, passes in work for one in replica.compute_gradients(passes, factor)]
            self._sum.queue()
            logits, loss = self._fetch_outputs(outputs)
        self._settle()
        return Forward(step, logits, loss, rescale=1 / (self._scale.value if self._float16 else total))

    def first_non_finite(self, batch: Batch, step: int) -> str | None:
        self._seed(step)
        with self._explained("The search for the layer that diverged"):
            logits = self._from_images(self._unfused)
            work = zip(self._replicas, self._passes(batch), strict=True)
            found = (replica.first_non_finite(logits, one) for replica, passes in work for one in passes)
            piece, array = next(filter(None, found), (None, None))
        if not piece:
            return None
        # The passes name what they make after the layer that it stands for.
        layers = [node for node in self._graph.operators if piece.startswith(node.name)]
        layer = max(layers, key=lambda node: len(node.name), default=self._graph.operators[0])
        own = [one.name for one, _ in layer.inputs if array and array.startswith(one.name)]
        return describe_layer(layer, own[0] if own else None)

    def evaluator(self, weights: Arrays) -> Evaluator:
        self._dismiss_idle_threads()
        model, contexts = self._model, [replica.context for replica in self._replicas]
        symbol, arrays = for_inference(Graph(model.symbol, (1, *model.input_shape)), weights, self._target)
        symbol = graphs.with_loss(self._from_images(symbol), self._objective.validation_loss)
        arrays |= self._constants
        runners = [self._compile(symbol, on_device(arrays, context)) for context in contexts]

        def fetch(outputs: list[Any]) -> tuple[Array[np.float32], float]:
            with self._explained("Validation"):
                return self._fetch_outputs(outputs)

        def evaluate(batch: Batch) -> Queued:
            with self._explained("Validation"):
                work = zip(runners, self._replicas, self._passes(batch), strict=True)
                outputs = [run(replica.inputs(one)) for run, replica, passes in work for one in passes]
            return partial(fetch, outputs)

        return evaluate

    def gradients(self, forward: Forward) -> Arrays:
        factor = forward.rescale / self._updater.latest_clip()
        gradients = self._replicas[0].gradients.named
        return {name: self._wide.narrow(name, self._fetch(one)) * factor for name, one in gradients.items()}

    def weights(self) -> Arrays:
        return {name: self._wide.narrow(name, array) for name, array in super().weights().items()}

    def state(self) -> Arrays:
        return {key: self._wide.narrow(_parameter(key), array) for key, array in super().state().items()}

    def load_state(self, state: Arrays) -> None:
        super().load_state({key: self._wide.widen(_parameter(key), array) for key, array in state.items()})

    def start_profile(self) -> None:
        profiling.start()

    def end_profile(self) -> list[OperatorTime]:
        return profiling.end()

    def _fetch_outputs(self, outputs: list[tuple[NDArray, NDArray]]) -> tuple[Array[np.float32], float]:
        """Wait for each pass's loss and logits, and join them."""
        logits = [one.asnumpy() for _, one in outputs] or [np.empty((0, self._objective.classes), np.float32)]
        return np.concatenate(logits), sum(loss.asnumpy().item() for loss, _ in outputs)

    def _fetch(self, array: NDArray) -> Array[np.float32]:
        self._has_idle_threads = self._on_cpu
        return array.asnumpy()

    def _assign(self, array: NDArray, values: Array[np.float32]) -> None:
        array[:] = values

    def _queue_update(self, update: Update) -> QueuedNorms | None:
        return self._updater.queue(update)

    def _drain(self) -> None:
        with self._explained("A step"):
            mx.nd.waitall()

    def _from_images(self, symbol: Symbol) -> Symbol:
        """Have a form of the model's symbol read what the loader gives."""
        return symbol(**{INPUT: self._input})

    def _create_replicas(self) -> list[Replica]:
        model, settings = self._model, self._settings
        contexts = (
            cpu_contexts(settings.cpu_replicas, self._threads)
            if self._on_cpu
            else gpu_contexts(settings.gpu_ids)
        )
        statistics, compiled = self._training_graph(model.input_shape, contexts[0])
        arrays = self._wide.arrays(model.params) | self._constants
        plan = Plan(
            settings,
            arrays,
            self._wide,
            self._trainable,
            needing_own_memory(self._graph),
            self._statistics,
            statistics,
            compiled,
        )
        return [Replica(context, plan) for context in contexts]

    def _training_graph(
        self, shape: ImageShape, context: Context
    ) -> tuple[list[graphs.RunningStatistic], Compiler]:
        model, batch_shape = self._model, (self._samples_of_a_pass, *shape)
        symbol, self._unfused, self._wide = for_training(
            model.symbol, model.params, batch_shape, self._target, context
        )
        logits = self._from_images(symbol)
        learning = {one.name for one in Graph(self._unfused).trainable()}
        statistics = graphs.statistics_that_backward_skips(logits, learning) if self._on_cpu else []
        return statistics, partial(self._compile, graphs.with_loss(logits, self._objective.loss, statistics))

    def _prepare_for(self, shape: ImageShape) -> None:
        _, compiled = self._training_graph(shape, self._replicas[0].context)
        for replica in self._replicas:
            replica.compile(compiled)

    def _passes(self, batch: Batch) -> list[list[Batch]]:
        """Split a batch over the replicas, and each part into its passes."""
        if self._normalizes and len(batch.labels):
            batch = Batch(self._model.preprocess.normalize(batch.images), batch.labels)
        parts = split(batch, len(self._replicas))
        passes = [split(part, self._settings.accumulate) for part in parts]
        return passes + [[]] * (len(self._replicas) - len(parts))

    def _dismiss_idle_threads(self) -> None:
        if self._has_idle_threads:
            dismiss_idle_threads()
            self._has_idle_threads = False

    def _seed(self, step: int) -> None:
        if self._reseed_each_step or not self._seeded:
            mx.random.seed(self._seed_for(step))
            self._seeded = True

    def _explained(self, what: str) -> AbstractContextManager[None]:
        return explained(f"{what} failed", "hybridize=false shows which layer fails.", self._advice)


def _parameter(key: str) -> str:
    return key.partition(":")[2]
