"""Which builds of MXNet and PyTorch are installed, and which GPUs each has code for."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from importlib import import_module, metadata
from pathlib import Path

from zoo.runtime import cuda, mx
from zoo.runtime.cuda import Version
from zoo.runtime.finding import users_mxnet
from zoo.system import extras


class MXNetBuild(Enum):
    CPU = auto()
    CUDA_WHEEL = auto()
    # The wheels mxnet and mxnet-cu112 install the same files, and the last one wins.
    OVERWRITTEN_WHEEL = auto()
    # Compiled by the user, or by NVIDIA for its containers
    OWN_CUDA = auto()


@dataclass(frozen=True)
class PyTorchBuild:
    version: str
    # None for a build without CUDA
    cuda: Version | None
    # As PyTorch lists them: sm_80 is machine code, and compute_90 is code that a driver can translate.
    architectures: tuple[str, ...] = ()

    def has_code_for(self, capability: Version) -> bool:
        for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(self.architectures)):
            made_for = int(major), int(minor)
            if made_for <= capability and (kind == "compute" or made_for[0] == capability[0]):
                return True
        return False


def mxnet_build() -> MXNetBuild:
    """Find out which build of MXNet is installed. Only one of unknown origin is loaded for that."""
    wheels = cuda.mxnet_wheels()
    if not all(map(_was_overwritten, wheels)):
        return MXNetBuild.CUDA_WHEEL
    if wheels:
        return MXNetBuild.OVERWRITTEN_WHEEL
    if users_mxnet() and mx.runtime.Features().is_enabled("CUDA"):
        return MXNetBuild.OWN_CUDA
    return MXNetBuild.CPU


def pytorch_build() -> PyTorchBuild | None:
    """Find out which build of PyTorch is installed, if any. That loads PyTorch."""
    if not extras.is_installed("torch"):
        return None
    extras.require("torch", "A GPU that MXNet cannot drive")
    torch = import_module("torch")
    if not torch.version.cuda:
        return PyTorchBuild(torch.__version__, None)
    major, minor = map(int, torch.version.cuda.split(".")[:2])
    # torch.cuda.get_arch_list() is empty exactly when it matters: under a driver that is too old.
    return PyTorchBuild(torch.__version__, (major, minor), tuple(torch._C._cuda_getArchFlags().split()))


def _was_overwritten(wheel: metadata.Distribution) -> bool:
    """Say whether libmxnet.so is no longer the file that this distribution installed."""
    for file in wheel.files or []:
        if file.name == "libmxnet.so":
            path = Path(file.locate())
            return not path.is_file() or path.stat().st_size != file.size
    return True
