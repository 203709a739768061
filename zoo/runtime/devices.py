"""The contexts to compute on, and what they have in use."""

import os
from collections.abc import Callable, Sequence
from functools import cache

from zoo.errors import ZooError
from zoo.runtime import Context, explained, mx
from zoo.system.cores import processor_flags, usable_cores
from zoo.system.memory import peak_memory

# A framework's gpu_memory
Gauge = Callable[[Sequence[int]], list[tuple[int, int]]]
NO_FLOAT16_ON_CPU = "MXNet has no float16 convolution on the CPU."
_OLD_DRIVER = "Its CUDA libraries are made for NVIDIA's driver 520 or later; check nvidia-smi."
# With less work than this in a step, another thread costs more in synchronisation than it saves.
_MACS_PER_THREAD = 25_000_000


def gpu_contexts(ids: Sequence[int]) -> list[Context]:
    # Checked first: touching a GPU that the CUDA runtime cannot use aborts the process at exit.
    with explained("MXNet's CUDA runtime cannot start", _OLD_DRIVER):
        usable = mx.context.num_gpus()
    if max(ids) >= usable:
        raise ZooError(f"The driver shows the GPUs, but MXNet can use {usable}. {_OLD_DRIVER}")
    return [mx.gpu(index) for index in ids]


def threads_for(macs_per_replica: int, replicas: int = 1) -> int:
    return max(1, min(usable_cores() // replicas, macs_per_replica // _MACS_PER_THREAD))


@cache
def onednn_block() -> int:
    """Say how many channels oneDNN keeps together on this processor, or 0 where MXNet does not use oneDNN."""
    is_off = os.environ.get("MXNET_MKLDNN_ENABLED", "1").lower() in ("0", "false")
    if is_off or not mx.runtime.Features().is_enabled("MKLDNN"):
        return 0
    return 16 if "avx512bw" in processor_flags() else 8


def gpu_memory(ids: Sequence[int]) -> list[tuple[int, int]]:
    """Give the free and the total bytes of each GPU."""
    return [mx.context.gpu_memory_info(context.device_id) for context in gpu_contexts(ids)]


def memory_used(gpu_ids: Sequence[int], gauge: Gauge = gpu_memory) -> int:
    """Give this process's peak, or all that the fullest GPU holds, where a pool does not shrink."""
    if not gpu_ids:
        return peak_memory()
    return max(total - free for free, total in gauge(gpu_ids))
