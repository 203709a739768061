"""The machine and the versions, for each report."""

import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.harness import python
from zoo.system.cores import usable_cores
from zoo.system.memory import free_memory

_PACKAGES = ("symbol-zoo", "gluoncv", "torch", "onnxruntime", "numpy", "simplejpeg", "nvidia-dali-cuda120")
_PEER_VERSIONS = (
    "import timm, torch, torchvision; print(*(m.__version__ for m in (timm, torch, torchvision)))"
)


def describe_machine(peer_python: str) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", cpuinfo)
    peers = python(["-c", _PEER_VERSIONS], peer_python).split()
    return {
        "processor": name[1] if name else platform.machine(),
        "vectors": next((one for one in ("avx512f", "avx2", "avx") if one in cpuinfo), "no AVX"),
        "cores": usable_cores(),
        "free_memory_bytes": free_memory(),
        "system": platform.platform(),
        "python": platform.python_version(),
        "packages": {name: one.version for name in _PACKAGES for one in metadata.distributions(name=name)},
        "peer_packages": dict(zip(("timm", "torch", "torchvision"), peers, strict=True)),
    }
