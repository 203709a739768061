"""Data-parallel training on MXNet: the same steps for one CPU, several CPU contexts, or GPUs."""

import json
import os
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
from numpy.typing import NDArray as Array

from train.config.settings import Settings
from train.engines import Evaluator, Forward, OperatorTime, Queued, split
from train.engines.base import EngineBase, describe_layer
from train.engines.mxnet import graphs
from train.engines.mxnet.replica import MXNetReplica
from train.engines.mxnet.summing import GradientSum
from train.engines.mxnet.updating import MXNetUpdater
from train.objective import Objective
from zoo import Model
from zoo.card import ImageShape
from zoo.cluster.team import ALONE, Team
from zoo.data import Batch
from zoo.execution import hybridized, imperative, upload_all
from zoo.execution.passes import ForTraining, Target, for_inference, for_training
from zoo.graph import INPUT, Arrays, Graph
from zoo.graph.normalization import normalization
from zoo.runtime import Context, NDArray, Symbol, explained, mx
from zoo.runtime.devices import gpu_contexts, onednn_block, threads_for
from zoo.runtime.threads import cpu_contexts, dismiss_idle_threads
from zoo.system.text import counted

# The profiler times each task of MXNet's engine, and these are no operators.
_BOOKKEEPING = ("DeleteVariable", "DeleteOperator", "WaitForVar", "ResourceParallelRandomSetSeed")


