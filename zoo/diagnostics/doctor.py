"""What is installed and what works. MXNet and the driver are touched only in child processes."""

import csv
import platform
import re
import subprocess
from dataclasses import asdict, dataclass, field
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import numpy as np

from zoo.errors import ZooError
from zoo.runtime import cuda, explained, frameworks, mx
from zoo.runtime.devices import gpu_contexts
from zoo.runtime.finding import BUNDLED_VERSION, find_mxnet, users_mxnet
from zoo.runtime.loading import how_to_repair, missing_library
from zoo.system.cores import usable_cores
from zoo.system.memory import free_memory, lack_of_shared_memory
from zoo.system.trial import call_in_child

_PACKAGES = ("symbol-zoo", "mxnet", "mxnet-cu112", "numpy", "hydra-core", "pillow", "protobuf", "gluoncv")
_PACKAGES_OF_EXTRAS = ("torch", "onnx", "onnxruntime")
_FEATURES = ("CUDA", "CUDNN", "NCCL", "MKLDNN", "OPENMP", "DIST_KVSTORE")
_CHECK_DRIVER = "Check nvidia-smi, and the kernel's log for Xid errors."


@dataclass
class Report:
    versions: dict[str, str]
    cores: int
    free_memory_bytes: int
    # MXNet's build, or None if it does not load
    features: list[str] | None = None
    missing_libraries: list[str] = field(default_factory=list)
    cpu_works: bool = False
    # None if there is no driver
    gpus: list[dict[str, Any]] | None = None
    # The newest CUDA that the driver runs
    driver_cuda: str | None = None
    # None if nvidia-smi does not answer
    gpu_processes: list[dict[str, Any]] | None = None
    problems: list[str] = field(default_factory=list)


def examine(seconds: float) -> Report:
    """Check the installation and the devices. ``seconds`` limits each check."""
    report = Report(_versions(), usable_cores(), free_memory())
    _check_libraries(report, seconds)
    _check_mxnet(report, seconds)
    _check_gpus(report, seconds)
    report.gpu_processes = _gpu_processes(seconds)
    report.problems = list(dict.fromkeys(report.problems))
    return report


def _versions() -> dict[str, str]:
    installed = {
        name: one.version
        for name in _PACKAGES + _PACKAGES_OF_EXTRAS
        for one in metadata.distributions(name=name)
    }
    if find_mxnet() and not users_mxnet():
        installed["mxnet"] = BUNDLED_VERSION
    return {"python": platform.python_version(), **installed, "numpy": np.__version__}


def _check_libraries(report: Report, seconds: float) -> None:
    """Look for missing system libraries with ldd, since loading would name only the first."""
    packages = [(find_mxnet(), "libmxnet.so", "MXNet")]
    if "gluoncv" in report.versions:
        packages.append((PathFinder.find_spec("cv2"), "cv2*.so", "GluonCV's OpenCV"))
    for spec, pattern, title in packages:
        if not spec or not spec.origin:
            continue
        for binary in Path(spec.origin).parent.glob(pattern):
            unresolved = re.findall(r"(\S+) => not found", _output(["ldd", str(binary)], seconds) or "")
            missing = [name for name in dict.fromkeys(unresolved) if not cuda.in_nvidia_wheels(name)]
            report.missing_libraries += missing
            report.problems += [missing_library(name, title) for name in missing]


def _check_mxnet(report: Report, seconds: float) -> None:
    try:
        report.features = call_in_child(build_features, seconds=seconds)
        call_in_child(convolve, None, seconds=seconds)
        report.cpu_works = True
    except ZooError as error:
        problem = str(error)
        if "MXNet" not in problem:  # Such an error has no remedy of its own.
            problem = f"MXNet does not run. {error} {how_to_repair()}"
        report.problems.append(problem)


def _check_gpus(report: Report, seconds: float) -> None:
    try:
        found = call_in_child(described_gpus, seconds=seconds)
    except ZooError as error:
        report.gpus = []
        report.problems.append(f"The NVIDIA driver does not work. {error} {_CHECK_DRIVER}")
        return
    if found is None:
        return
    report.gpus = []
    if not found:
        return
    try:
        report.driver_cuda, problem, can_drive = call_in_child(gpu_support, len(found), seconds=seconds)
    except ZooError as error:
        problem, can_drive = str(error), [(False, False)] * len(found)
    report.problems += filter(None, [problem, lack_of_shared_memory() if len(found) > 1 else None])
    for index, (by_mxnet, by_pytorch) in enumerate(can_drive):
        gpu = {"id": index, **found[index], "has_code": by_mxnet, "works": None, "works_in_pytorch": None}
        if by_mxnet:
            gpu["works"] = _convolves(report, index, False, seconds)
        if by_pytorch:
            gpu["works_in_pytorch"] = _convolves(report, index, True, seconds)
        report.gpus.append(gpu)


