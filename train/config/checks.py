"""What values the settings may take."""

import math
import os
from typing import Any

from train.config.settings import AUTO, OPTIMIZERS, Dist, Settings
from zoo.cluster.roles import TORCHRUN
from zoo.data.loader.order import LAST_BATCH
from zoo.errors import suggest
from zoo.runtime.devices import NO_FLOAT16_ON_CPU
from zoo.system.text import counted

_CHOICES = {
    "optimizer": tuple(OPTIMIZERS),
    "schedule": ("step", "cosine", "poly", "constant"),
    "last_batch": LAST_BATCH,
    "engine": ("auto", "mxnet", "torch"),
    "precision": (AUTO, "float32", "float16", "bfloat16"),
    "kvstore": ("auto", "local", "device", "nccl"),
}
_AT_LEAST = {
    **dict.fromkeys(("lr_batch_size", "accumulate", "cpu_replicas", "threads", "workers"), 1),
    **dict.fromkeys(("log_interval", "checkpoint_interval", "keep_checkpoints", "max_steps", "patience"), 1),
    **dict.fromkeys(("lr", "head_lr", "momentum", "weight_decay", "lr_factor", "warmup_epochs", "seed"), 0),
    **dict.fromkeys(("label_smoothing", "ema_decay", "drop_path", "binary_threshold"), 0),
    "repeats": 1,
}
_BELOW = {
    **dict.fromkeys(("momentum", "label_smoothing", "ema_decay", "drop_path", "binary_threshold"), 1),
    "seed": 1 << 31,
}
_POSITIVE = (
    "lars_trust",
    "clip_norm",
    "lr_power",
    "memory_limit",
    "checkpoint_minutes",
    "teacher_temperature",
)
_MAX_DEVICES, _LARGEST_SIZE = 64, 1 << 14
_TIMEOUTS = ("start_timeout", "timeout", "heartbeat_timeout")
# The keys that each kind of dist reads
_DIST_KEYS = {
    "none": (),
    "local": ("workers", "servers", "max_restarts", "min_workers", *_TIMEOUTS),
    "cluster": ("workers", "servers", "address", *_TIMEOUTS),
}
_DIST_AT_LEAST = {
    **dict.fromkeys(("workers", "servers", "min_workers", "start_timeout", "timeout"), 1),
    "max_restarts": 0,
    "heartbeat_timeout": 3,
}


def setting_problems(settings: Settings) -> list[str]:
    problems = [
        f"{key} cannot be {value!r}. {suggest(value, choices)}"
        for key, choices in _CHOICES.items()
        if (value := getattr(settings, key)) not in choices
    ]
    for key in ("balanced", "freeze_bn"):
        if getattr(settings, key) not in (True, False, AUTO):
            problems.append(f"{key} must be true, false or auto, not {getattr(settings, key)!r}.")
    if settings.head_lr not in (None, 0, AUTO) and not settings.lr:
        problems.append("head_lr needs an lr above 0. To train only the head, use freeze=backbone.")
    if settings.binary_threshold is not None and not settings.binary_loss:
        problems.append("binary_threshold belongs to binary_loss=true. Set it to null, or use that loss.")
    if settings.scale_lr and not settings.lr_batch_size:
        problems.append("scale_lr=true needs lr_batch_size=, the batch that lr is meant for.")
    if settings.resume and not settings.run_dir:
        problems.append("resume=true needs run_dir=, the folder of the run to continue.")
    if settings.kvstore.startswith("dist"):
        problems.append("The distributed kvstore comes with dist=local or dist=cluster.")
    checks = (_number_problems, _list_problems, _device_problems, _dist_problems)
    return problems + [problem for check in checks for problem in check(settings)]


def _number_problems(settings: Settings) -> list[str]:
    problems = [
        f"{key} must be a number above 0, not {value}."
        for key in _POSITIVE
        if (value := getattr(settings, key)) is not None and not 0 < value < math.inf
    ]
    for key in ("epochs", "batch_size"):
        value = getattr(settings, key)
        if value != AUTO and not (type(value) is int and value > 0):
            problems.append(f"{key} must be a whole number above 0, or auto, not {value!r}.")
    if settings.kept_views != AUTO and not (type(settings.kept_views) is int and settings.kept_views >= 0):
        problems.append(f"kept_views must be a whole number from 0, or auto, not {settings.kept_views!r}.")
    for key, least in _AT_LEAST.items():
        value, limit = getattr(settings, key), _BELOW.get(key, math.inf)
        if value is None or value == AUTO:
            continue
        if not isinstance(value, int | float) or not least <= value < limit:
            below = f" and below {limit}" if key in _BELOW else ""
            problems.append(f"{key} must be a number of at least {least}{below}, not {value}.")
    for key in ("layer_decay", "teacher_weight"):
        if not 0 < getattr(settings, key) <= 1:
            problems.append(f"{key} must be a number above 0 and at most 1, not {getattr(settings, key)}.")
    if not 0 <= settings.max_bad_share <= 1:
        problems.append(f"max_bad_share must be a number from 0 to 1, not {settings.max_bad_share}.")
    return problems