class MXNetEngine(EngineBase):
    _replicas: list[MXNetReplica]
    _updater: MXNetUpdater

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
            graph, constants = normalization(model.card, graphs.IMAGES)
            self._input, self._constants = graph.symbol, self._constants | constants
        block = min(team.gather(onednn_block() if self._is_tuned else 0))  # All need weights of one shape.
        self._target = Target(self._on_cpu, self._float16, block)
        # Reseeding takes a millisecond on the CPU, and would stall a GPU's queue.
        self._reseed_each_step = self._on_cpu and graphs.draws_random_numbers(self._graph)
        self._seeded = False
        self._deals_in_turn = settings.repeats > 1 and settings.devices > 1
        # Building a model, and copying a large tensor in or out, each start threads of their own.
        self._has_idle_threads = self._on_cpu
        with self._explained("Setting up the devices"):
            self._create_replicas()
            self._sum = GradientSum([replica.gradients.flat for replica in self._replicas], settings, team)
            self._updater = MXNetUpdater(self._replicas, settings)

    def describe(self) -> str:
        if not self._on_cpu:
            devices = f"GPU {', '.join(map(str, self._settings.gpu_ids))}"
        elif len(self._replicas) > 1:
            devices = f"{len(self._replicas)} CPU replicas of {counted(self._threads, 'thread')}"
        else:
            devices = f"the CPU with {counted(self._threads, 'thread')}"
        if self._sum.stores:
            devices += f", kvstore {' and '.join(self._sum.stores)}"
        mode = "hybridized" if self._settings.hybridize else "imperative"
        if self._float16:
            mode += ", float16"
        return f"MXNet {mx.__version__}, {mode}, on {devices}"

    def compute_gradients(self, batch: Batch, step: int, total: int) -> Forward:
        self._follow_size(batch)
        self._seed(step)
        self._dismiss_idle_threads()
        with self._explained(f"Step {step + 1}"):
            factor = None
            if self._float16:
                factor = self._loss_factor(1 / total)
                self._updater.back_up()
            work = zip(self._replicas, self._passes(self._dealt(batch)), strict=True)
            outputs = [one for replica, passes in work for one in replica.compute_gradients(passes, factor)]
            self._sum.queue()
        logits, loss = self._fetch_outputs(outputs, f"Step {step + 1}")
        if self._deals_in_turn:
            logits = logits[np.argsort(self._order_of_dealing(len(logits)))]
        self._settle()
        return Forward(step, logits, loss, rescale=1 / (self._scale.value if self._float16 else total))

    def first_non_finite(self, batch: Batch, step: int) -> str | None:
        self._seed(step)
        with self._explained("The search for the layer that diverged"):
            logits = self._from_images(self._unfused)
            work = zip(self._replicas, self._passes(self._dealt(batch)), strict=True)
            found = (replica.first_non_finite(logits, one) for replica, passes in work for one in passes)
            piece, weight = next(filter(None, found), (None, None))
        if not piece:
            return None
        # The passes name what they make after the layer that it stands for.
        layers = [node for node in self._graph.operators if piece.startswith(node.name)]
        layer = max(layers, key=lambda node: len(node.name), default=self._graph.operators[0])
        broken = (one.name for one, _ in layer.inputs if weight and weight.startswith(one.name))
        return describe_layer(layer, next(broken, None))

    def evaluator(self, weights: Arrays) -> Evaluator:
        self._dismiss_idle_threads()
        model, contexts = self._model, [replica.context for replica in self._replicas]
        symbol, params = for_inference(Graph(model.symbol, (1, *model.input_shape)), weights, self._target)
        symbol = graphs.with_loss(self._from_images(symbol), self._objective.validation_loss)
        params |= self._constants
        runners = [self._compile(symbol, upload_all(params, context)) for context in contexts]

        def evaluate(batch: Batch) -> Queued:
            with self._explained("Validation"):
                work = zip(runners, self._replicas, self._passes(batch), strict=True)
                outputs = [run(replica.inputs(one)) for run, replica, passes in work for one in passes]
            copies = [(logits.asnumpy, loss.asnumpy) for loss, logits in outputs]
            return partial(self._fetch_outputs, copies, "Validation")

        return evaluate

    def gradients(self, forward: Forward) -> Arrays:
        factor = forward.rescale / self._updater.latest_clip()
        gradients = self._replicas[0].gradients.named
        return {name: self._wide.narrow(name, self._fetch(one)) * factor for name, one in gradients.items()}

    def weights(self) -> Arrays:
        return {name: self._wide.narrow(name, values) for name, values in super().weights().items()}

    def state(self) -> Arrays:
        return {key: self._wide.narrow(_parameter(key), values) for key, values in super().state().items()}

    def load_state(self, state: Arrays) -> None:
        super().load_state({key: self._wide.widen(_parameter(key), values) for key, values in state.items()})

    def start_profile(self) -> None:
        self._drain()
        mx.profiler.set_config(
            aggregate_stats=True,
            filename=os.devnull,
            continuous_dump=False,
            profile_symbolic=True,
            profile_imperative=True,
            profile_memory=False,
            profile_api=False,
        )
        mx.profiler.set_state("run")

    def end_profile(self) -> list[OperatorTime]:
        self._drain()
        mx.profiler.dump(finished=False)  # Only this adds the events to the sums.
        mx.profiler.set_state("stop")
        operators = json.loads(mx.profiler.dumps(reset=True, format="json"))["Time"].get("operator", {})
        return [
            OperatorTime(name, times["Count"], times["Total"] / 1000)
            for name, times in operators.items()
            if name not in _BOOKKEEPING
        ]

    def _fetch(self, tensor: NDArray) -> Array[np.float32]:
        self._has_idle_threads = self._on_cpu
        return tensor.asnumpy()

    def _assign(self, tensor: NDArray, values: Array[np.float32]) -> None:
        tensor[:] = values

    def _drain(self) -> None:
        with self._explained("A step"):
            mx.nd.waitall()

    def _from_images(self, symbol: Symbol) -> Symbol:
        """Have a form of the model's symbol read what the loader gives."""
        return symbol(**{INPUT: self._input})

    def _create_replicas(self) -> None:
        model, settings = self._model, self._settings
        if self._on_cpu:
            contexts = cpu_contexts(settings.cpu_replicas, self._threads)
        else:
            contexts = gpu_contexts(settings.gpu_ids)
        rewritten = self._rewrite(model.input_shape, contexts[0])
        self._wide, params = rewritten.wide, model.params | self._constants
        self._replicas = [MXNetReplica(self._graph, params, self._wide, one, settings) for one in contexts]
        self._bind(rewritten)

    def _prepare_for(self, shape: ImageShape) -> None:
        self._bind(self._rewrite(shape, self._replicas[0].context))

    def _rewrite(self, shape: ImageShape, context: Context) -> ForTraining:
        batch_shape = self._samples_of_a_pass, *shape
        return for_training(self._model.symbol, self._model.params, batch_shape, self._target, context)

    def _bind(self, rewritten: ForTraining) -> None:
        """Have each replica train this form of the model's graph."""
        logits, self._unfused = self._from_images(rewritten.symbol), rewritten.unfused
        skipped = []
        if self._on_cpu:
            trainable = {one.name for one in Graph(rewritten.unfused).trainable()}
            skipped = graphs.statistics_that_backward_skips(logits, trainable)
        symbol = graphs.with_loss(logits, self._objective.loss, skipped)
        for replica in self._replicas:
            replica.skipped_statistics = skipped
            replica.compile(partial(self._compile, symbol))

    def _dealt(self, batch: Batch) -> Batch:
        """Order a training batch so that the copies of a repeated image reach different replicas."""
        if not self._deals_in_turn:
            return batch
        order = self._order_of_dealing(len(batch.labels))
        return Batch(batch.images[order], batch.labels[order])

    def _order_of_dealing(self, samples: int) -> Array[np.int64]:
        return np.argsort(np.arange(samples) % len(self._replicas), kind="stable")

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
