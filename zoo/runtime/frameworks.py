"""Which framework can drive the GPUs, and which install would if none can."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from zoo.runtime import builds, cuda
from zoo.runtime.builds import MXNetBuild
from zoo.runtime.cuda import Gpu, Version, dotted
from zoo.system.extras import how_to_install

MXNET, PYTORCH = "mxnet", "torch"
# The first driver of each generation of CUDA
_DRIVERS = {11: 450, 12: 525, 13: 580}
# MXNet's wheels hold machine code for these compute capabilities, and none that a driver could translate.
_OLDEST_GPU, _NEWEST_FOR_MXNET = (5, 0), (8, 9)
# NumPy 1, which they need, ends with this Python.
_NEWEST_PYTHON_FOR_MXNET = (3, 12)
_OLDEST_FOR_CUDA_13, _NEWEST_FOR_CUDA_12_6 = (7, 5), (9, 0)


class Choice(NamedTuple):
    name: str
    # Why it was chosen, if nobody named it
    reason: str = ""

    @property
    def title(self) -> str:
        return "PyTorch" if self.name == PYTORCH else "MXNet"


class Obstacle(NamedTuple):
    # A clause, without a full stop
    cause: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}".strip()


def framework_for(ids: Sequence[int]) -> Choice:
    """Choose MXNet where it can drive these GPUs, and else PyTorch where that can."""
    if cuda.absence(ids):
        return Choice(MXNET)
    obstacle = obstacle_for_mxnet(ids)
    if not obstacle:
        return Choice(MXNET, "it is the default, and can drive these GPUs")
    if obstacle_for_pytorch(ids):
        return Choice(MXNET)
    return Choice(PYTORCH, obstacle.cause)


def why_no_framework(ids: Sequence[int]) -> str | None:
    """Explain why neither can drive these GPUs, the easier remedy first."""
    absence = cuda.absence(ids)
    if absence:
        return absence
    of_mxnet = obstacle_for_mxnet(ids)
    of_pytorch = of_mxnet and obstacle_for_pytorch(ids)
    if not of_pytorch:
        return None
    return (
        f"Neither PyTorch nor MXNet can drive the GPUs, and one of them is enough.\n{of_pytorch}\n{of_mxnet}"
    )


def obstacle_for_mxnet(ids: Sequence[int]) -> Obstacle | None:
    """Say what keeps MXNet from GPUs that are there."""
    build = builds.mxnet_build()
    if build is MXNetBuild.OWN_CUDA:
        return None
    for index, gpu in cuda.gpus_by_id(ids).items():
        if not _OLDEST_GPU <= gpu.capability <= _NEWEST_FOR_MXNET:
            return Obstacle(f"MXNet has no code for {_named(index, gpu)}", "It drives 5.0 to 8.9.")
    if build is MXNetBuild.OVERWRITTEN_WHEEL:
        return Obstacle(
            "MXNet's CPU wheel has overwritten its CUDA build",
            "Run: pip uninstall -y mxnet && pip install --force-reinstall --no-deps mxnet-cu112==1.9.1",
        )
    if build is MXNetBuild.CUDA_WHEEL:
        return None
    remedy = how_to_install("cu112")
    if sys.version_info[:2] > _NEWEST_PYTHON_FOR_MXNET:
        remedy = "It needs an environment with Python 3.12 or earlier, and the cu112 extra."
    return Obstacle("MXNet's CUDA build is not installed", remedy)


def obstacle_for_pytorch(ids: Sequence[int]) -> Obstacle | None:
    """Say what keeps PyTorch from GPUs that are there."""
    gpus, driver, build = cuda.gpus_by_id(ids), cuda.driver_version(), builds.pytorch_build()
    remedy = _pytorch_that_works([gpu.capability for gpu in gpus.values()], driver, bool(build))
    if not build:
        return Obstacle("PyTorch is not installed", remedy)
    title = f"PyTorch {build.version}"
    if not build.cuda:
        return Obstacle(f"{title} is a build without CUDA", remedy)
    for index, gpu in gpus.items():
        if not build.has_code_for(gpu.capability):
            return Obstacle(f"{title} has no code for {_named(index, gpu)}", remedy)
    if driver[0] < build.cuda[0]:
        needed = f"driver {_DRIVERS[build.cuda[0]]}" if build.cuda[0] in _DRIVERS else "a newer driver"
        return Obstacle(
            f"{title} is built for CUDA {dotted(build.cuda)} and needs {needed}, "
            f"but this one ends at CUDA {dotted(driver)}",
            remedy,
        )
    return None


def _pytorch_that_works(capabilities: list[Version], driver: Version, is_installed: bool) -> str:
    """Name the install for these GPUs under this driver."""
    oldest, newest = min(capabilities), max(capabilities)
    if oldest < _OLDEST_GPU:
        return "No current build drives a GPU below compute capability 5.0."
    if oldest >= _OLDEST_FOR_CUDA_13 and driver[0] >= 13:
        return "Run: pip uninstall -y torch && pip install torch" if is_installed else how_to_install("torch")
    if newest <= _NEWEST_FOR_CUDA_12_6:
        remedy = f"Its CUDA 12.6 build works here. Run: {_install_for_cuda_12_6(is_installed)}"
        if driver[0] < 12:
            return f"Update the driver to {_DRIVERS[12]} or later. {remedy}"
        return remedy
    if oldest >= _OLDEST_FOR_CUDA_13:
        return (
            f"Update the driver to {_DRIVERS[13]} or later, or take its CUDA 12.8 build: "
            "pip install torch==2.10.0"
        )
    return "No one build drives both these GPUs. Choose GPUs of one kind."


def _install_for_cuda_12_6(is_installed: bool) -> str:
    remove = "pip uninstall -y torch && " if is_installed else ""
    if sys.version_info[:2] <= (3, 13):
        return f"{remove}pip install torch==2.7.1"  # The last such release that plain pip finds
    return f"{remove}pip install uv && uv pip install torch --torch-backend=cu126"


def _named(index: int, gpu: Gpu) -> str:
    return f"GPU {index} ({gpu.name}, compute capability {dotted(gpu.capability)})"
