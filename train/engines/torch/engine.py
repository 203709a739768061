"""Training on PyTorch: one device for each process, and DistributedDataParallel between them."""

import copy
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from train.config.settings import Settings
from train.engines import Evaluator, Forward, OperatorTime, Queued, split
from train.engines.base import EngineBase, Outputs, describe_layer
from train.engines.torch.cpu_kernels import cpu_kernels
from train.engines.torch.network import Network, summed
from train.engines.torch.updating import TorchUpdater
from train.objective import Objective
from zoo import Model
from zoo.card import ImageShape
from zoo.cluster.team import Team
from zoo.data import Batch
from zoo.graph import Arrays
from zoo.runtime.devices import threads_for
from zoo.runtime.pytorch import Device, explained
from zoo.runtime.threads import dismiss_idle_threads
from zoo.system.text import counted


class TorchEngine(EngineBase):
    _updater: TorchUpdater

    def __init__(
        self, model: Model, settings: Settings, preprocessed: bool, objective: Objective, team: Team
    ) -> None:
        super().__init__(model, settings, objective, team)
        self._threads = settings.threads or self._usual_threads()
        self._has_dropout = any(node.op == "Dropout" for node in self._graph.operators)
        self._preprocessed = preprocessed
        dismiss_idle_threads()
        torch.set_num_threads(self._threads)
        with self._explained("Setting up the device"):
            self._device = Device(*settings.gpu_ids[:1])
            self._network = Network(model, preprocessed, settings.precision).to(self._device.torch).train()
            if self._on_cpu and not settings.compile:
                self._network.model.use(cpu_kernels(settings.precision))
            self._loss = summed(objective.loss, objective.label_shape, objective, self._device.torch)
            tensors = self._network.model.state_dict(keep_vars=True)
            self._updater = TorchUpdater(tensors, self._trainable, self._statistics, settings, self._device)
            self._replicas = [self._updater]
            self._run_eagerly: Any = self._network.forward
            if team.size > 1:
                self._run_eagerly = self._in_parallel()
            self._run_full_batch = self._run_eagerly
            if settings.compile:
                # Left alone, it would compile again for any size, and run slower from then on.
                self._run_full_batch = torch.compile(self._run_eagerly, dynamic=False)
        self._profiler: Any = None

    def describe(self) -> str:
        settings = self._settings
        mode = "compiled" if settings.compile else "eager"
        if settings.precision != "float32":
            mode += f", {settings.precision}"
        if self._on_cpu:
            device, link = f"the CPU with {counted(self._threads, 'thread')}", "gloo"
        else:
            device, link = f"GPU {settings.gpu_ids[0]} ({torch.cuda.get_device_name()})", "NCCL"
        if self._team.size > 1:
            device += f", as one of {self._team.size} processes joined by {link}"
        return f"PyTorch {torch.__version__}, {mode}, on {device}"

    def compute_gradients(self, batch: Batch, step: int, total: int) -> Forward:
        self._follow_size(batch)
        self._seed(step)
        run = self._run_full_batch if total == self._settings.batch_size else self._run_eagerly
        for weight in self._updater.weights:
            weight.grad = None
        with self._explained(f"Step {step + 1}"):
            self._updater.back_up()
            # DistributedDataParallel divides the gradients by the number of processes.
            factor = self._loss_factor(self._team.size / total)
            passes = split(batch, self._settings.accumulate)
            outputs = [self._pass(run, one, factor, is_last=one is passes[-1]) for one in passes]
            if not passes:
                self._take_part_without_samples()
            for weight in self._updater.weights:
                if weight.grad is None:  # It is behind a BlockGrad, and still decays.
                    weight.grad = torch.zeros_like(weight)
        logits, loss = self._fetch_outputs(outputs, f"Step {step + 1}")
        self._settle()
        return Forward(step, logits, loss, rescale=1 / self._scale.value if self._float16 else 1)

    def first_non_finite(self, batch: Batch, step: int) -> str | None:
        self._seed(step)
        broken: list[int] = []

        def watch(place: int, output: Tensor) -> None:
            if not output.isfinite().all():
                broken.append(place)

        with self._explained("The search for the layer that diverged"), torch.no_grad():
            for one in split(batch, self._settings.accumulate):
                self._network(self._device.upload(one.images), watch)
        if not broken:
            return None
        layer, tensors = self._network.model.operators[broken[0]], self._updater.tensors
        weights = tensors.keys() - self._statistics
        own = [one.name for one, _ in layer.inputs if one.name in weights]
        return describe_layer(layer, next((name for name in own if not tensors[name].isfinite().all()), None))

    def evaluator(self, weights: Arrays) -> Evaluator:
        with self._explained("Validation"):
            network = copy.deepcopy(self._network).eval()
            if self._image_shape != self._model.input_shape:
                network.model.resize(self._model.input_shape)
            network.model.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})

        objective, device = self._objective, self._device
        loss_of = summed(objective.validation_loss, objective.validation_label_shape, objective, device.torch)

        def queue(batch: Batch) -> Outputs:
            logits = network(device.upload(batch.images))
            return device.download(logits), device.download(loss_of(logits, device.upload(batch.labels)))

        def evaluate(batch: Batch) -> Queued:
            with self._explained("Validation"), torch.no_grad():
                outputs = [queue(one) for one in split(batch, self._settings.accumulate)]
            return partial(self._fetch_outputs, outputs, "Validation")

        return evaluate

    def gradients(self, forward: Forward) -> Arrays:
        gradients: list[Any] = [weight.grad for weight in self._updater.weights]
        return {
            self._trainable[place].name: self._fetch(gradients[place]) * (factor * forward.rescale)
            for place, factor in self._updater.optimizer.undoing_factors().items()
        }

    def start_profile(self) -> None:
        self._profiler = torch.profiler.profile()
        self._profiler.start()

    def end_profile(self) -> list[OperatorTime]:
        self._drain()
        self._profiler.stop()
        time = "self_cpu_time_total" if self._on_cpu else "self_device_time_total"
        operators = self._profiler.key_averages()
        times = [OperatorTime(one.key, one.count, getattr(one, time) / 1e6) for one in operators]
        return [one for one in times if one.seconds and one.name.startswith(("aten::", "triton"))]

    def _usual_threads(self) -> int:
        """Beside a GPU they only copy batches. Any more would spin after each copy, on the loader's cores."""
        if self._on_cpu:
            return threads_for(self._work_of_a_pass, self._team.sharing_threads)
        return 1

    def _pass(self, run: Callable[[Tensor], Tensor], batch: Batch, factor: Tensor, is_last: bool) -> Outputs:
        is_synchronized = is_last or self._team.size == 1
        with nullcontext() if is_synchronized else self._run_eagerly.no_sync():
            logits = run(self._device.upload(batch.images))
            loss = self._loss(logits, self._device.upload(batch.labels))
            outputs = self._device.download(logits), self._device.download(loss)
            loss.backward(factor)
        return outputs

    def _take_part_without_samples(self) -> None:
        """Give the other processes the gradients that they wait for, as zeros."""
        channels, height, width = self._image_shape
        dummy: NDArray[Any] = np.zeros((1, height, width, channels), np.uint8)
        if self._preprocessed:
            dummy = np.zeros((1, channels, height, width), np.float32)
        self._network.eval()  # In training mode, the dummy image would reach BatchNorm's statistics.
        (self._run_eagerly(self._device.upload(dummy)).sum() * 0).backward()
        self._network.train()

    def _in_parallel(self) -> Any:
        """Wrap the network in DistributedDataParallel.

        Each device keeps its own BatchNorm statistics, as on MXNet.
        """
        wrap = torch.nn.parallel.DistributedDataParallel
        is_renamed = "forward_sync_buffers" in inspect.signature(wrap).parameters
        apart: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
        return wrap(
            self._network,
            **apart,
            gradient_as_bucket_view=True,
            find_unused_parameters=any(node.op == "BlockGrad" for node in self._graph.operators),
        )

    def _prepare_for(self, shape: ImageShape) -> None:
        self._network.model.resize(shape)

    def _seed(self, step: int) -> None:
        if self._has_dropout:
            self._device.seed(self._seed_for(step))

    def _fetch(self, tensor: Tensor) -> NDArray[np.float32]:
        return np.array(tensor.detach().cpu().numpy(), order="C")

    def _assign(self, tensor: Tensor, values: NDArray[np.float32]) -> None:
        tensor.detach().copy_(torch.tensor(values))

    def _drain(self) -> None:
        with self._explained("A step"):
            self._device.wait()

    def _explained(self, what: str) -> AbstractContextManager[None]:
        return explained(f"{what} failed", self._advice)