def _list_problems(settings: Settings) -> list[str]:
    problems, steps, betas, weights = [], settings.lr_steps, settings.betas, settings.class_weights
    if not all(type(size) is int and 0 < size <= _LARGEST_SIZE for size in settings.sizes):
        problems.append(f"sizes must be heights in pixels, such as [128,160,224], not {settings.sizes}.")
    elif type(settings.epochs) is int and len(settings.sizes) > settings.epochs > 0:
        problems.append(
            f"{len(settings.sizes)} sizes need at least as many epochs. Raise epochs, or drop a size."
        )
    if len(betas) != 2 or not all(isinstance(beta, float) and 0 <= beta < 1 for beta in betas):
        problems.append(f"betas must be two numbers from 0 to below 1, such as [0.9,0.999], not {betas}.")
    if weights not in (None, "balanced") and not _are_weights(weights):
        problems.append(
            f"class_weights must be balanced, or numbers from 0 up as [1,4] or {{cat:4}}, not {weights!r}."
        )
    elif isinstance(weights, list) and not any(weights):
        problems.append("class_weights are all 0, so nothing would be learnt. Raise at least one.")
    are_epochs = all(isinstance(step, float) and 0 < step < math.inf for step in steps)
    if not are_epochs or steps != sorted(set(steps)):
        problems.append(f"lr_steps must be rising epochs above 0, such as [30,60,90], not {steps}.")
    return problems


def _are_weights(weights: Any) -> bool:
    values = list(weights.values()) if isinstance(weights, dict) else weights
    return isinstance(values, list) and all(
        type(one) in (int, float) and 0 <= one < math.inf for one in values
    )


def pytorch_only(settings: Settings) -> str:
    """Name the first setting that needs the PyTorch engine, if any."""
    if settings.precision == "bfloat16":
        return "precision=bfloat16"
    return "compile=true" if settings.compile else ""


def has_valid_gpus(settings: Settings) -> bool:
    ids = settings.gpus if isinstance(settings.gpus, list) else [settings.gpus]
    return all(type(one) is int and 0 <= one <= _MAX_DEVICES for one in ids) and len(set(ids)) == len(ids)


def _device_problems(settings: Settings) -> list[str]:
    if not has_valid_gpus(settings):
        return [f"gpus must be a count, or different ids as [0,1], not {settings.gpus!r}."]
    problems = []
    if settings.gpu_ids and settings.cpu_replicas != 1:
        problems.append("gpus and cpu_replicas exclude each other. Leave one out.")
    if settings.cpu_replicas > _MAX_DEVICES:
        problems.append(f"cpu_replicas must be at most {_MAX_DEVICES}, not {settings.cpu_replicas}.")
    if settings.kvstore == "nccl" and not settings.gpu_ids:
        problems.append("kvstore=nccl needs GPUs. Use kvstore=auto.")
    if settings.engine == "mxnet" and (needs := pytorch_only(settings)):
        problems.append(f"MXNet has no {needs}. Use engine=torch, or leave that out.")
    if settings.engine == "torch" and settings.kvstore != "auto":
        problems.append("kvstore belongs to MXNet. With engine=torch, leave it out.")
    is_on_pytorch = settings.engine == "torch" or settings.compile
    if settings.precision == "float16" and not (settings.gpu_ids or is_on_pytorch):
        problems.append(f"{NO_FLOAT16_ON_CPU} Use precision=float32, or gpus=.")
    return problems + split_problems(settings, settings.dist.workers or 1)


def split_problems(settings: Settings, workers: int) -> list[str]:
    devices = settings.devices * workers
    if type(settings.batch_size) is not int or not 0 < settings.batch_size < devices * settings.accumulate:
        return []
    passes = f" in {settings.accumulate} passes" if settings.accumulate > 1 else ""
    return [
        f"batch_size is the global batch, and {settings.batch_size} cannot be split over "
        f"{counted(devices, 'device')}{passes}. Raise it."
    ]


def _dist_problems(settings: Settings) -> list[str]:
    dist = settings.dist
    if dist.name not in _DIST_KEYS:
        return [f"dist cannot be {dist.name!r}. {suggest(dist.name, _DIST_KEYS)}"]
    problems = []
    for key, value in vars(dist).items():
        if key != "name" and value != getattr(Dist, key) and key not in _DIST_KEYS[dist.name]:
            readers = " or ".join(f"dist={name}" for name, keys in _DIST_KEYS.items() if key in keys)
            problems.append(f"dist={dist.name} does not read dist.{key}. Use {readers}.")
        elif key in _DIST_AT_LEAST and value is not None and not _DIST_AT_LEAST[key] <= value < math.inf:
            problems.append(f"dist.{key} must be a number of at least {_DIST_AT_LEAST[key]}, not {value}.")
    if (dist.name != "none" or TORCHRUN in os.environ) and settings.batch_size == AUTO:
        problems.append("batch_size=auto measures one process. Run it by itself, and multiply the result.")
    return problems + (_local_problems(settings) if dist.name == "local" else [])


def _local_problems(settings: Settings) -> list[str]:
    dist, problems = settings.dist, []
    if not dist.workers or max(dist.workers, dist.servers or 1) > _MAX_DEVICES:
        problems.append(f"dist=local needs dist.workers, and starts at most {_MAX_DEVICES} of each kind.")
    elif (dist.min_workers or 0) > dist.workers:
        problems.append(f"dist.min_workers must be at most dist.workers, which is {dist.workers}.")
    if isinstance(settings.gpus, list) and settings.gpus:
        problems.append(
            "With dist=local, gpus is a count for each worker. Choose GPUs with CUDA_VISIBLE_DEVICES."
        )
    return problems
