"""The settings of a run, shared by the command and ``train.fit``."""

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
    # The arrays that it keeps for each parameter
    slots: tuple[str, ...]
    # Whether it divides by the size of past gradients. Its rate then follows the batch's square root.
    is_adaptive: bool = False


_SGD, _ADAM = OptimizerKind(("momentum",)), OptimizerKind(("mean", "variance"), is_adaptive=True)
OPTIMIZERS = {"sgd": _SGD, "nesterov": _SGD, "adam": _ADAM, "adamw": _ADAM, "lars": _SGD, "lamb": _ADAM}


@dataclass
class Recipe:
    """What decides the weights. A resumed run must keep all of it but ``epochs``.

    Until the run is planned, AUTO may stand for a value that is typed as Any, except ``class_weights``.
    """

    epochs: Any = 10
    batch_size: Any = 64
    # Whether a linear probe chooses the augmentation, and the start of a trained model's head
    probe: bool = False
    optimizer: str = "sgd"
    lr: float = 0.05
    head_lr: Any = None
    layer_decay: float = 1
    freeze: Any = None  # A wildcard, a list of them, or a share of the layers
    # Whether BatchNorm keeps its stored statistics, and normalises with them
    freeze_bn: Any = False
    kept_views: Any = 0
    sizes: list[int] = field(default_factory=list)
    momentum: float = 0.9
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    lars_trust: float = 0.001
    weight_decay: float = 1e-4
    no_bias_decay: bool = False
    clip_norm: float | None = None
    schedule: str = "cosine"
    lr_steps: list[float] = field(default_factory=list)
    lr_factor: float = 0.1
    lr_power: float = 2
    warmup_epochs: float = 0
    label_smoothing: Any = 0.0
    binary_loss: bool = False
    binary_threshold: float | None = None
    drop_path: float = 0
    class_weights: Any = None  # "balanced", a list, or a dict by class name
    teacher_weight: float = 0.9
    teacher_temperature: float = 4
    zero_gamma: bool = False
    ema_decay: float | None = None
    last_batch: str = "keep"
    balanced: Any = False
    repeats: int = 1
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

    name: str = "none"
    workers: int | None = None
    servers: int | None = None
    address: str | None = None
    max_restarts: int = 3
    min_workers: int | None = None
    start_timeout: float = Timeouts.start
    timeout: float = Timeouts.step
    heartbeat_timeout: float = Timeouts.heartbeat

    @property
    def timeouts(self) -> Timeouts:
        return Timeouts(self.start_timeout, self.timeout, self.heartbeat_timeout)


@dataclass
class Settings(Recipe):
    kept_views: Any = AUTO  # A number, once the run is set up
    # The batch that lr is meant for, and whether lr follows another
    lr_batch_size: int | None = None
    scale_lr: bool = False
    accumulate: int = 1
    patience: int | None = None
    # The validation figure that chooses the best checkpoint. None means the task's, until the run is set up.
    best_by: str | None = None
    calibrate: bool = True
    # Whether the run ends by summarising the embeddings of its training images, for Model.novelty
    novelty: bool = True
    gpus: Any = 0  # A count, or a list of ids
    cpu_replicas: int = 1
    engine: str = "auto"
    precision: str = "float32"
    kvstore: str = "auto"
    dist: Dist = field(default_factory=Dist)
    hybridize: bool = True
    compile: bool = False
    profile: bool = False
    memory_limit: float | None = None
    threads: int | None = None
    workers: int | None = None
    max_bad_share: float = MAX_BAD_SHARE
    log_interval: int = 200
    checkpoint_interval: int | None = None
    checkpoint_minutes: float | None = 10
    keep_checkpoints: int = 3
    max_steps: int | None = None
    run_dir: str | None = None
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
