"""The settings of a run, shared by the command and ``train.fit``.

``make docs`` writes the comment above each field into docs/config.md, under the last "Topic" before it.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from zoo.cluster.watchdog import Timeouts
from zoo.data.loader import MAX_BAD_SHARE
from zoo.errors import ZooError, suggest

_T = TypeVar("_T")
AUTO = "auto"


class OptimizerKind(NamedTuple):
    # The tensors that it keeps for each parameter
    slots: tuple[str, ...]
    # Whether it divides by the size of past gradients. lr then follows the batch's square root.
    is_adaptive: bool = False


_SGD, _ADAM = OptimizerKind(("momentum",)), OptimizerKind(("mean", "variance"), is_adaptive=True)
OPTIMIZERS = {"sgd": _SGD, "nesterov": _SGD, "adam": _ADAM, "adamw": _ADAM, "lars": _SGD, "lamb": _ADAM}


@dataclass
class Recipe:
    """What decides the weights. A resumed run must keep all of it but ``epochs``.

    Until the run is planned, AUTO may stand for a value that is typed as Any, except ``class_weights``.
    """

    # Topic: Length and batch size
    # The number of passes over the training set. `auto` takes enough for 200 steps, but from 10 to 30.
    epochs: Any = 10
    # The number of images in one update, over all devices and machines. `auto` finds the largest batch that
    # fits in memory.
    batch_size: Any = 64

    # Topic: Training from pretrained weights
    # Whether a linear probe chooses the augmentation and initialises the head of a pretrained model.
    probe: bool = False

    # Topic: Optimizer
    # One of `sgd`, `nesterov`, `adam`, `adamw`, `lars` and `lamb`.
    optimizer: str = "sgd"
    # The peak learning rate.
    lr: float = 0.05

    # Topic: Training from pretrained weights
    # The learning rate of the classifier layer, if it is not `lr`. `auto` is 5 times `lr` after a probe, `lr`
    # if the probed head trains alone, and 15 times `lr` without a probe.
    head_lr: Any = None
    # Layer-wise learning rate decay. The layers before the head form 12 groups, and each group's learning
    # rate is this factor times that of the next.
    layer_decay: float = 1
    # The layers that do not train: a share from the input such as `0.5`, wildcards such as `[stem*,stage1*]`,
    # or `backbone`. `auto` is 0.5 below 5,000 images, and otherwise nothing.
    freeze: Any = None
    # Whether every BatchNorm normalises with its stored statistics and leaves them unchanged. `auto` is true
    # if `freeze` is a share.
    freeze_bn: Any = False
    # With a frozen backbone, the number of views of each image whose features are cached; 0 runs the backbone
    # in every step. `auto` is 2, 1 without augmentation, or 0 where caching does not apply.
    kept_views: Any = 0

    # Topic: Length and batch size
    # Image heights for progressive resizing, such as `[128,160,224]`, which share the epochs evenly.
    sizes: list[int] = field(default_factory=list)

    # Topic: Optimizer
    # The momentum of `sgd`, `nesterov` and `lars`.
    momentum: float = 0.9
    # The two betas of `adam`, `adamw` and `lamb`.
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    # The trust coefficient of `lars`.
    lars_trust: float = 0.001
    # The weight decay. It is decoupled in `adamw` and `lamb`, and added to the gradient in the others.
    weight_decay: float = 1e-4
    # Whether biases and the scales and shifts of normalisation layers are exempt from weight decay.
    no_bias_decay: bool = False
    # Clip the norm of the whole gradient to this value.
    clip_norm: float | None = None

    # Topic: Schedule
    # The learning rate schedule: `step`, `cosine`, `poly` or `constant`.
    schedule: str = "cosine"
    # For `schedule=step`, the epochs after which the learning rate drops. Setting it on the command line or
    # in `fit` implies that schedule.
    lr_steps: list[float] = field(default_factory=list)
    # For `schedule=step`, the factor on the learning rate at each drop.
    lr_factor: float = 0.1
    # For `schedule=poly`, the exponent on the share of the run that is left.
    lr_power: float = 2
    # The epochs in which the learning rate rises linearly from 0. It may be a fraction.
    warmup_epochs: float = 0

    # Topic: Loss and regularisation
    # The share of each target that is spread evenly over all classes. `auto` is 0.1, or 0 if only the head
    # trains or the loss is your own.
    label_smoothing: Any = 0.0
    # Whether to train with binary cross-entropy, averaged over the classes.
    binary_loss: bool = False
    # With `binary_loss`, a class counts as present if its share of the target is above this.
    binary_threshold: float | None = None
    # Stochastic depth: the probability of dropping the last residual branch. It rises evenly to this value.
    drop_path: float = 0
    # A factor on each class's loss: a list, names as in `{cat:4}`, or `balanced` for the inverse frequencies.
    class_weights: Any = None
    # In distillation, the share of the loss that is the divergence from the teacher's probabilities.
    teacher_weight: float = 0.9
    # In distillation, the number that both models' logits are divided by.
    teacher_temperature: float = 4
    # Whether each residual branch starts at zero. A trained model is left as it is.
    zero_gamma: bool = False
    # The decay of an exponential moving average (EMA) of the weights, which is then validated and saved.
    ema_decay: float | None = None

    # Topic: Sampling
    # What to do with images that do not fill a batch: `keep`, `discard`, or `rollover` to the next epoch.
    last_batch: str = "keep"
    # Whether all classes are drawn equally often. `auto` is true if the largest class has twice the images of
    # the smallest, unless there are `class_weights` or the data is multi-label.
    balanced: Any = False
    # Repeated augmentation: each drawn image comes this many times in a row, in epochs of the usual length.
    repeats: int = 1
    # The seed of the initial weights, the order of the images, the augmentation and dropout.
    seed: int = 0

    def height_in(self, epoch: int) -> int:
        """Give the image height of an epoch, which counts from 0. Spare epochs go to the later sizes."""
        return self.sizes[((epoch + 1) * len(self.sizes) - 1) // self.epochs]

    @property
    def frozen_patterns(self) -> list[str | float]:
        if isinstance(self.freeze, float) and 0 < self.freeze < 1:
            return [self.freeze]
        return [str(one) for one in (self.freeze if isinstance(self.freeze, list) else [self.freeze]) if one]


@dataclass
class Dist:
    """None means that the launcher decides."""

    # Topic: Distributed training
    # `none`, `local` or `cluster`. Set it with `dist=`.
    name: str = "none"
    # The number of worker processes: 2 with `dist=local`. In a cluster, only Kubernetes needs it.
    workers: int | None = None
    # The number of parameter servers: 1 with `dist=local`, and one beside each worker under Slurm, Open MPI
    # and Kubernetes.
    servers: int | None = None
    # For `dist=cluster`, the `HOST` or `HOST:PORT` of rank 0, where the launcher does not state it.
    address: str | None = None
    # For `dist=local`, how many times the job is restarted after a process dies.
    max_restarts: int = 3
    # For `dist=local`, a restart may go without the worker that was killed, down to this many workers.
    min_workers: int | None = None
    # The seconds to wait for all processes to arrive, and again for them to set up.
    start_timeout: float = Timeouts.start
    # The seconds that one step or one save may take.
    timeout: float = Timeouts.step
    # The seconds after which a silent process counts as dead. A busy process is not silent.
    heartbeat_timeout: float = Timeouts.heartbeat

    @property
    def timeouts(self) -> Timeouts:
        return Timeouts(self.start_timeout, self.timeout, self.heartbeat_timeout)


@dataclass
class Settings(Recipe):
    kept_views: Any = AUTO  # A number, once the run is set up

    # Topic: Optimizer
    # The batch size that `lr` is meant for.
    lr_batch_size: int | None = None
    # Whether the learning rate is scaled from `lr_batch_size` to `batch_size`: in proportion, or by the
    # square root for `adam`, `adamw` and `lamb`. An `lr` on the command line or in `fit` is used as it is.
    scale_lr: bool = False

    # Topic: Length and batch size
    # Gradient accumulation: the number of passes that each batch is split into, to save memory.
    accumulate: int = 1

    # Topic: Validation
    # Early stopping: the run ends after this many epochs in a row without a new top score in validation.
    patience: int | None = None
    # The validation score that chooses the best checkpoint: `top1`, `top5`, `balanced_accuracy`, `f1`, `map`,
    # `exact_match`, `loss` or your own metric. `null` means `top1`, or `map` for multi-label data.
    best_by: str | None = None
    # Whether each validation fits a temperature that calibrates the probabilities.
    calibrate: bool = True
    # Whether the run ends by summarising the embeddings of its training images, for `Model.novelty`.
    novelty: bool = True

    # Topic: Devices and speed
    # The number of GPUs, or their ids as in `[0,2]`. 0 trains on the CPU.
    gpus: Any = 0
    # The number of CPU contexts to run the multi-device code on, in place of GPUs.
    cpu_replicas: int = 1
    # The framework that trains: `mxnet`, `torch`, or `auto` to choose by the devices and the other settings.
    engine: str = "auto"
    # `float32`, mixed precision in `float16` or `bfloat16`, or `auto` for the fastest that the devices have.
    precision: str = "float32"
    # How MXNet sums the devices' gradients: `local`, `device` or `nccl`. `auto` is `device` on GPUs, and
    # otherwise `local`.
    kvstore: str = "auto"
    dist: Dist = field(default_factory=Dist)
    # With `false`, operators are called one at a time and without the rewrites for speed, for debugging.
    hybridize: bool = True
    # Whether to use `torch.compile`, which selects the PyTorch engine.
    compile: bool = False
    # Whether to print each operator's calls and time in steps 2 to 11.
    profile: bool = False
    # The gigabytes that `batch_size=auto` may fill. `null` means 80 % of the free memory on the CPU, or 90 %
    # of the smallest GPU.
    memory_limit: float | None = None
    # The compute threads of each CPU replica. `null` shares out the physical cores or `OMP_NUM_THREADS`.
    threads: int | None = None
    # The number of threads or processes that decode images. `null` shares out the machine's processors.
    workers: int | None = None
    # The share of the images that may be undecodable before the run stops.
    max_bad_share: float = MAX_BAD_SHARE

    # Topic: Logging, saving and resuming
    # The steps between two lines of the log. A slow run also reports once a minute.
    log_interval: int = 200
    # Save a checkpoint every so many steps, as well as after each epoch.
    checkpoint_interval: int | None = None
    # Save a checkpoint every so many minutes, as well as after each epoch.
    checkpoint_minutes: float | None = 10
    # How many of the newest checkpoints to keep, `last` included. `best` is kept as well.
    keep_checkpoints: int = 3
    # Stop after this step, with a checkpoint and a validation. The schedule stays that of the whole run.
    max_steps: int | None = None
    # The folder for the run's checkpoints and logs. `null` makes a new one under `runs/`.
    run_dir: str | None = None
    # Whether to continue the run in `run_dir`. If there is none, it is started.
    resume: bool = False

    @property
    def gpu_ids(self) -> list[int]:
        return list(range(self.gpus)) if isinstance(self.gpus, int) else list(self.gpus)

    @property
    def devices(self) -> int:
        return len(self.gpu_ids) or self.cpu_replicas


def typed(schema: type[_T], values: Mapping[str, Any]) -> _T:
    """Lay ``values`` over the schema's defaults, refusing unknown keys and wrong types."""
    try:
        result = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), literal(dict(values))))
    except OmegaConfBaseException as error:
        raise ZooError(explain_config_error(error)) from error
    assert isinstance(result, schema)
    return result