def _convolves(report: Report, gpu: int, in_pytorch: bool, seconds: float) -> bool:
    try:
        call_in_child(convolve, gpu, in_pytorch, seconds=seconds)
    except ZooError as error:
        report.problems.append(f"GPU {gpu} failed a convolution. {error} {_CHECK_DRIVER}")
        return False
    return True


def _gpu_processes(seconds: float) -> list[dict[str, Any]] | None:
    """List the processes that hold GPU memory.

    nvidia-smi numbers the GPUs by itself, whatever CUDA_VISIBLE_DEVICES says.
    """

    def rows(query: str) -> list[list[str]] | None:
        text = _output(["nvidia-smi", query, "--format=csv,noheader,nounits"], seconds)
        return None if text is None else list(csv.reader(text.splitlines(), skipinitialspace=True))

    gpus = rows("--query-gpu=uuid,index")
    if gpus is None:
        return None
    apps = rows("--query-compute-apps=gpu_uuid,pid,used_memory,process_name")
    if apps is None:
        return None
    numbers = {row[0]: int(row[1]) for row in gpus if len(row) == 2 and row[1].isdecimal()}
    return [
        {
            "gpu": numbers.get(row[0], row[0]),
            "pid": int(row[1]),
            "bytes": int(row[2]) << 20 if row[2].isdecimal() else None,
            "name": ", ".join(row[3:]),
        }
        for row in apps
        if len(row) >= 4 and row[1].isdecimal()
    ]


def _output(command: list[str], seconds: float) -> str | None:
    try:
        return subprocess.check_output(
            command, stderr=subprocess.DEVNULL, text=True, errors="replace", timeout=seconds
        )
    except (OSError, subprocess.SubprocessError):
        return None


# These run in child processes.


def build_features() -> list[str]:
    features = mx.runtime.Features()
    return [name for name in _FEATURES if features.is_enabled(name)]


def described_gpus() -> list[dict[str, Any]] | None:
    gpus = cuda.visible_gpus()
    return None if gpus is None else list(map(asdict, gpus))


def gpu_support(count: int) -> tuple[str, str | None, list[tuple[bool, bool]]]:
    """Give the driver's CUDA, what keeps a GPU from any use, and whether MXNet and PyTorch drive each."""
    problems = (frameworks.why_no_framework([index]) for index in range(count))
    can_drive = [
        (not frameworks.obstacle_for_mxnet([index]), _pytorch_drives(index)) for index in range(count)
    ]
    return cuda.dotted(cuda.driver_version()), next(filter(None, problems), None), can_drive


def _pytorch_drives(gpu: int) -> bool:
    try:
        return not frameworks.obstacle_for_pytorch([gpu])
    except ZooError:  # It does not load, which matters only where MXNet cannot drive the GPU.
        return False


def convolve(gpu: int | None, in_pytorch: bool = False) -> None:
    """Compare a convolution with NumPy's, on small whole numbers that every algorithm gets nearly exact."""
    images, kernels = (np.random.default_rng(0).integers(-2, 3, (8, 8, side, side)) for side in (16, 3))
    patches = np.lib.stride_tricks.sliding_window_view(images, (8, 8, 3, 3))[0, 0]
    title, run = "MXNet", _convolve_in_mxnet
    if in_pytorch:
        title, run = "PyTorch", _convolve_in_pytorch
    if not np.allclose(run(gpu, images, kernels), np.einsum("hwncij,ocij->nohw", patches, kernels), atol=0.1):
        raise ZooError(f"{title}'s convolution gives wrong numbers. Do not train on this device.")


def _convolve_in_mxnet(gpu: int | None, *values: Any) -> Any:
    context = mx.cpu() if gpu is None else gpu_contexts([gpu])[0]
    with explained(
        "MXNet cannot convolve", "Reinstall it if the device is sound.", "Another job may fill it."
    ):
        operands = (mx.nd.array(one, context, "float32") for one in values)
        return mx.nd.Convolution(*operands, kernel=(3, 3), num_filter=8, no_bias=True).asnumpy()


def _convolve_in_pytorch(gpu: int | None, *values: Any) -> Any:
    import torch

    from zoo.runtime.pytorch import torch_device

    images, kernels = (torch.tensor(one, dtype=torch.float32, device=torch_device(gpu)) for one in values)
    return torch.conv2d(images, kernels).cpu().numpy()
