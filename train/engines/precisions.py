"""The precisions that a device runs natively."""

from train.config.settings import Settings
from zoo.runtime import cuda
from zoo.runtime.frameworks import PYTORCH
from zoo.system.cores import processor_flags

# The compute capabilities from which tensor cores take each type
_FLOAT16_FROM, BFLOAT16_FROM = (7, 0), (8, 0)


def cpu_has_bfloat16() -> bool:
    return not {"amx_bf16", "avx512_bf16"}.isdisjoint(processor_flags())


def native_precisions(settings: Settings) -> list[str]:
    """List those of this process's engine and devices, the fastest first."""
    on_pytorch = settings.engine == PYTORCH
    if not settings.gpu_ids:
        return ["bfloat16", "float32"] if on_pytorch and cpu_has_bfloat16() else ["float32"]
    gpus = cuda.visible_gpus() or []
    oldest = min(gpus[index].capability for index in settings.gpu_ids)
    if on_pytorch and oldest >= BFLOAT16_FROM:
        return ["bfloat16", "float16", "float32"]  # bfloat16 needs no loss scale, and drops no step.
    return ["float16", "float32"] if oldest >= _FLOAT16_FROM else ["float32"]
