"""What NVIDIA's driver says of the GPUs, and the libraries of MXNet's CUDA build."""

import ctypes
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from zoo.system.extras import how_to_install

# (major, minor), of CUDA or of a GPU's compute capability
Version = tuple[int, int]

_DRIVER = "libcuda.so.1"
_DRIVER_REMEDY = "Install the NVIDIA driver, or start the container with `--gpus all`."
# Each library that mxnet-cu112 links, after those it needs itself, with its folder under nvidia/.
_LIBRARIES = {
    "libcudart.so.11.0": "cuda_runtime",
    "libcublasLt.so.11": "cublas",
    "libcublas.so.11": "cublas",
    "libcufft.so.10": "cufft",
    "libcurand.so.10": "curand",
    "libcusolver.so.11": "cusolver",
    "libnvrtc.so.11.2": "cuda_nvrtc",
    "libcudnn.so.8": "cudnn",
    "libnccl.so.2": "nccl",
    "libnvToolsExt.so.1": "nvtx",
}
_ATTRIBUTE_MAJOR, _ATTRIBUTE_MINOR = 75, 76


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: Version


def dotted(version: Sequence[int]) -> str:
    return ".".join(map(str, version))


def visible_gpus() -> list[Gpu] | None:
    """List the GPUs that the driver shows, whichever MXNet is installed. None means there is no driver."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return None
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [_describe(driver, index) for index in range(count.value)]


def gpus_by_id(ids: Sequence[int]) -> dict[int, Gpu]:
    gpus = visible_gpus() or []
    return {index: gpus[index] for index in ids}


def driver_version() -> Version:
    """Give the newest CUDA that the driver runs. There must be a driver."""
    number = ctypes.c_int()
    ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(number))
    return number.value // 1000, number.value % 1000 // 10


def absence(ids: Sequence[int]) -> str | None:
    """Say why these GPUs are not there for any framework."""
    gpus = visible_gpus()
    wanted = f"GPU {ids[0]} is" if len(ids) == 1 else f"{len(ids)} GPUs (ids {', '.join(map(str, ids))}) are"
    if gpus is None:
        return f"{wanted} asked for, but there is no NVIDIA driver ({_DRIVER}).\n{_DRIVER_REMEDY}"
    if max(ids) >= len(gpus):
        remedy = "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        return f"{wanted} asked for, but the driver shows {len(gpus)}. {remedy}"
    return None


def mxnet_wheels() -> list[metadata.Distribution]:
    """List the CUDA builds of MXNet that pip has installed."""
    variants = ("cu101", "cu102", "cu110", "cu112", "cu113", "cu116", "cu117")
    return [build for variant in variants for build in metadata.distributions(name=f"mxnet-{variant}")]


def preload_libraries() -> None:
    """Load NVIDIA's wheels by path. They are not on the loader's path, but it reuses what is loaded."""
    if not mxnet_wheels():
        return
    # The wheels are newer than the versions MXNet was built with and compatible with them.
    os.environ.setdefault("MXNET_CUDA_LIB_CHECKING", "0")
    os.environ.setdefault("MXNET_CUDNN_LIB_CHECKING", "0")
    for path in filter(None, map(in_nvidia_wheels, _LIBRARIES)):
        with suppress(OSError):  # Importing MXNet then names the library.
            ctypes.CDLL(str(path))


def in_nvidia_wheels(library: str) -> Path | None:
    candidates = (Path(entry, "nvidia", _LIBRARIES.get(library, ""), "lib", library) for entry in sys.path)
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def remedy_for_library(library: str) -> str | None:
    if library == _DRIVER:
        return (
            f"This is the CUDA build of MXNet. {_DRIVER_REMEDY} "
            "To use the CPU build that comes with Symbol Zoo: pip uninstall mxnet-cu112"
        )
    return how_to_install("cu112") if library in _LIBRARIES else None


def _describe(driver: ctypes.CDLL, index: int) -> Gpu:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _ATTRIBUTE_MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _ATTRIBUTE_MINOR, device)
    return Gpu(name.value.decode(errors="replace"), (major.value, minor.value))