def explain_config_error(error: OmegaConfBaseException) -> str:
    known = list(map(str, error.parent_node)) if isinstance(error.parent_node, DictConfig) else []
    known = [key for key in known if key != "hydra"]
    if isinstance(error, ConfigKeyError | ConfigAttributeError) and known and error.key not in known:
        hint = suggest(str(error.key), known)
        if str(error.full_key).startswith("model."):
            hint += f" For an option that the model's config does not list, write +{error.full_key}=."
        return f"There is no setting {error.full_key}. {hint}"
    reason = str(error).splitlines()[0].rstrip(".")
    if "is not a ListConfig" in reason:
        reason = "it takes a list in brackets, as [1] or [1,2]"
    return f"{error.full_key or 'A setting'} is not valid: {reason}."


def literal(value: Any) -> Any:
    """Turn paths, tuples and NumPy numbers into a config's values. Text such as ${x} stays as it is."""
    if isinstance(value, np.generic | np.ndarray):
        return literal(value.tolist())
    if isinstance(value, str | os.PathLike):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", os.fspath(value))
    if isinstance(value, dict):
        return {
            key.item() if isinstance(key, np.generic) else key: literal(one) for key, one in value.items()
        }
    return [literal(one) for one in value] if isinstance(value, list | tuple | range) else value
